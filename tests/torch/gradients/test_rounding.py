"""What the bytes hold."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import ROOT, assert_same
from tests.torch.gradients.support import assert_near, deliver, exact, gap, narrowed, random


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_sum_is_within_a_gap_of_the_last_sum_and_the_gradient(engine, dtype):
    param, _optimizer = narrowed(random(0, dtype=dtype), engine=engine)
    assert_near(param.grad, random(0, dtype=dtype))
    expected = exact(param.grad).double() + random(1, dtype=dtype)
    deliver(param, random(1, dtype=dtype))
    assert_near(param.grad, expected)
    assert (param.grad.shape, param.grad.dtype) == (param.shape, dtype)
    assert sum(x.nbytes for x in param.grad.stored) == param.numel() * (1 + 2 / 32)


def test_the_engines_store_the_same_bytes(engine):
    ours, plain = (narrowed(random(0), engine=name) for name in (engine, "torch"))
    assert torch.equal(exact(ours[0].grad), exact(plain[0].grad))


@settings(max_examples=25)
@given(st.integers(-100, 120), st.integers(0, 30), st.integers(0, 1000))
def test_any_size_and_any_outlier_is_within_a_gap(exponent, outlier, seed):
    gradient = random(seed) * 2.0 ** (exponent - outlier / 2)
    gradient[::3, 5] *= 2.0 ** (outlier / 2)
    param, _optimizer = narrowed(gradient)
    error = (exact(param.grad).double() - gradient).abs()
    assert (error <= gap(gradient).clamp(min=2.0**-110)).all()


@pytest.mark.parametrize("steps", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_same_gradient_is_rounded_without_bias(dtype, steps):
    gradient, times = random(0, dtype=dtype), 400
    gradient[:, 0] = 300  # so that most of the others are below one gap
    param, optimizer = narrowed(gradient)
    total = 0
    for _ in range(times):
        total = total + exact(param.grad).double()
        if steps:
            optimizer.step()
        optimizer.zero_grad()
        deliver(param, gradient)
    # One rounding's deviation is at most half a gap.
    errors = (total / times - gradient) / (gap(gradient) / 2 / math.sqrt(times))
    assert errors.abs().max() < 5
    assert (errors * gradient.sign()).mean().abs() < 0.1


def test_additions_far_below_a_gap_add_up():
    first = torch.zeros(130, 64)
    first[:, ::32] = 126
    small = torch.full_like(first, 0.01)
    param, _optimizer = narrowed(first, *[small] * 200)
    assert exact(param.grad)[first == 0].mean().item() == pytest.approx(2, rel=0.03)


def test_rows_that_get_no_gradient_are_not_rounded_again_and_again():
    param, _optimizer = narrowed(random(0), *[torch.zeros(130, 64)] * 100)
    assert_near(param.grad, random(0), roundings=4)
    before = exact(param.grad)
    deliver(param, torch.zeros(130, 64))
    assert (exact(param.grad) != before).float().mean() < 1e-3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of Triton's interpreter
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_stays_so_and_harms_no_neighbour(engine, bad):
    gradient = random(0)
    gradient[7, 40] = bad
    param, _optimizer = narrowed(random(1), gradient, random(2), engine=engine)
    expected = random(1) + gradient + random(2)
    torch.testing.assert_close(param.grad.clone(), expected, rtol=0, atol=0.15, equal_nan=True)
    torch.testing.assert_close(param.grad.mul_(-2)[7, 40].item(), -2 * bad, equal_nan=True)
    _optimizer.step()
    assert torch.equal(param.isnan(), ~expected.isfinite())
    param.grad.zero_()
    deliver(param, random(3))
    assert_near(param.grad, random(3))


def test_a_factor_near_one_is_applied_on_average():
    param, _optimizer = narrowed(random(0))
    before = exact(param.grad).abs().sum()
    for _ in range(100):
        param.grad.mul_(0.999)
    assert exact(param.grad).abs().sum() / before == pytest.approx(0.999**100, rel=0.005)


def test_zeros_stay_zeros():
    gradient = random(0) * (random(1) > 0)
    gradient[3] = 0
    param, _optimizer = narrowed(gradient, gradient)
    assert not param.grad[gradient == 0].any()


def test_the_saved_bytes_of_version_1_mean_what_they_did():
    saved = torch.load(ROOT / "tests/data/gradient-v1.pt", weights_only=False)
    optimizer = saved["optimizer"]
    (param,) = optimizer.param_groups[0]["params"]
    deliver(param, random(0, param.shape))
    for array, name in zip(param.grad.stored, ("codes", "scales"), strict=True):
        array.copy_(saved[name])
    assert_same(param.grad.clone(), saved["values"])
    assert saved["codes"][0, :3].tolist() == [-128, 127, -127]
    assert torch.equal(
        saved["values"][1, :32], saved["codes"][1, :32] * saved["scales"][1, :1].float()
    )
    optimizer.step()
    assert torch.equal(param.isnan(), ~saved["values"].isfinite())
