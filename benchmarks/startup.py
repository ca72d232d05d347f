"""Whole processes that import an optimizer and take one step, with and without cached kernels."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

from benchmarks.harness import show

ROUNDS = 3

_TORCH = """
import torch
{imports}
p = torch.ones(1000, 100, dtype=torch.{dtype}, requires_grad=True)
p.grad = torch.ones_like(p){sparse}
step = {optimizer}([p], {options}).step
"""
_NUMPY = """
import numpy as np, adamite
optimizer = adamite.Adam(np.ones(10**5, np.float32))
step = lambda: optimizer.step(np.ones(10**5, np.float32))
"""
_TIMED = """
import time
start = time.perf_counter()
step()
print(time.perf_counter() - start)
"""


def _torch(optimizer, options="", dtype="float32", sparse=""):
    imports = "import adamite.torch" if optimizer.startswith("adamite") else ""
    return _TORCH.format(**locals())


PEER = _torch("torch.optim.AdamW", "fused=True")
OURS = {
    "`AdamW`": _torch("adamite.torch.AdamW"),
    "`AdamW`, bf16, 8-bit state, clipping": _torch(
        "adamite.torch.AdamW", "state_bits=8, max_grad_norm=1.0", "bfloat16"
    ),
    "`SparseAdam`": _torch("adamite.torch.SparseAdam", sparse=".to_sparse(1)"),
    "NumPy's `Adam`": _NUMPY,
}


def run(program, bytecode, kernels):
    """Give the seconds that a new process takes in all, and in its step."""
    # Python keeps byte code for users, whatever this machine is set to do.
    folders = {"PYTHONPYCACHEPREFIX": bytecode, "NUMBA_CACHE_DIR": kernels}
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | folders
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", program + _TIMED], env=environment)
    return time.perf_counter() - start, float(output)


def main():
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as bytecode:
        for program in (PEER, OURS["`AdamW`"]):
            run(program, bytecode, bytecode)
        for _ in range(ROUNDS):
            for name, program in OURS.items():
                with tempfile.TemporaryDirectory() as kernels:
                    for cache in ("cold", "warm"):
                        seconds[name, cache].append(run(program, bytecode, kernels))
                if name.startswith("`AdamW`"):
                    seconds["peer"].append(run(PEER, bytecode, bytecode))
    medians = {key: [*map(statistics.median, zip(*x, strict=True))] for key, x in seconds.items()}

    peer, peers_step = medians["peer"]
    rows = [["torch's fused `AdamW`", peers_step, peers_step, peer, peer, 1.0]]
    for name in OURS:
        (cold, cold_step), (warm, warm_step) = medians[name, "cold"], medians[name, "warm"]
        speed = None if name.startswith("NumPy") else peer / warm
        rows.append([name, cold_step, warm_step, cold, warm, speed])
    headers = ["First step, cold, s", "Cached, s", "Process, cold, s", "Cached, s", "Speed, cached"]
    show("Start-up", ["Optimizer", *headers], rows)
