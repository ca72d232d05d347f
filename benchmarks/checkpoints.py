"""Saving, loading, copying and inspecting an optimizer."""

import copy
import io
import pickle
import time
from functools import partial

import torch

import adamite.torch
from benchmarks import models
from benchmarks.harness import race, show

TORCH = partial(torch.optim.AdamW, fused=True)
OURS = adamite.torch.AdamW
EIGHT_BITS = partial(OURS, state_bits=8)
SIZES = {"MLP": models.MLP, "LoRA": models.LORA, "1,000 tensors": models.MANY}
SECONDS = 0.6  # for each row, which is at least five rounds


def trained(make, shapes, grouped=False):
    params = models.parameters(shapes)
    if grouped:
        params = [{"params": [param], "lr": 1e-3 * 0.99**n} for n, param in enumerate(params)]
    optimizer = make(params)
    optimizer.step()
    return optimizer


def load(make, shapes, source=None, grouped=False):
    optimizer = trained(make, shapes, grouped)
    saved = copy.deepcopy(trained(source or make, shapes, grouped).state_dict())

    def run():
        optimizer.load_state_dict(saved)
        optimizer.step()

    return run


def resume(make, shapes):
    params, saved = models.parameters(shapes), trained(make, shapes).state_dict()

    def run():
        optimizer = make(params)
        optimizer.load_state_dict(saved)
        optimizer.step()

    return run


def load_file(make, shapes):
    optimizer, file = trained(make, shapes), io.BytesIO()
    torch.save(optimizer.state_dict(), file)

    def run():
        file.seek(0)
        optimizer.load_state_dict(torch.load(file))
        optimizer.step()

    return run


def applied(function):
    return lambda make, shapes: partial(function, trained(make, shapes))


def save(optimizer):
    torch.save(optimizer.state_dict(), io.BytesIO())


WORK = {  # what makes the call to time, for torch and for adamite
    "`load_state_dict` and a step": (load, OURS),
    "The same, with a group for each tensor": (partial(load, grouped=True), OURS),
    "The same, of torch's checkpoint": (partial(load, source=TORCH), OURS),
    "The same, with 8-bit state": (load, EIGHT_BITS),
    "The same, from torch's state to 8 bits": (partial(load, source=TORCH), EIGHT_BITS),
    "A new optimizer, a load and a step": (resume, OURS),
    "`torch.load`, a load and a step": (load_file, OURS),
    "`state_dict()`": (applied(lambda optimizer: len(optimizer.state_dict())), OURS),
    "`state_dict()` and `torch.save`": (applied(save), OURS),
    "`copy.deepcopy`": (applied(copy.deepcopy), OURS),
    "Pickling and unpickling": (applied(lambda x: pickle.loads(pickle.dumps(x))), OURS),
}
AT_35M = ("`torch.load`, a load and a step", "`state_dict()` and `torch.save`")


def compared(work, make, shapes):
    """Our speed over torch's, and our milliseconds."""
    calls = {"torch": work(TORCH, shapes), "adamite": work(make, shapes)}
    calls["adamite"]()  # which may compile
    start = time.perf_counter()
    for call in calls.values():
        call()
    seconds = race(calls, rounds=max(5, int(SECONDS / (time.perf_counter() - start))))
    return f"{seconds['torch'] / seconds['adamite']:.2f} ({seconds['adamite'] * 1e3:.3g})"


def inspections():
    optimizer = trained(OURS, models.MANY * 20)
    model = torch.nn.ParameterList(optimizer.param_groups[0]["params"])
    report = partial(adamite.torch.report, optimizer, model)
    return race({"`describe()`": optimizer.describe, "`report`": report}, rounds=3).items()


def main():
    rows = []
    for name, work in WORK.items():
        large = compared(*work, models.MEDIUM) if name in AT_35M else ""
        rows.append([name, *(compared(*work, shapes) for shapes in SIZES.values()), large])
    show("Checkpoints: speed over torch's fused AdamW (ms)", ["Work", *SIZES, "35M"], rows)
    show("Inspecting 20,000 tensors", ["Call", "Seconds"], inspections())
