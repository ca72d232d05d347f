"""Many small tensors, and clipping: alone, and inside a real training loop."""

import functools
import json
import statistics
import time

import torch

import adamite.torch
from adamite.engines.interrupts import all_at_once
from benchmarks import models
from benchmarks.harness import in_new_process, race, show

RUNS = 5
"""Each in its own process. One run of a small row can be off by a factor of two."""
WORK = {  # shapes, a group for each, clipping
    "LoRA: 96 tensors of 8×768": (models.LORA, False, False),
    "1,000 tensors of 256": (models.MANY, False, False),
    "784-256-128-10 MLP": (models.MLP, False, False),
    "LoRA in 96 groups": (models.LORA, True, False),
    "clip and step, 35M": (models.MEDIUM, False, True),
}


def forward(params, shapes):
    """A loss with the operations that such parameters usually meet."""
    if shapes is models.MLP:
        x = torch.ones(64, 784)
        for weight, bias in zip(params[::2], params[1::2], strict=True):
            x = torch.nn.functional.linear(x, weight, bias).tanh()
    elif shapes is models.LORA:
        x = torch.ones(64, 768)
        for down, up in zip(params[::2], params[1::2], strict=True):
            x = x + (x @ down.T) @ up
    elif shapes is models.MANY:
        x = torch.ones(64, 256)
        for scale, shift in zip(params[::2], params[1::2], strict=True):
            x = x * (1 + scale) + shift
    else:
        return sum((torch.ones(4, len(p)) @ p).square().mean() for p in params)
    return x.square().mean()


def time_kernels(optimizer):
    """A list that gets the seconds of each call of a kernel, from now on."""
    optimizer.step()
    (engine,) = optimizer._stepper.plan.binding.schedule.engines
    calls_of, seconds = engine.native_update, []

    def timed(function, *arguments):
        start = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - start)
        return result

    engine.reduce = functools.partial(timed, engine.reduce)
    engine.native_update = lambda clip: [(timed, all_at_once, calls_of(clip))]
    return seconds


def contender(side, shapes, grouped, clips):
    """A function that steps, and one that runs and times a whole iteration."""
    params = models.parameters(shapes)
    groups = [{"params": [p]} for p in params] if grouped else params
    if side == "torch":
        optimizer = torch.optim.AdamW(groups, lr=1e-5, fused=True)
    else:
        optimizer = adamite.torch.AdamW(groups, lr=1e-5, max_grad_norm=1.0 if clips else None)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    kernels = time_kernels(optimizer) if side == "kernel" else []

    def step():
        if clips and side == "torch":
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()

    def iteration():
        optimizer.zero_grad()
        forward(params, shapes).backward()
        kernels.clear()
        start = time.perf_counter()
        step()
        seconds = time.perf_counter() - start
        schedule.step()
        return {"step": sum(kernels) or seconds}

    return step, iteration


def one_run(shapes, grouped, clips):
    sides = {x: contender(x, shapes, grouped, clips) for x in ("torch", "adamite", "kernel")}
    rounds, burst = (7, 1) if clips else (12, 10)
    alone = race({side: sides[side][0] for side in ("torch", "adamite")}, rounds, burst)
    loop = race({side: calls[1] for side, calls in sides.items()}, rounds, burst)
    theirs, ours, floor = (loop[side, "step"] for side in sides)
    return [
        *(theirs * 1e3, ours * 1e3, floor * 1e3, theirs / ours),
        *(alone["torch"] / alone["adamite"], loop["torch"] / loop["adamite"]),
    ]


def main():
    runs = [in_new_process(__name__) for _ in range(RUNS)]
    rows = [
        [name, *map(statistics.median, zip(*(run[name] for run in runs), strict=True))]
        for name in WORK
    ]
    headers = ["Work", "torch fused, ms", "adamite, ms", "Kernel alone, ms"]
    headers += ["Step in a loop", "Step alone", "Whole iteration"]
    show("Small tensors and clipping", headers, rows, ["", *[".3f"] * 3, *[".2f"] * 3])


if __name__ == "__main__":
    print(json.dumps({name: one_run(*work) for name, work in WORK.items()}))
