"""The kernels that we ship, as Triton compiles them, against the CPU kernel and the oracle.

    TRITON_INTERPRET=0 pytest tests/engines/gpu/test_compiled.py -k bf16-8

runs one case, on the GPU if there is one, and otherwise on the simulator.
"""

import copy
import math

import pytest
import torch

import adamite.torch
from adamite.engines.gpu.kernels import TILE
from adamite.torch import (
    Adam,
    Adamax,
    AdamW,
    AdamWScheduleFree,
    NAdam,
    RAdam,
    RuleOptimizer,
    SparseAdam,
    StableAdamW,
)
from tests.engines.gpu import simulator, test_engine
from tests.engines.gpu.support import DEVICE, SIMULATED, everything, needs_compiler, random
from tests.formats import test_new_codecs as codecs
from tests.rules.reducing import LAMB, Standardised
from tests.support import FORMATS, assert_same

pytestmark = needs_compiler

# An optimizer, the weights' dtype, and options. Every test below runs each of them.
CASES = {
    **{name: (AdamW, *stored) for name, stored in FORMATS.items()},
    "float64-amsgrad": (Adam, torch.float64, {"amsgrad": True}),
    "adamax": (Adamax, torch.float32, {"state_bits": 8}),
    "nadam-average": (NAdam, torch.bfloat16, {"ema_decay": 0.75}),
    "radam": (RAdam, torch.float32, {"betas": (0.5, 0.9)}),
    "stable": (StableAdamW, torch.bfloat16, {}),
    "schedule-free": (AdamWScheduleFree, torch.float32, {}),
    "cautious-auto": (AdamW, torch.float32, {"cautious": True, "max_grad_norm": "auto"}),
    "lamb": (RuleOptimizer, torch.float32, {"rule": LAMB()}),
    "two-phases": (RuleOptimizer, torch.bfloat16, {"rule": Standardised()}),
}
every_case = pytest.mark.parametrize("case", CASES)
COMMON = {"lr": 0.01, "weight_decay": 0.5, "max_grad_norm": 10.0, "nonfinite": "skip"}
STEPS = 8  # RAdam changes its formula at the sixth.
SKIPPED, UNCLIPPED = 2, 3

# A few units of float32 between the engines tip about one rounding to 16 bits in a thousand.
TIPPED = 0.01

test_groups_follow_algorithm_1 = test_engine.test_groups_follow_algorithm_1
test_any_layout = test_engine.test_any_layout
test_many_sizes_in_one_launch = test_engine.test_many_sizes_in_one_launch
test_offsets_past_32_bits = test_engine.test_offsets_past_32_bits
test_denormals_are_kept = test_engine.test_denormals_are_kept
test_vectors_and_lone_elements_agree = (
    test_engine.test_vectors_and_lone_elements_agree_and_stay_inside
)


def test_every_optimizer_has_a_case():
    public = [getattr(adamite.torch, name) for name in adamite.torch.__all__]
    optimizers = {x for x in public if isinstance(x, type) and issubclass(x, torch.optim.Optimizer)}
    assert optimizers - {kind for kind, _, _ in CASES.values()} == {SparseAdam}


def started(case, engine, device, **common):
    """Return parameters and their optimizer. No weight is near zero, where errors are magnified.

    The first has more than a tile and a tail, the second is not aligned, and the third has gaps.
    """
    kind, dtype, options = CASES[case]
    memory = random(3 * TILE, device=device)
    memory = (memory + memory.sign()).to(dtype)
    params = [
        memory[: TILE + 539],
        memory[-TILE - 71 : -TILE],
        memory[-TILE:].view(8, -1)[:, :96:2],
    ]
    optimizer = kind(params, engine=engine, **common | options)
    if kind is AdamWScheduleFree:
        optimizer.train()
    return params, optimizer


def give_gradients(params, step):
    for number, param in enumerate(params):
        gradient = random(param.shape, 10 * step + number + 1, device=param.device)
        param.grad = (gradient / 16 if step == UNCLIPPED else gradient).to(param.dtype)


def assert_alike(got, expected, name):
    """Check what two engines stored after one step from the same state."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), name
    tipped = math.ceil(TIPPED * got.numel())
    if name.endswith(
        "residual"
    ):  # It counts units of float32's last place, or up to 8 times finer.
        assert ((got - expected).int().abs() > 64).sum() <= tipped, name
    elif got.element_size() <= 2 or not got.is_floating_point():
        assert (got != expected).sum() <= tipped, name
    if got.is_floating_point():
        # Narrow values are neighbours. Wide ones have a few roundings of the largest between them,
        # and 1 - β₂ᵗ magnifies the error of a float64 power up to 1,000 times.
        is_mean_of_float32 = name == "rate_share"
        unit = torch.finfo(torch.float32 if is_mean_of_float32 else got.dtype).eps
        slack = (4 * min(unit, 2.0**-23) + 1000 * 2.0**-52) * expected.abs().max().item()
        torch.testing.assert_close(
            got, expected, rtol=unit, atol=slack, msg=lambda x: f"{name}: {x}"
        )


@every_case
def test_each_step_is_the_cpu_kernels(case):
    ours, optimizer = started(case, "triton", DEVICE, **COMMON)
    theirs, reference = started(case, "numba", "cpu", **COMMON)
    for step in range(STEPS):
        before = everything(optimizer) if step else None
        for params, stepper in ((ours, optimizer), (theirs, reference)):
            give_gradients(params, step)
            if step == SKIPPED:
                params[0].grad[TILE + 3] = math.nan
            stepper.step()
        if step == SKIPPED:
            assert_same(everything(optimizer), before)
            continue
        norm = float(reference.grad_norm)
        assert (norm < COMMON["max_grad_norm"]) == (step == UNCLIPPED)
        # The CPU kernel may sum short runs of squares in float32.
        assert float(optimizer.grad_norm) == pytest.approx(norm, rel=2.0**-20)
        for got, expected in zip(everything(optimizer), everything(reference), strict=True):
            assert got.keys() == expected.keys()
            for name in got:
                assert_alike(got[name], expected[name], name)
        # Both go on from the same bits, so that a tipped rounding does not widen the next gap.
        reference.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        for param, source in zip(theirs, ours, strict=True):
            param.copy_(source)
    assert optimizer.skipped_steps == 1


@every_case
def test_a_nan_survives_rounding(case):
    """A GPU's NaN has every payload bit set, so noise that is added to it would carry."""
    results = []
    for engine, device in (("triton", DEVICE), ("numba", "cpu")):
        unguarded = COMMON | {"max_grad_norm": None, "nonfinite": "propagate"}
        (param, *_), optimizer = started(case, engine, device, **unguarded)
        give_gradients([param], 0)
        param.grad[0], param.grad[-1] = math.nan, math.nan
        for step in (1, 2):  # In the second, only the moments remember.
            optimizer.step()
            results.append(param.isnan().nonzero().flatten().tolist())
            param.fill_(1)
            give_gradients([param], step)
    assert results[:2] == results[2:]
    assert {0, len(param) - 1} <= {*results[1]}


@pytest.mark.skipif(not SIMULATED, reason="a GPU is of one kind")
@pytest.mark.parametrize("capability", [75, 120], ids="sm_{}".format)
def test_the_oldest_and_the_newest_gpu(capability):
    with simulator.installed(capability) as driver:
        test_each_step_is_the_cpu_kernels("bf16-8")
    assert f".target sm_{capability}" in driver.launched[-1].ptx


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_4_bit_state_is_what_the_cpu_kernel_stores(dtype):
    runs = []
    for engine, device in (("triton", DEVICE), ("numba", "cpu")):
        params = [random(shape, dtype=dtype, device=device) for shape in [(45, 96), (32, 256)]]
        params[1] = params[1][:, ::2]
        optimizer = AdamW(params, lr=0.01, state_bits=4, engine=engine)
        give_gradients(params, 0)
        params[0].grad[0, :3] = torch.tensor([math.nan, 1e4, 0.0])
        for _ in range(2):
            optimizer.step()
        runs.append(everything(optimizer))
    for got, expected in zip(*runs, strict=True):
        for name in ("nibbles", "nibble_scales"):
            assert_alike(got[name], expected[name], name)
        close = got["weights"].isclose(expected["weights"], atol=1e-6, equal_nan=True)
        assert (~close).sum() <= TIPPED * close.numel()


def test_a_codec_with_blocks_stores_what_the_cpu_kernel_does(monkeypatch):
    codecs.list_codecs(monkeypatch)
    stored = []
    for engine, device in (("triton", DEVICE), ("numba", "cpu")):
        params = [random(TILE + 96, device=device), random((3, 128), device=device)[:, ::2]]
        options = {"state_bits": codecs.BY_BLOCK, "engine": engine}
        optimizer = RuleOptimizer(params, codecs.Momentum(), lr=0.1, **options)
        for step in range(2):
            give_gradients(params, step)
            optimizer.step()
        stored.append([(k, x.cpu()) for p in params for k, x in optimizer.state[p].items()])
    for (name, got), (_, expected) in zip(*stored, strict=True):
        assert_alike(got, expected, name)


@pytest.mark.parametrize("bits", [None, 4])
def test_8_bit_gradients_are_added_and_read_as_by_the_cpu_kernel(bits):
    runs = []
    for engine, device in (("triton", DEVICE), ("numba", "cpu")):
        param = random((45, 96), dtype=torch.bfloat16, device=device).requires_grad_()
        optimizer = AdamW([param], state_bits=bits, grad_bits=8, engine=engine, **COMMON)
        parts = [param.detach() * 3, param.detach().flip(0)]
        for part in parts:
            param.backward(part.clone())
        optimizer.step()
        parts[0][0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
        param.backward(parts[0])
        optimizer.step()
        assert optimizer.skipped_steps == 1
        assert param.grad.stored.codes[0, :3].tolist() == [-128, 127, -127]
        runs.append([x.detach().cpu() for x in (*param.grad.stored, param)])
    for got, expected in zip(*runs, strict=True):
        assert (got != expected).sum() <= TIPPED * got.numel()
