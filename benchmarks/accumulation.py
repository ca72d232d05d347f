"""How far a sum of micro-batches' gradients is from the exact one, in 8 bits and in bf16."""

import torch

from adamite.torch import AdamW
from benchmarks.harness import show

SHAPE, COUNTS = (256, 1024), (1, 4, 16, 64, 256)


def _normal(generator):
    return torch.randn(SHAPE, generator=generator)


def _heavy(generator):
    """Student's t with 3 degrees of freedom."""
    squares = sum(_normal(generator).square() for _ in range(3))
    return _normal(generator) / (squares / 3).sqrt()


def errors(draw, signal, options):
    """Give the error's RMS as a percentage of the sum's, after each count of micro-batches."""
    generator = torch.Generator().manual_seed(0)
    param = torch.zeros(SHAPE, dtype=torch.bfloat16, requires_grad=True)
    _optimizer = AdamW([param], **options)
    mean, exact = signal * draw(generator), torch.zeros(SHAPE, dtype=torch.float64)
    for count in range(1, COUNTS[-1] + 1):
        gradient = mean + draw(generator)
        exact += gradient
        param.backward(gradient.bfloat16())
        if count in COUNTS:
            yield 100 * float((param.grad.double() - exact).norm() / exact.norm())


def main():
    kinds = {"Normal": (_normal, 0), "Heavy tails": (_heavy, 0), "Half shared": (_normal, 1)}
    rows = [
        [f"{name}, {storage}", *errors(*kind, options)]
        for name, kind in kinds.items()
        for storage, options in (("8 bits", {"grad_bits": 8}), ("bf16", {}))
    ]
    show("Error of an accumulated gradient, %", ["Micro-batches", *COUNTS], rows, ".1f")
