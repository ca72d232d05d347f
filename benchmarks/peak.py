"""The process's peak memory in fine-tuning two pretrained models, beside the peers. Needs Linux.

The ordinary recipe accumulates two micro-batches and clips. The batches are tiny, so that
activations add little. The first run downloads the models, 800 MB, from Hugging Face.
"""

import gc
import json
import os
import sys

import torch

import adamite.torch
from benchmarks.harness import growth, in_new_process, resident, show

STEPS = 2
MODELS = {
    "ViT-base": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    "BERT-base": ("google-bert/bert-base-uncased", "AutoModelForSequenceClassification"),
}
F32, BF16 = torch.float32, torch.bfloat16


def _peer(make):
    def start(params):
        optimizer = make(params)
        optimizer.register_step_pre_hook(lambda *_: _clip(params))
        return optimizer, 2

    return start


def _clip(params):
    torch.nn.utils.clip_grad_norm_(params, 1.0)


def _torch(params):
    return torch.optim.AdamW(params, lr=1e-5, fused=True)


def _bitsandbytes(params):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(params, lr=1e-5)


def _torchao(params):
    import torchao.optim

    return torchao.optim.AdamW4bit(params, lr=1e-5, bf16_stochastic_round=True)


def _ours(**options):
    guards = {"max_grad_norm": 1.0, "nonfinite": "skip"}
    return lambda params: (adamite.torch.AdamW(params, lr=1e-5, **guards, **options), 2)


def _in_backward(**options):
    def start(params):
        optimizer = adamite.torch.AdamW(params, lr=1e-5, **options)
        optimizer.step_in_backward()
        return optimizer, 1

    return start


SETUPS = {  # the weights' dtype, and what gives the optimizer and the number of micro-batches
    "torch fused, float32": (F32, _peer(_torch)),
    "torch fused, bf16": (BF16, _peer(_torch)),
    "bitsandbytes 8-bit, bf16": (BF16, _peer(_bitsandbytes)),
    "torchao 4-bit, bf16": (BF16, _peer(_torchao)),
    "bf16, state_bits=8": (BF16, _ours(state_bits=8)),
    "bf16, state_bits=4": (BF16, _ours(state_bits=4)),
    "bf16, state_bits=4, grad_bits=8": (BF16, _ours(state_bits=4, grad_bits=8)),
    "bf16, state_bits=4, during backward": (BF16, _in_backward(state_bits=4)),
}


def train(model, start, held):
    """It notes in `held` the resident bytes after each iteration's backward passes."""
    optimizer, parts = start([*model.parameters()])
    batch = {"input_ids": torch.arange(16)[None]}
    if model.main_input_name == "pixel_values":
        batch = {"pixel_values": torch.randn(1, 3, 64, 64), "interpolate_pos_encoding": True}
    for _ in range(STEPS):
        for _ in range(parts):
            model(**batch, labels=torch.tensor([1])).loss.backward()
        held.append(resident())
        optimizer.step()
        optimizer.zero_grad()


def measure(model_name, setup):
    import transformers

    (path, kind), (dtype, start) = MODELS[model_name], SETUPS[setup]
    # A twin of one layer loads the libraries and compiles the kernels, so they are not counted.
    small = transformers.AutoConfig.from_pretrained(path, num_hidden_layers=1)
    train(getattr(transformers, kind).from_config(small, dtype=dtype), start, [])
    gc.collect()
    before, held = resident(), []

    model = getattr(transformers, kind).from_pretrained(path, dtype=dtype).train()
    for param in model.parameters():
        param.data = param.data.clone()  # out of the mapped file
    gc.collect()
    peak = resident() + growth(lambda: train(model, start, held))
    return [(x - before) / model.num_parameters() for x in (held[-1], peak)]


def main():
    # With a fixed threshold glibc gives freed tensors back, so resident memory is what is in use.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "TQDM_DISABLE": "1"}
    env["TRANSFORMERS_VERBOSITY"] = "error"
    rows = [
        [setup, *(x for name in MODELS for x in in_new_process(__name__, name, setup, env=env))]
        for setup in SETUPS
    ]
    headers = [f"{name}, {when}" for name in MODELS for when in ("after backward", "peak")]
    show("Bytes a parameter in fine-tuning", ["Setup", *headers], rows)


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
