"""How far a sum of micro-batches' gradients is from the exact one, and what that costs in loss."""

import statistics

import torch
from torch.nn.functional import cross_entropy

from adamite.torch import AdamW
from benchmarks.convergence import text_task
from benchmarks.harness import show

SEEDS = 8  # runs part ways after any small change, and then differ by about 0.4%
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


def held_out_loss(options, seed, parts=4, steps=1000):
    """The small transformer, with each batch of 8 rows in micro-batches, and a clip."""
    make_model, (x, y, x_test, y_test), _ = text_task()
    torch.manual_seed(seed)
    model, order = make_model(), torch.randint(len(x), (steps, parts, 8 // parts))
    optimizer = AdamW(model.parameters(), max_grad_norm=1.0, seed=seed, **options)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps, cycle_momentum=False)
    for batch in order:
        for rows in batch:
            (cross_entropy(model(x[rows]), y[rows]) / parts).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return cross_entropy(model(x_test), y_test).item()


def losses():
    reference = [held_out_loss({}, seed) for seed in range(SEEDS)]
    yield "float32", statistics.mean(reference), 0, 0
    for options in {"grad_bits": 8}, {"grad_bits": 8, "state_bits": 4}:
        ours = [held_out_loss(options, seed) for seed in range(SEEDS)]
        gaps = [100 * (x / y - 1) for x, y in zip(ours, reference, strict=True)]
        yield (
            options,
            statistics.mean(ours),
            statistics.mean(gaps),
            statistics.stdev(gaps) / SEEDS**0.5,
        )


def main():
    kinds = {"Normal": (_normal, 0), "Heavy tails": (_heavy, 0), "Half shared": (_normal, 1)}
    rows = [
        [f"{name}, {storage}", *errors(*kind, options)]
        for name, kind in kinds.items()
        for storage, options in (("8 bits", {"grad_bits": 8}), ("bf16", {}))
    ]
    show("Error of an accumulated gradient, %", ["Micro-batches", *COUNTS], rows, ".1f")
    show(
        "Held-out loss", ["Options", "Loss", "Above float32, %", "Standard error"], losses(), ".4f"
    )
