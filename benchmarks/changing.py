"""Sets of tensors that change at every step, over a new optimizer's first steps."""

import random
import time
from functools import partial

import torch

import adamite.torch
from benchmarks.harness import race, show

STEPS = 25


def tensor():
    return torch.randn(64, 64).mul_(0.02)


def experts(make):
    params = [torch.nn.Parameter(tensor()) for _ in range(256 * 3)]
    optimizer, choose = make(params), random.Random(0).sample
    while True:
        optimizer.zero_grad()
        for expert in choose(range(256), 16):
            for param in params[3 * expert : 3 * expert + 3]:
                param.grad = tensor()
        yield optimizer


def replacing(make):
    optimizer = make([torch.nn.Parameter(tensor()) for _ in range(300)])
    params, choose = optimizer.param_groups[0]["params"], random.Random(0).randrange
    while True:
        for param in params:
            param.grad = tensor()
        yield optimizer
        old, new = params[place := choose(300)], torch.nn.Parameter(tensor())
        optimizer.state[new] = {key: x.clone() for key, x in optimizer.state.pop(old).items()}
        params[place] = new


def unfreezing(make, first):
    params = [torch.nn.Parameter(tensor(), requires_grad=False) for _ in range(320)]
    optimizer = make(params)
    for count in range(first, 321, 4):
        for param in params[-count:]:
            param.requires_grad_().grad = tensor()
        yield optimizer


WORK = {  # a training loop that yields at each step, and the target
    "256 experts of 3 tensors, a random 16 used in each step": (experts, 1.0),
    "one of 300 parameters replaced, with its state, in each step": (replacing, 1.5),
    "four more of 320 unfrozen in each step, from 220": (partial(unfreezing, first=220), 1.5),
    "four more of 320 unfrozen in each step, from 4": (partial(unfreezing, first=4), 1.5),
}


def contender(work, make):
    """Times the steps alone, the first included, which makes the state."""

    def run():
        seconds = []
        for _, optimizer in zip(range(STEPS), work(make), strict=False):
            start = time.perf_counter()
            optimizer.step()
            seconds.append(time.perf_counter() - start)
        return {"mean": sum(seconds) / STEPS, "median": sorted(seconds)[STEPS // 2]}

    return run


def main():
    makers = {"torch": lambda p: torch.optim.AdamW(p, fused=True), "adamite": adamite.torch.AdamW}
    rows = []
    for name, (work, target) in WORK.items():
        seconds = race({side: contender(work, make) for side, make in makers.items()}, rounds=31)
        theirs, ours = ({x: seconds[side, x] for x in ("mean", "median")} for side in makers)
        rows.append(
            [
                name,
                target,
                theirs["mean"] * 1e3,
                ours["mean"] * 1e3,
                *(theirs[x] / ours[x] for x in ours),
            ]
        )
    headers = [
        "Work",
        "Target",
        "torch fused, ms",
        "adamite, ms",
        "All 25 steps",
        "The median step",
    ]
    show("Tensors that change", headers, rows)
