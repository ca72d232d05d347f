"""Does 4-bit state train like float32? Three models near float32's best rate, beside torchao.

A low rate flatters any format that lengthens steps, so a sweep of float32 picks the rate. Runs at
such a rate part ways after any small change. So the small models get more than three seeds.

    python -m benchmarks.four_bits [RESULTS.json]

With a file, each run's loss is kept there, and a run that it already has is not repeated.
"""

import functools
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torchao.optim import AdamW4bit

from adamite.torch import AdamW
from benchmarks import convergence, finetune
from benchmarks.harness import show
from benchmarks.streams import SIZE, STREAMS, displacement_error

REFERENCE = "float32"
CONTENDERS = {
    REFERENCE: (AdamW, {}),
    "4-bit": (AdamW, {"state_bits": 4}),
    "torchao": (AdamW4bit, {}),
}


def small(prepare):
    prepared = functools.cache(prepare)

    def loss(make, options, lr, seed):
        make_model, data, settings = prepared()
        contender, settings = (torch.float32, make, options), settings | {"lr": lr, "warmup": 100}
        # For so few weights, compiling torchao's step would take longer than the runs.
        with torch.compiler.set_stance("force_eager"):
            return convergence.held_out_loss(contender, seed, make_model, data, **settings)

    return loss


def pretrained(make, options, lr, seed):
    model = finetune.pretrained(torch.float32)
    weights = [p.detach().clone().requires_grad_() for p in finetune.trained(model)]
    setup = finetune.Setup(torch.float32, options | {"lr": lr}, make)
    finetune.fine_tune(model, weights, setup, seed)
    return finetune.held_out_loss(model)


class Task(NamedTuple):
    loss: Callable[..., float]
    rates: tuple[float, ...]
    sweep_seeds: int
    seeds: int


TASKS = {
    "distilgpt2": Task(pretrained, (5e-5, 1e-4, 2e-4), 1, 3),
    # The first 16 pixels, which are all but blank, are left out to make whole blocks.
    "Network on MNIST": Task(
        small(lambda: convergence.digits_task(768)), (1e-3, 2e-3, 4e-3, 8e-3), 3, 20
    ),
    "Transformer on text": Task(small(convergence.text_task), (5e-3, 1e-2, 2e-2, 4e-2), 2, 5),
}


class Runs:
    def __init__(self, path):
        self._path = path
        self._known = json.loads(path.read_text()) if path and path.exists() else {}

    def losses(self, task, beta2, name, lr, seeds):
        keys = [f"{task}, {beta2}, {name}, {lr}, {seed}" for seed in range(seeds)]
        make, options = CONTENDERS[name]
        for seed, key in enumerate(keys):
            if key not in self._known:
                self._known[key] = TASKS[task].loss(
                    make, options | {"betas": (0.9, beta2)}, lr, seed
                )
                if self._path:
                    self._path.write_text(json.dumps(self._known, indent=0))
        return [self._known[key] for key in keys]


def gap(losses, reference):
    """The mean percentage above the same seed's float32 run, and its standard error."""
    gaps = [100 * (x / y - 1) for x, y in zip(losses, reference, strict=True)]
    return f"{statistics.mean(gaps):+.2f} ± {statistics.stdev(gaps) / len(gaps) ** 0.5:.2f}"


def displacements():
    make = functools.partial(AdamW, weight_decay=0, state_bits=4)
    rows = [[stream, 100 * displacement_error(stream, make, (4, SIZE))] for stream in STREAMS]
    show("Error in displacement, %", ["Gradients", "4-bit"], rows, ".0f")


def main(path=None):
    runs, sweeps, rows = Runs(path), [], []
    for name, task in TASKS.items():
        for beta2 in (0.999, 0.95):
            losses = functools.partial(runs.losses, name, beta2)
            sweep = {x: statistics.mean(losses(REFERENCE, x, task.sweep_seeds)) for x in task.rates}
            sweeps.append([name, beta2, ", ".join(f"{x:g}: {y:.4f}" for x, y in sweep.items())])
            lr = min(sweep, key=sweep.get)
            reference, *others = (losses(x, lr, task.seeds) for x in CONTENDERS)
            gaps = [gap(x, reference) for x in others]
            rows.append([name, beta2, lr, task.seeds, statistics.mean(reference), *gaps])
    show("Float32's held-out loss by rate", ["Model", "β₂", "Rate: loss"], sweeps, "g")
    headers = ["Model", "β₂", "Rate", "Seeds", *CONTENDERS]
    show("Float32's held-out loss, and the others' above it in %", headers, rows, ".5g")
    displacements()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
