"""What several test files share."""

import copy
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).parents[1]

FORMATS = {
    "float32": (torch.float32, {}),
    "float32-16": (torch.float32, {"state_bits": 16}),
    "float32-8": (torch.float32, {"state_bits": 8}),
    "bf16": (torch.bfloat16, {}),
    "bf16-8": (torch.bfloat16, {"state_bits": 8}),
    "bf16-master-32": (torch.bfloat16, {"state_bits": 32, "master_weights": True}),
    "fp16": (torch.float16, {}),
    "fp16-master-8": (torch.float16, {"state_bits": 8, "master_weights": True}),
}


def tolerance(dtype, steps, lr, size=4.0):
    """How far weights of up to `size` may stray from exact Adam.

    A step rounds the weight twice, and its own 16 or so roundings, counting those that the
    moments carry, act on at most 4 lr. Each is half an epsilon.
    """
    epsilon = (torch.finfo if isinstance(dtype, torch.dtype) else np.finfo)(dtype).eps
    return steps * float(epsilon) / 2 * (2 * size + 16 * 4 * lr)


def reals(tensor):
    tensor = tensor.detach().resolve_conj()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().numpy().copy()


def moments_of_nibbles(state):
    """m and v from 4-bit state, by the manual's account of its bits."""
    byte = np.asarray(state["nibbles"]).astype(int)
    scales = np.asarray(state["nibble_scales"]).astype(int).repeat(32, -1) % 2**16

    def at(octaves):
        return 2 ** np.floor(octaves) * (1 + octaves % 1)

    root = at(-40 + scales % 256 / 4 - byte % 16 * 2.0 ** (scales // 256 % 4 - 3))
    ratio = byte // 16 / 7 * at(-(scales // 1024) / 4) * float(state["ratio_bound"])
    return ratio * root, root**2


def parameters(shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(s, dtype=dtype, generator=generator).requires_grad_() for s in shapes]


def train(optimizer, steps):
    """Step with gradients that depend only on the step's number in `steps` and on the shapes."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for group in optimizer.param_groups:
            for p in group["params"]:
                wide = torch.complex64 if p.is_complex() else torch.float32
                p.grad = torch.randn(p.shape, dtype=wide, generator=generator).to(p.dtype)
        optimizer.step()


def snapshot(optimizer):
    """A copy of everything that a step or a load could change."""
    params = [p.detach() for group in optimizer.param_groups for p in group["params"]]
    return copy.deepcopy({"params": params, **optimizer.state_dict()})


def assert_same(a, b):
    """Equal to the bit, through dicts and sequences."""
    if isinstance(a, dict):
        assert a.keys() == b.keys()
        for key in a:
            assert_same(a[key], b[key])
    elif isinstance(a, list | tuple):
        for x, y in zip(a, b, strict=True):
            assert_same(x, y)
    elif isinstance(a, torch.Tensor):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
    else:
        np.testing.assert_array_equal(a, b, strict=True)


def run_python(code, cwd=None, **environment):
    """What a script prints in a new process."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(
        command, env=os.environ | environment, cwd=cwd, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
