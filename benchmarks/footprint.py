"""Memory. Each figure comes from a process of its own. Linux only."""

import json
import os
import sys

import numpy as np
import torch

import adamite
import adamite.torch
from benchmarks import models
from benchmarks.harness import growth, in_new_process, show


def _bitsandbytes(params):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(params)


def _optimi(params):
    import optimi

    return optimi.AdamW(params, lr=1e-3)


def _ours(**options):
    return lambda params: adamite.torch.AdamW(params, **options)


OPTIMIZERS = {
    "adamite, float32": (torch.float32, _ours()),
    "adamite, float32, 8-bit state": (torch.float32, _ours(state_bits=8)),
    "adamite, bf16": (torch.bfloat16, _ours()),
    "adamite, bf16 master weights": (torch.bfloat16, _ours(master_weights=True)),
    "adamite, bf16, 8-bit state": (torch.bfloat16, _ours(state_bits=8)),
    "torch default, float32": (torch.float32, torch.optim.AdamW),
    "torch fused, float32": (torch.float32, lambda ps: torch.optim.AdamW(ps, fused=True)),
    "torch fused, bf16": (torch.bfloat16, lambda ps: torch.optim.AdamW(ps, fused=True)),
    "bitsandbytes, float32, 8-bit state": (torch.float32, _bitsandbytes),
    "optimi, bf16": (torch.bfloat16, _optimi),
}


def per_parameter(name):
    """Bytes of state, and the peak of three steps from no state."""
    dtype, make = OPTIMIZERS[name]
    make(models.parameters([(4096,)], dtype)).step()  # compile and import first
    params = models.parameters(models.MEDIUM, dtype)
    optimizer = make(params)
    peak, count = (
        growth(lambda: [optimizer.step() for _ in range(3)]),
        sum(p.numel() for p in params),
    )
    tensors = [
        x for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x)
    ]
    return sum(x.nbytes for x in tensors) / count, peak / count


def stepper(front, size):
    theta, grad = np.ones(size, np.float32), np.ones(size, np.float32)
    if front == "NumPy":
        optimizer = adamite.Adam(theta)
        return lambda: optimizer.step(grad)
    param = torch.from_numpy(theta).requires_grad_()
    param.grad = torch.from_numpy(grad)
    return adamite.torch.AdamW([param]).step


def beyond_state(front, size):
    """The peak of making an optimizer and stepping, over the size of its state, in percent."""
    stepper(front, 10**6)()
    size = int(size)

    def steps():
        step = stepper(front, size)
        for _ in range(3):
            step()

    return 100 * (growth(steps) - 16 * size) / (8 * size)  # the weights and gradient are new too


def main():
    def ask(function, *arguments):
        # So that freed tensors go back to the system, and are not there to be reused unseen.
        env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
        return in_new_process(__name__, function.__name__, *arguments, env=env)

    rows = []
    for front in ("PyTorch", "NumPy"):
        extra = [ask(beyond_state, front, size) for size in (10**7, 10**8)]
        rows.append([front, *extra])
    headers = ["Beyond the state at 10M, %", "At 100M, %"]
    show("Memory in a step", ["Front end", *headers], rows)

    rows = [[name, *ask(per_parameter, name)] for name in OPTIMIZERS]
    show("Bytes a parameter, beside weights and gradients", ["Optimizer", "State", "Peak"], rows)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
