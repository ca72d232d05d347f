"""The work round the steady step: schedules that change more than the rate, and new optimizers."""

import functools
import json
import statistics

import torch

import adamite.torch
from benchmarks import models
from benchmarks.harness import in_new_process, race, show

RUNS = 5
SIDES = {"torch": functools.partial(torch.optim.AdamW, fused=True), "adamite": adamite.torch.AdamW}


def in_groups(shapes, count):
    params = models.parameters(shapes)
    return [{"params": params[n::count]} for n in range(count)]


def one_cycle(kind, shapes, count):
    optimizer = kind(in_groups(shapes, count))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-4, total_steps=10**5)
    return lambda: (optimizer.step(), schedule.step())


def every_number(kind, shapes, count):
    optimizer = kind(in_groups(shapes, count))

    def step():
        for n, group in enumerate(optimizer.param_groups, 1):
            shrink = 1 - 1e-7 * n
            group["betas"] = group["betas"][0] * shrink, group["betas"][1] * shrink
            for name in ("lr", "eps", "weight_decay"):
                group[name] *= shrink
        optimizer.step()

    return step


def new_optimizer(kind, shapes, count, steps=5):
    groups = in_groups(shapes, count)

    def run():
        optimizer = kind([dict(group) for group in groups])
        for _ in range(steps):
            optimizer.step()

    return run


WORK = {  # what makes the work, its arguments, and the rounds
    "Step and OneCycleLR: the MLP in 2 groups": (one_cycle, (models.MLP, 2), 20),
    "The same: LoRA in 96 groups": (one_cycle, (models.LORA, 96), 10),
    "Step with five new numbers in each of 96 groups": (every_number, (models.LORA, 96), 10),
    "A new optimizer and 5 steps: the MLP": (new_optimizer, (models.MLP, 1), 20),
    "The same: LoRA": (new_optimizer, (models.LORA, 1), 10),
    "A new optimizer of 2,000 groups, and a step": (new_optimizer, ([(16,)] * 2000, 2000, 1), 1),
}


def one_run(make, arguments, rounds):
    contenders = {side: make(kind, *arguments) for side, kind in SIDES.items()}
    seconds = race(contenders, rounds, burst=min(rounds, 10))
    return 1e3 * seconds["torch"], 1e3 * seconds["adamite"], seconds["torch"] / seconds["adamite"]


def main():
    runs = [in_new_process(__name__) for _ in range(RUNS)]
    rows = [
        [name, *map(statistics.median, zip(*(run[name] for run in runs), strict=True))]
        for name in WORK
    ]
    show("Round the step", ["Work", "torch fused, ms", "adamite, ms", "Speed"], rows)


if __name__ == "__main__":
    print(json.dumps({name: one_run(*work) for name, work in WORK.items()}))
