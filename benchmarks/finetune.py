"""Does each format fine-tune a real model like float32? distilgpt2, three seeds, and the peers.

The forward and backward passes are float32 for all, because most CPUs multiply bf16 matrices
slowly. The first run downloads the model, 350 MB, from Hugging Face.
"""

import functools
import statistics
from pydoc_data.topics import topics
from typing import NamedTuple

import bitsandbytes
import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from adamite.torch import AdamW
from benchmarks.harness import show

MODEL = "distilbert/distilgpt2"
SEEDS = range(3)
STEPS, BATCH, LENGTH, HELD_OUT = 40, 2, 32, 64
LR = 5e-5  # with a linear decay, the default of Hugging Face's Trainer
F32, BF16 = torch.float32, torch.bfloat16


class Setup(NamedTuple):
    dtype: torch.dtype
    """Of the stored weights and their gradients."""
    options: dict = {}
    optimizer: type = AdamW
    scatter: bool = False
    """Whether each master weight starts at a random place among those that round to its weight."""


MASTER, EIGHT, FUSED = {"master_weights": True}, {"state_bits": 8}, {"fused": True}
REFERENCE = "torch, float32"
SETUPS = {
    REFERENCE: Setup(F32, FUSED, torch.optim.AdamW),
    "float32, 8-bit state": Setup(F32, EIGHT),
    "bf16": Setup(BF16),
    "bf16, 8-bit state": Setup(BF16, EIGHT),
    "bf16 master weights": Setup(BF16, MASTER),
    "bf16 master weights, 8-bit state": Setup(BF16, MASTER | EIGHT),
    "bf16 master weights, random first residuals": Setup(BF16, MASTER, scatter=True),
    "torch, bf16": Setup(BF16, FUSED, torch.optim.AdamW),
    "bitsandbytes, float32, 8-bit state": Setup(F32, {}, bitsandbytes.optim.AdamW8bit),
}


def pretrained(dtype):
    """A float32 model whose values fit `dtype`. With no dropout, runs differ only by setup."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=F32).to(dtype).float().eval()
    model.get_input_embeddings().requires_grad_(False)  # nearly half of the weights, and the time
    return model


def trained(model):
    return [p for p in model.parameters() if p.requires_grad]


@functools.cache
def passages():
    """Rows of tokens of the Python language reference: those to train on, and those held out."""
    text = " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False)
    rows = tokens.input_ids[0].unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[HELD_OUT:], rows[:HELD_OUT]


@torch.no_grad()
def load(model, weights):
    for target, source in zip(trained(model), weights, strict=True):
        target.copy_(source)


@torch.no_grad()
def held_out_loss(model):
    return statistics.mean(model(x, labels=x).loss.item() for x in passages()[1].split(16))


def master_weight(weight, residual):
    """By the manual's definition of a residual."""
    bits = weight.detach().float().view(torch.int32)
    return (bits + residual * (weight != 0)).view(F32)


def scatter_residuals(optimizer, weights):
    for weight in weights:
        optimizer.state[weight] = {
            "step": torch.zeros((), dtype=torch.float64),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
            "residual": torch.randint(-(2**15), 2**15, weight.shape, dtype=torch.int16),
        }


def fine_tune(model, weights, setup, seed):
    """Train `weights`, and return their optimizer. The seed picks the text and the noise."""
    torch.manual_seed(seed)
    rows = passages()[0]
    batches = rows[torch.randperm(len(rows))[: STEPS * BATCH]].split(BATCH)
    options = {"lr": LR} | setup.options | ({"seed": seed} if setup.optimizer is AdamW else {})
    optimizer = setup.optimizer(weights, weight_decay=0.01, **options)
    if setup.scatter:
        scatter_residuals(optimizer, weights)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)

    for x in batches:
        gradients = torch.autograd.grad(model(x, labels=x).loss, trained(model))
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.to(weight.dtype)
        optimizer.step()
        schedule.step()
        load(model, weights)
    return optimizer


def measure(name, seed):
    """The held-out loss, the share of weights that end as they began, and any masters' loss."""
    setup = SETUPS[name]
    model = pretrained(setup.dtype)
    first = [p.detach().to(setup.dtype, copy=True) for p in trained(model)]
    weights = [weight.clone().requires_grad_() for weight in first]
    state = fine_tune(model, weights, setup, seed).state

    unchanged = sum((new == old).sum().item() for new, old in zip(weights, first, strict=True))
    found = {"loss": held_out_loss(model), "unchanged": unchanged / sum(map(torch.numel, first))}
    if setup.options == MASTER:
        load(model, (master_weight(w, state[w]["residual"]) for w in weights))
        found["masters' loss"] = held_out_loss(model)
    return found


def report(results):
    """`results[name]` holds what `measure` gave for each seed."""
    reference = [run["loss"] for run in results[REFERENCE]]

    def above(runs, key):
        if key not in runs[0]:
            return ""
        gaps = [100 * (run[key] / loss - 1) for run, loss in zip(runs, reference, strict=True)]
        return f"{statistics.mean(gaps):+.2f} ({min(gaps):+.2f} to {max(gaps):+.2f})"

    def mean(runs, key):
        return statistics.mean(run[key] for run in runs)

    rows = [[name, mean(runs, "loss"), above(runs, "loss")] for name, runs in results.items()]
    show("Fine-tuning", ["Format", "Held-out loss", "Above float32's, %"], rows, ".4f")
    print("\nFloat32 by seed:", *(f"{loss:.4f}" for loss in reference))
    for dtype in F32, BF16:
        print(f"Before training, in {dtype}: {held_out_loss(pretrained(dtype)):.4f}")

    rows = [
        [name, 100 * mean(runs, "unchanged"), above(runs, "masters' loss")]
        for name, runs in results.items()
        if SETUPS[name].dtype == BF16
    ]
    headers = ["Format", "Weights unchanged, %", "Master weights' loss above float32's, %"]
    show("What rounding hides", headers, rows, ".0f")


def main():
    report({name: [measure(name, seed) for seed in SEEDS] for name in tqdm(SETUPS, leave=False)})
