"""The step of DeepSpeed's CPU offload: one flat float32 partition, beside DeepSpeedCPUAdam."""

import json
import os
import sys

import adamite.torch
from benchmarks import models
from benchmarks.harness import growth, in_new_process, race, show
from benchmarks.large import deepspeed

PARTITION = [(100_000_000,)]
PEER = "DeepSpeedCPUAdam"
STEPS = {
    PEER: deepspeed,
    "adamite, float32": lambda params: adamite.torch.AdamW(params).step,
    "adamite, 16-bit state": lambda params: adamite.torch.AdamW(params, state_bits=16).step,
    "adamite, 8-bit state": lambda params: adamite.torch.AdamW(params, state_bits=8).step,
}


def peak(name):
    """The growth of the process over three steps from no state, in bytes a parameter."""
    STEPS[name](models.parameters([(4096,)]))()  # compile and import first
    params = models.parameters(PARTITION)
    step = STEPS[name](params)
    return growth(lambda: [step() for _ in range(3)]) / params[0].numel()


def speeds():
    params = models.parameters(PARTITION)
    return race({name: make(params) for name, make in STEPS.items()}, rounds=31)


def main():
    seconds, env = speeds(), os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    rows = [
        [name, x * 1e3, seconds[PEER] / x, in_new_process(__name__, name, env=env)]
        for name, x in seconds.items()
    ]
    headers = ["Step", "ms", "Against DeepSpeed", "Peak bytes a parameter"]
    show("DeepSpeed's CPU offload, 100M parameters", headers, rows)


if __name__ == "__main__":
    print(json.dumps(peak(sys.argv[1])))
