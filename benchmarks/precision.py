"""The speed of the narrow formats, as a multiple of torch's fused float32 step."""

import json
import os
import re

import torch
from llvmlite.binding import get_host_cpu_features

import adamite.torch
from benchmarks import models
from benchmarks.harness import in_new_process, race, show

FORMATS = {  # weights, options, bytes moved for a parameter
    "float32": (torch.float32, {}, 28),
    "bf16 weights and state": (torch.bfloat16, {}, 14),
    "float32 weights, 8-bit state": (torch.float32, {"state_bits": 8}, 16),
    "bf16 weights, 8-bit state": (torch.bfloat16, {"state_bits": 8}, 10),
    "float32 weights, 4-bit state": (torch.float32, {"state_bits": 4}, 14.1),
    "bf16 weights, 4-bit state": (torch.bfloat16, {"state_bits": 4}, 8.1),
    "float32 weights, 16-bit state": (torch.float32, {"state_bits": 16}, 20),
    "bf16 master weights, bf16 state": (torch.bfloat16, {"master_weights": True}, 18),
    "fp16 weights, bf16 state": (torch.float16, {}, 14),
}


def speedups(shapes):
    params = {dtype: models.parameters(shapes, dtype) for dtype, *_ in FORMATS.values()}
    steps = {"torch": torch.optim.AdamW(params[torch.float32], fused=True).step}
    for name, (dtype, options, *_) in FORMATS.items():
        steps[name] = adamite.torch.AdamW(params[dtype], **options).step
    seconds = race(steps, rounds=25)
    bandwidth = 28e-9 * sum(p.numel() for p in params[torch.float32]) / seconds["torch"]
    return {name: seconds["torch"] / seconds[name] for name in FORMATS} | {"GB/s": bandwidth}


def against_torchao():
    """Its step is compiled for each shape, and slow, so this has one shape and few rounds."""
    from torchao.optim import AdamW4bit

    rows = []
    for dtype in (torch.float32, torch.bfloat16):
        params = models.parameters([(2048, 2048)] * 4, dtype)
        ours, theirs = adamite.torch.AdamW(params, state_bits=4), AdamW4bit(params)
        seconds = race({"ours": ours.step, "theirs": theirs.step}, rounds=5)
        ours, theirs = seconds["ours"], seconds["theirs"]
        rows.append([dtype, 1e3 * ours, 1e3 * theirs, theirs / ours])
    show("4-bit state, 17M", ["Weights", "adamite, ms", "torchao, ms", "Speed-up"], rows)


def main():
    columns = {"35M": speedups(models.MEDIUM), "124M": speedups(models.GPT2)}
    features = get_host_cpu_features()
    if features.get("avx512f"):
        narrowed = re.sub(r"\+(avx512|avx10|evex)", r"-\1", features.flatten())
        environment = os.environ | {"NUMBA_CPU_FEATURES": narrowed, "ATEN_CPU_CAPABILITY": "avx2"}
        columns["35M, AVX2 alone"] = in_new_process(__name__, env=environment)
    rows = [
        [name, moved, *(column[name] for column in columns.values())]
        for name, (*_, moved) in FORMATS.items()
    ]
    rows.append(["(torch's step, GB/s)", 28, *(c["GB/s"] for c in columns.values())])
    show("Narrow formats", ["Format", "Bytes moved", *columns], rows)
    against_torchao()


if __name__ == "__main__":
    print(json.dumps(speedups(models.MEDIUM)))
