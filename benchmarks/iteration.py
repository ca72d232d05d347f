"""Whole iterations of four transformer layers of width 768, on 32 tokens a micro-batch.

Optimizers that share a heap disturb each other, so each setup has a process of its own. The
processes stay alive and take turns. Two variables keep glibc from giving freed gradients back to
the system, from where each backward pass would have to fault them in again.
"""

import contextlib
import os
import subprocess
import sys
import time

import torch

import adamite.torch
from benchmarks.harness import race, show

KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
ROUNDS, BURST = 12, 3
_RECIPE = {"state_bits": 4, "max_grad_norm": 1.0}
SETUPS = {  # our options or None for torch's optimizer, and the number of micro-batches
    "torch fused": (None, 1),
    "adamite": ({}, 1),
    "adamite, during backward": ({}, 1),
    "grad_bits=8": ({"grad_bits": 8}, 1),
    "4-bit state, 4 micro-batches, a clip": (_RECIPE, 4),
    "the same with grad_bits=8": (_RECIPE | {"grad_bits": 8}, 4),
}


def serve(name):
    """Run an iteration for each line of input, and print its seconds."""
    options, parts = SETUPS[name]
    layers = [torch.nn.TransformerEncoderLayer(768, 12, 3072, dropout=0.0) for _ in range(4)]
    model, x = torch.nn.Sequential(*layers), torch.randn(32, 1, 768)
    if options is None:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    else:
        optimizer = adamite.torch.AdamW(model.parameters(), lr=1e-5, **options)
    if name.endswith("during backward"):
        optimizer.step_in_backward()
    for _ in sys.stdin:
        start = time.perf_counter()
        for _ in range(parts):
            (model(x) - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        print(time.perf_counter() - start, flush=True)


def _contender(stack, name, environment):
    command, pipes = [sys.executable, "-m", __name__, name], subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipes, stdout=pipes, env=os.environ | environment)
    stack.enter_context(process)

    def iteration():
        process.stdin.write(b"\n")
        process.stdin.flush()
        return {"own": float(process.stdout.readline())}

    return iteration


def main():
    heaps = {"kept": KEEP_MEMORY, "default": {}}
    with contextlib.ExitStack() as stack:
        contenders = {(x, k): _contender(stack, x, heaps[k]) for x in SETUPS for k in heaps}
        seconds = race(contenders, ROUNDS, BURST)
    rows = [[name, *(1e3 * seconds[(name, heap), "own"] for heap in heaps)] for name in SETUPS]
    headers = ["Setup", "With the two variables, ms", "Without, ms"]
    show("Whole iterations", headers, rows, ".1f")


if __name__ == "__main__":
    serve(sys.argv[1])
