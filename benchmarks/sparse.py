"""Sparse gradients: SparseAdam against torch's, as the rows, the table and the format vary.

FBGEMM is not a contender, because its embedding tables refuse Adam on a CPU.
"""

import functools
import json
import os
import sys
import time

import numpy as np
import torch

import adamite.torch
from benchmarks.harness import growth, in_new_process, race, show

HEIGHT, WIDTH, ENTRIES, TARGET = 1_000_000, 64, 16_384, 6
KINDS = {"torch": torch.optim.SparseAdam, "adamite": adamite.torch.SparseAdam}
LEAN = {"dtype": torch.bfloat16, "state_bits": 8}
WORK = {  # what both sides get, what adamite alone gets, and the target
    "Random rows": ({}, {}, TARGET),
    "Zipf rows": ({"zipf": True}, {}, TARGET),
    "Random rows, clipped and decayed": ({}, {"max_grad_norm": 1.0, "weight_decay": 0.01}, None),
    "Random rows, bf16 and 8 bits": ({}, LEAN, None),
    'Random rows, engine="torch"': ({}, {"engine": "torch"}, None),
    "Rows of 8": ({"width": 8}, {}, None),
    "Rows of 300, 100,000 in the table": ({"width": 300, "height": 100_000}, {}, None),
    "128 rows a step": ({"entries": 128}, {}, None),
    "26 tables of 100,000 × 16, 128 rows each": (
        {"tables": 26, "height": 100_000, "width": 16, "entries": 128},
        {},
        None,
    ),
}


@functools.cache
def zipf_law(height):
    """The k-th commonest row comes up in proportion to 1/k, and lies anywhere in the table."""
    totals = np.cumsum(1 / np.arange(1, height + 1))
    return totals / totals[-1], np.random.default_rng(0).permutation(height)


class Contender:
    """Each call steps with the gradient of a new lookup, and times the step."""

    def __init__(
        self,
        kind,
        height=HEIGHT,
        width=WIDTH,
        entries=ENTRIES,
        tables=1,
        zipf=False,
        dtype=torch.float32,
        **options,
    ):
        self.params = [torch.ones(height, width, dtype=dtype) for _ in range(tables)]
        self.optimizer = KINDS[kind]([p.requires_grad_() for p in self.params], **options)
        self.zipf, self.random = zipf, np.random.default_rng(0)
        self.upstream = torch.randn(entries, width).to(dtype)

    def rows(self):
        height, entries = len(self.params[0]), len(self.upstream)
        if not self.zipf:
            return self.random.integers(height, size=entries)
        totals, places = zipf_law(height)
        return places[totals.searchsorted(self.random.random(entries))]

    def backward(self):
        self.optimizer.zero_grad()
        for p in self.params:
            found = torch.nn.functional.embedding(torch.from_numpy(self.rows()), p, sparse=True)
            (found * self.upstream).sum().backward()

    def __call__(self):
        self.backward()
        start = time.perf_counter()
        self.optimizer.step()
        return {"step": time.perf_counter() - start}


def speeds():
    rows = []
    for name, (both, ours, target) in WORK.items():
        sides = {"torch": Contender("torch", **both), "ours": Contender("adamite", **both, **ours)}
        seconds = race(sides, rounds=15, burst=3)
        theirs, mine = (seconds[side, "step"] for side in sides)
        rows.append([name, target, theirs * 1e3, mine * 1e3, theirs / mine])
        del sides
    show("Sparse gradients", ["Work", "Target", "torch, ms", "adamite, ms", "Ratio"], rows)


def temporary_bytes(kind, height):
    contender, peaks = Contender(kind, height), []
    for _ in range(6):
        contender.backward()
        peaks.append(growth(contender.optimizer.step))
    return max(peaks[2:])


def scaling():
    """It takes 9 GB, and Linux."""
    rows, heights = [], (HEIGHT, 10 * HEIGHT)
    # So that freed memory leaves the process, and a step's temporaries have to come back into it.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "0"}
    for kind in KINDS:
        seconds = race({height: Contender(kind, height) for height in heights}, rounds=15, burst=3)
        for height in heights:
            temporary = in_new_process(__name__, kind, height, env=env)
            rows.append([kind, f"{height:,}", seconds[height, "step"] * 1e3, temporary / 1e6])
    headers = ["SparseAdam", "Rows in the table", "Step, ms", "Temporary memory, MB"]
    show("A table ten times as large", headers, rows)


def main():
    speeds()
    scaling()


if __name__ == "__main__":
    print(json.dumps(temporary_bytes(sys.argv[1], int(sys.argv[2]))))
