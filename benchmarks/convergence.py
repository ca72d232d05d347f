"""Does each format train like float32? Two models, three seeds, and the peers beside ours.

The forward pass is float32 for all. Only the stored weights, their gradients and the optimizer
differ, so that the optimizer is what is compared.
"""

import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import bitsandbytes
import optimi
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from adamite.engines.eager import OPS
from adamite.formats import noise, packed
from adamite.rules.adam import ratio_bound
from adamite.torch import AdamW
from benchmarks.harness import show
from benchmarks.streams import STREAMS, displacement_error
from examples.digits import load_digits

SEEDS = range(3)
FIGURE = Path(__file__).parents[1] / "docs/images/convergence.png"
F32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
CONTENDERS = {
    "float32": (F32, AdamW, {}),
    "float32, 16-bit state": (F32, AdamW, {"state_bits": 16}),
    "float32, 8-bit state": (F32, AdamW, {"state_bits": 8}),
    "bf16": (BF16, AdamW, {}),
    "bf16, 8-bit state": (BF16, AdamW, {"state_bits": 8}),
    "bf16 master weights": (BF16, AdamW, {"master_weights": True}),
    "bf16 master weights, 8-bit state": (BF16, AdamW, {"master_weights": True, "state_bits": 8}),
    "fp16": (FP16, AdamW, {}),
    "torch, bf16": (BF16, torch.optim.AdamW, {"fused": True}),
    "bitsandbytes, float32, 8-bit state": (F32, bitsandbytes.optim.AdamW8bit, {}),
    "optimi, bf16 with Kahan sums": (BF16, optimi.AdamW, {"betas": (0.9, 0.999)}),
}


class Transformer(nn.Module):
    def __init__(self, width=64, length=64):
        super().__init__()
        self.bytes, self.positions = nn.Embedding(128, width), nn.Embedding(length, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))
        self.mask = nn.Transformer.generate_square_subsequent_mask(length)

    def forward(self, tokens):
        x = self.bytes(tokens) + self.positions.weight
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        return self.head(x).transpose(1, 2)


def text_task():
    """The next character of the Python language reference, which ships with Python."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    rows = torch.tensor(list(text)).unfold(0, 65, 65)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    x, y = rows[:, :-1], rows[:, 1:]
    return (
        Transformer,
        (x[256:], y[256:], x[:256], y[:256]),
        {"lr": 2e-3, "steps": 1000, "batch": 8},
    )


def digits_task(pixels=784):
    def network():
        return nn.Sequential(nn.Linear(pixels, 128), nn.ReLU(), nn.Linear(128, 10))

    x, y, x_test, y_test = map(torch.from_numpy, load_digits())
    return (
        network,
        (x[:, -pixels:], y, x_test[:, -pixels:], y_test),
        {"lr": 3e-4, "steps": 1000, "batch": 64},
    )


def held_out_loss(contender, seed, make_model, data, lr, steps, batch, warmup=0):
    dtype, make, options = contender
    x, y, x_test, y_test = data
    torch.manual_seed(seed)
    model, order = make_model(), torch.randint(len(x), (steps, batch))
    weights = {name: nn.Parameter(p.detach().to(dtype)) for name, p in model.named_parameters()}
    options = options | ({"seed": seed} if make is AdamW else {})
    optimizer = make(list(weights.values()), lr=lr, eps=1e-8, weight_decay=0.01, **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda t: min(1, (t + 1) / (warmup + 1)) * (1 + math.cos(math.pi * t / steps)) / 2,
    )

    def loss(x, y):
        wide = {name: p.float() for name, p in weights.items()}
        return cross_entropy(torch.func.functional_call(model, wide, x), y)

    for rows in order:
        optimizer.zero_grad()
        loss(x[rows], y[rows]).backward()
        optimizer.step()
        schedule.step()
    return loss(x_test, y_test).item()


def plot(gaps):
    """`gaps[task][contender]` holds each seed's percentage above float32."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, (task, by_name) in zip(figure.subplots(1, 2, sharey=True), gaps.items(), strict=True):
        axes.axvspan(-0.5, 0.5, color="0.92")
        for name, values in reversed(by_name.items()):
            colour = "tab:blue" if CONTENDERS[name][1] is AdamW else "tab:orange"
            axes.plot(values, [name] * len(values), "o", color=colour, alpha=0.7)
        axes.set_xscale("symlog", linthresh=1)
        axes.set(title=task, xlabel="held-out loss above float32's, % (grey: ±0.5)")
        axes.set_xticks([-0.5, 0, 0.5, 1, 5, 30])
        axes.xaxis.set_major_formatter("{x:g}")
    figure.savefig(FIGURE, dpi=100)


class OneField(AdamW):
    """Float32 state, with just one field of the 8-bit word rounded: "root" or "ratio"."""

    def __init__(self, params, field):
        super().__init__(params, weight_decay=0)
        self.field = field

    def step(self):
        super().step()
        (state,) = self.state.values()
        m, v = state["exp_avg"], state["exp_avg_sq"]
        index = torch.arange(len(m), dtype=torch.int32)
        random = noise.Noise(OPS, 0, state["step"].item(), index, m, forgetting=0.001)
        bits = random.even(1, 16), random.even(0, 20)
        unit, root = packed.ratio_unit(ratio_bound(0.9, 0.999)), v.sqrt()
        word = packed.encode(OPS, m, root, 1 / unit, *bits)
        rounded_m, rounded_v = packed.decode(OPS, word, unit)
        if self.field == "root":
            v.copy_(rounded_v)
        else:
            m.copy_(rounded_m / rounded_v.sqrt() * root)


def losses():
    columns, gaps = {}, {}
    for task, prepare in {
        "Transformer on text": text_task,
        "Network on MNIST": digits_task,
    }.items():
        make_model, data, settings = prepare()
        final = {
            name: [held_out_loss(contender, seed, make_model, data, **settings) for seed in SEEDS]
            for name, contender in tqdm(CONTENDERS.items(), desc=task, leave=False)
        }
        wide = final["float32"]
        gaps[task] = {
            n: [100 * (a / b - 1) for a, b in zip(v, wide, strict=True)] for n, v in final.items()
        }
        columns[task] = [
            f"{statistics.mean(v):.4f} ({100 * (math.fsum(v) / math.fsum(wide) - 1):+.2f}%)"
            for v in final.values()
        ]
        columns[task].append(f"{100 * (max(wide) - min(wide)) / statistics.mean(wide):.2f}%")
    names = [*CONTENDERS, "spread of float32's seeds"]
    show("Final held-out loss", ["Format", *columns], zip(names, *columns.values(), strict=True))
    plot(gaps)


def displacements():
    makers = {
        "16-bit state": lambda params: AdamW(params, weight_decay=0, state_bits=16),
        "8-bit state": lambda params: AdamW(params, weight_decay=0, state_bits=8),
        "only √v rounded": lambda params: OneField(params, "root"),
        "only m/√v rounded": lambda params: OneField(params, "ratio"),
        "bitsandbytes": lambda params: bitsandbytes.optim.Adam8bit(params, min_8bit_size=0),
    }
    rows = [[s, *(100 * displacement_error(s, make) for make in makers.values())] for s in STREAMS]
    show("Error in displacement, %", ["Gradients", *makers], rows)


def main():
    losses()
    displacements()
