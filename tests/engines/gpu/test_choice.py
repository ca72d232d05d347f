"""Which engine takes what, and torch's fused step as an engine."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from adamite.engines.gpu import launch
from adamite.torch import Adam, AdamW
from adamite.torch.planning import engine_trial, rows
from tests.engines.gpu.support import (
    CUDA,
    DEVICE,
    assert_same,
    choose_as_on_a_gpu,
    engines_of,
    everything,
    give_gradients,
    needs_triton,
    random,
)
from tests.oracle import Oracle

FUSED, TRITON, FOREACH, PLAIN = "HandoffEngine", "GpuEngine", "ForeachEngine", "EagerEngine"


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    choose_as_on_a_gpu(monkeypatch)


def chosen(param, gradient=None, **options):
    param.grad = torch.ones_like(param) if gradient is None else gradient
    optimizer = Adam([param], **options)
    optimizer.step()
    (engine,) = engines_of(optimizer)
    return engine


def on_device(value, dtype=torch.float32):
    return torch.tensor(value, dtype=dtype, device=DEVICE)


def channels_last():
    return random((2, 3, 4, 5)).to(memory_format=torch.channels_last)


HANDED_OFF = {
    "float32": lambda: chosen(random(4)),
    "float64": lambda: chosen(random(4).double(), amsgrad=True, maximize=True),
    "channels_last": lambda: chosen(channels_last()),
    "unaligned": lambda: chosen(random(5)[1:]),
    "size-1 axis": lambda: chosen(random((2, 1, 9)), random(18).as_strided((2, 1, 9), (9, 1, 1))),
    "tensor rate": lambda: chosen(random(4), lr=on_device(0.1)),
    "idle options": lambda: chosen(random(4), state_bits=32, master_weights=True),
}
KEPT = {
    "bfloat16": lambda: chosen(random(4).bfloat16()),
    "narrow state": lambda: chosen(random(4), state_bits=16),
    "float32 state": lambda: chosen(random(4).double(), state_bits=32),
    "complex": lambda: chosen(random(4, 0, torch.complex64)),
    "keras": lambda: chosen(random(4), eps_mode="keras"),
    "clipping": lambda: chosen(random(4), max_grad_norm=1.0),
    "skip": lambda: chosen(random(4), nonfinite="skip"),
    "raise": lambda: chosen(random(4), nonfinite="raise"),
    "gaps": lambda: chosen(random(8)[::2], random(8)[::2]),
    "other gradient layout": lambda: chosen(channels_last(), random((2, 3, 4, 5))),
    "expanded gradient": lambda: chosen(random(4), random(1).expand(4)),
    "float64 rate": lambda: chosen(random(4), lr=on_device(0.1, torch.float64)),
    "tensor betas": lambda: chosen(random(4), betas=(on_device(0.5), on_device(0.75))),
}
IN_LISTS = {"complex", "gaps", "other gradient layout", "expanded gradient"}
if not CUDA:  # where the host can read such settings
    IN_LISTS |= {"float64 rate", "tensor betas"}


@pytest.mark.parametrize("case", HANDED_OFF)
def test_torchs_own_format_goes_to_torch(case):
    assert HANDED_OFF[case]() == FUSED


@needs_triton
@pytest.mark.parametrize("case", KEPT)
def test_the_rest_goes_to_triton_or_else_plain_torch(case, monkeypatch):
    assert KEPT[case]() == TRITON
    monkeypatch.setattr(launch, "_triton", lambda: None)
    monkeypatch.setattr(rows, "_seen", {})  # as in a process of that other machine
    assert KEPT[case]() == (FOREACH if case in IN_LISTS else PLAIN)


def test_differentiable_stays_plain():
    param = random(4).requires_grad_().clone()
    assert chosen(param, differentiable=True) == PLAIN


@needs_triton
def test_the_choice_follows_the_layouts():
    param = random((3, 4))
    param.grad, optimizer = random((3, 4), 1), Adam([param])
    optimizer.step()
    assert engines_of(optimizer) == [FUSED]
    param.grad = random((4, 3), 2).T
    optimizer.step()
    assert engines_of(optimizer) == [TRITON]
    param.grad = random((3, 4), 3)
    optimizer.state[param]["exp_avg"] = random((4, 3), 4).T
    optimizer.step()
    assert engines_of(optimizer) == [TRITON]
    assert optimizer.state[param]["step"] == 3


def test_a_named_engine_that_cannot_serve_says_why(monkeypatch):
    monkeypatch.setattr(launch, "_triton", lambda: None)
    with pytest.raises(RuntimeError, match=r"pip install triton.*Nothing was changed"):
        chosen(random(4), engine="triton")
    with pytest.raises(RuntimeError, match="can't serve the device meta"):
        chosen(torch.ones(4, device="meta"), engine="triton")


@needs_triton
def test_triton_refuses_cpu_tensors_without_the_interpreter():
    script = """if True:
        import sys, torch, adamite.torch
        assert "triton" not in sys.modules
        p = torch.ones(4)
        p.grad = torch.ones(4)
        adamite.torch.Adam([p], engine="triton").step()
    """
    env = {**os.environ, "TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert "can't serve CPU tensors unless TRITON_INTERPRET=1" in result.stderr


@needs_triton
@pytest.mark.skipif(CUDA, reason="needs the interpreter")
def test_the_interpreter_refuses_cuda_tensors():
    assert "while TRITON_INTERPRET=1" in launch.obstacle(torch.device("cuda", 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_fused_groups_follow_algorithm_1(dtype, amsgrad):
    # Torch may round the betas to float32. These ones are exact in it.
    groups = [
        {"lr": 0.125, "weight_decay": 0.5, "betas": (0.875, 0.9375)},
        {"lr": 0.25, "weight_decay": 0.5, "decoupled": True, "betas": (0.5, 0.75)},
        {"lr": 0.0625, "maximize": True, "betas": (0.5, 0.5), "eps": 0.125},
    ]
    params = [random(11, seed, dtype).requires_grad_() for seed in range(3)]
    oracles = [
        Oracle(p.tolist(), amsgrad=amsgrad, **g) for p, g in zip(params, groups, strict=True)
    ]
    for param, group in zip(params, groups, strict=True):
        group |= {"params": [param], "decoupled_weight_decay": group.pop("decoupled", False)}
    groups[1]["lr"] = on_device([0.25])
    optimizer, steps = Adam(groups, amsgrad=amsgrad), 4
    for step in range(steps):
        give_gradients(params, step)
        params[step % 3].grad = None  # so that the counts differ
        given = [p.grad if p.grad is None else p.grad.clone() for p in params]
        optimizer.step()
        assert_same([p.grad for p in params], given)
        for oracle, param in zip(oracles, params, strict=True):
            if param.grad is not None:
                oracle.step(param.grad.tolist())
    assert engines_of(optimizer) == [FUSED]
    # A step rounds a weight below 4 twice, and its change, below 1/2, about ten times.
    tolerance = steps * 8 * torch.finfo(dtype).eps
    for oracle, param in zip(oracles, params, strict=True):
        np.testing.assert_allclose(param.tolist(), oracle.weights, rtol=0, atol=tolerance)
        assert optimizer.state[param]["step"] == oracle.t


def test_fused_equals_torchs_optimizer_to_the_bit():
    ours, theirs = ([random(100), random(0), random((3, 4))] for _ in range(2))
    optimizers = AdamW(ours, lr=0.1), torch.optim.AdamW(theirs, lr=0.1, fused=True)
    for step in range(5):
        for params, optimizer in zip((ours, theirs), optimizers, strict=True):
            give_gradients(params, step)
            optimizer.step()
    assert_same(ours, theirs)


def test_fused_counts_exactly():
    params = [random(4), random(0)]
    optimizer = Adam(params)
    give_gradients(params, 0)
    optimizer.step()
    optimizer.state[params[0]]["step"].fill_(2**24)
    optimizer.step()
    assert (optimizer.state[params[0]]["step"].item(), engines_of(optimizer)) == (
        2**24 + 1,
        [FUSED],
    )


@pytest.mark.parametrize("nonfinite", ["skip", "raise"])
def test_a_guard_keeps_the_weights_finite_beside_a_huge_gradient(nonfinite):
    """Torch's CUDA kernel would make a NaN of it, since its square is no float32."""
    param = torch.ones(2, device=DEVICE)
    param.grad = on_device([2e19, 1.0])
    optimizer = Adam([param], lr=0.125, nonfinite=nonfinite)
    optimizer.step()
    assert FUSED not in engines_of(optimizer)
    assert param.tolist() == pytest.approx([0.875, 0.875], rel=2.0**-22)
    assert optimizer.skipped_steps == 0


@needs_triton
@pytest.mark.parametrize(
    ("capability", "served"), [((7, 0), False), ((7, 5), True), ((12, 0), True)]
)
def test_which_gpus_are_served(capability, served, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(launch, "interprets", lambda: False)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert (launch.obstacle(torch.device("cuda", 0)) is None) == served


@needs_triton
@pytest.mark.parametrize("options", [{}, {"state_bits": 8, "nonfinite": "skip"}], ids=str)
@pytest.mark.parametrize("modes", [(True, False, True), (False, True, False)], ids=str)
def test_steps_may_be_in_inference_mode_or_not(options, modes, monkeypatch):
    monkeypatch.setattr(engine_trial, "_faults", {})
    results = []
    for inside in (modes, [False] * 3):
        params = [random(9)]
        optimizer = Adam(params, lr=on_device(0.1), **options)
        params[0].grad = random(9, 1)
        for mode in inside:
            with torch.inference_mode(mode):
                optimizer.step()
        results.append(everything(optimizer))
    assert_same(*results)
