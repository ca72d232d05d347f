"""Other code that uses `.grad` works, or is told what to do. It never sees nothing."""

import copy
import io
import math

import numpy as np
import pytest
import torch
from torch import nn

from adamite.torch import AdamW, report
from tests.torch.gradients.support import (
    assert_near,
    exact,
    gap,
    is_narrow,
    language_model,
    loss_of,
    narrowed,
    random,
)


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()))


def in_inference_mode(g):
    with torch.inference_mode():
        return g.view(-1)[:5].detach() * 1


READS = [
    lambda g: g.norm(),
    lambda g: g.data.abs().max().item(),
    lambda g: g.detach().cpu().numpy().copy(),
    lambda g: np.asarray(g).copy(),
    lambda g: g[3].tolist(),
    lambda g: torch.cat([g.flatten(), g.t().reshape(-1)]),
    lambda g: torch.stack([row.sum() for row in g[:4]]),
    lambda g: g.split(50)[1] @ g.T,
    lambda g: g.view(torch.int32).sum(),
    lambda g: torch.zeros_like(g).add_(g, alpha=2),
    lambda g: torch._foreach_norm([g, g[1]]),
    lambda g: g.to(torch.float64),
    lambda g: nn.utils.parameters_to_vector([g, g]),
    lambda g: f"{g[0, 0]:.4f}".encode()[2],
    copy.deepcopy,
    saved_and_loaded,
    in_inference_mode,
]


@pytest.mark.parametrize("read", READS)
def test_reading_gives_the_values(read):
    param, _optimizer = narrowed(random(0))
    values = exact(param.grad)
    torch.testing.assert_close(read(param.grad), read(values), rtol=0, atol=0)
    assert torch.equal(exact(param.grad), values)


def assigned(param):
    param.grad.data = param.grad.data * 2 + 1


def divided(param):
    param.grad /= 3


WRITES = [
    lambda p: nn.utils.clip_grad_norm_([p], 1.0),
    lambda p: nn.utils.clip_grad_norm_([p], 1.0, math.inf, foreach=True),
    lambda p: nn.utils.clip_grad_value_([p], 0.5),
    lambda p: p.grad.data.mul_(-2),
    lambda p: p.grad.mul_(random(1) > 0),
    lambda p: p.grad.div_(0.3, rounding_mode="floor"),
    lambda p: p.grad.add_(p.detach(), alpha=0.5),
    lambda p: p.grad.add_(1),
    lambda p: p.grad.add_(random(1, (64,))),
    lambda p: p.grad.add_(random(1).to_sparse()),
    lambda p: p.grad.add_(p.grad),
    lambda p: p.grad[5:].t()[::2].zero_(),
    lambda p: p.grad.chunk(2)[1].detach().mul_(3),
    lambda p: p.grad.view(-1).__setitem__(random(1).flatten() > 0, 0.0),
    lambda p: p.grad[0].copy_(p.grad[1]),
    lambda p: torch.mul(random(1), 2, out=p.grad),
    lambda p: torch._foreach_add_([p.grad], [random(1)]),
    assigned,
    divided,
]
WRITES_TWICE = [
    lambda p: nn.utils.clip_grad_value_([p], 0.5, foreach=True),
    lambda p: torch._foreach_mul_([p.grad[:5], p.grad[5:]], [0.3, 0.7]),
    lambda p: p.grad.sub_(p.grad.mean(1, keepdim=True)).neg_(),
]


@pytest.mark.parametrize("write", WRITES + WRITES_TWICE)
def test_writing_reaches_the_step(write):
    param, optimizer = narrowed(random(0))
    twin = nn.Parameter(param.detach().clone())
    twin.grad = exact(param.grad)
    first = gap(twin.grad) * 1.2 * (write in WRITES_TWICE)  # centring can raise the largest
    write(param), write(twin)
    assert is_narrow(param.grad)
    optimizer.step()
    seen = optimizer.state[param]["exp_avg"] / 0.1
    assert ((seen - twin.grad).abs() <= first + gap(twin.grad)).all()
    assert not seen[twin.grad == 0].any()


@pytest.mark.parametrize(
    "use",
    [
        lambda g: g.data_ptr(),
        lambda g: torch.from_dlpack(g),
        lambda g: g.t_(),
        lambda g: g.set_(torch.zeros(130, 64)),
        lambda g: setattr(g, "data", torch.zeros(3)),
        lambda g: setattr(g, "data", torch.zeros(200, 64)[:130]),
    ],
)
def test_what_needs_its_memory_is_told_the_remedy(use):
    param, _optimizer = narrowed(random(0))
    values = exact(param.grad)
    with pytest.raises(RuntimeError, match=r"grad_bits=8.*clone.*copy_"):
        use(param.grad)
    assert torch.equal(param.grad, values)


def test_a_copy_made_in_inference_mode_is_its_own():
    param, _optimizer = narrowed(random(0))
    with torch.inference_mode():
        values, kept = exact(param.grad), param.grad.to(torch.float64)
        param.grad.reshape(-1).zero_()
    assert torch.equal(kept, values.double())
    assert not exact(param.grad).any()


@pytest.mark.parametrize("mend", [lambda g: g.clamp_(-2, 2), lambda g: g.nan_to_num_(0, 2, -2)])
def test_an_infinity_can_be_mended(mend):
    gradient = random(0)
    gradient[0, :2] = torch.tensor([math.inf, -math.inf])
    param, _optimizer = narrowed(gradient)
    mend(param.grad)
    torch.testing.assert_close(exact(param.grad), mend(gradient), rtol=0, atol=0.06)


def test_a_hook_that_is_older_than_the_optimizer_sees_the_gradient_that_is_stepped():
    param, seen = nn.Parameter(random(0)), []
    param.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad))
    _optimizer = AdamW([param], grad_bits=8)
    param.backward(random(1))
    seen[0].zero_()
    assert not exact(param.grad).any()


def test_parameters_can_be_swapped_as_a_module_does_for_subclasses():
    model = nn.Linear(64, 130)
    optimizer = AdamW(model.parameters(), grad_bits=8)
    torch.utils.swap_tensors(model.weight, nn.Parameter(random(0)))
    for _ in range(2):
        optimizer.zero_grad()
        model(random(1, (3, 64))).sum().backward()
        optimizer.step()
    assert is_narrow(model.weight.grad)


@pytest.mark.filterwarnings("ignore::UserWarning")  # of graph breaks
def test_a_compiled_function_can_accumulate_and_scale():
    @torch.compile(backend="eager")
    def accumulate(x):
        for _ in range(3):
            (param * x).sum().backward()
        param.grad.mul_(0.5).add_(x)

    param, _optimizer = narrowed(random(0))
    accumulate(random(0))
    assert_near(param.grad, 3 * random(0), roundings=5)


def test_a_plain_tensor_that_is_hooked_is_saved_without_a_warning():
    weights = random(0).requires_grad_()
    _optimizer = AdamW([weights], grad_bits=8)
    assert torch.equal(saved_and_loaded(weights), weights)


def test_an_array_of_it_can_not_be_written_to():
    param, _optimizer = narrowed(random(0))
    with pytest.raises(ValueError, match="read-only"):
        param.grad.numpy()[0] = 0


def test_it_prints_its_values():
    param, _optimizer = narrowed(torch.full((130, 64), 126.0))
    assert "126., 126." in repr(param.grad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_model_is_cast_with_its_gradients(dtype):
    model = language_model()
    optimizer = AdamW(model.parameters(), grad_bits=8)
    loss_of(model, 0).backward()
    values = exact(model[1].weight.grad)
    model.to("cpu").to(dtype)
    assert model[1].weight.grad.dtype == dtype
    assert_near(model[1].weight.grad, values.to(dtype))
    loss_of(model, 1).backward()
    optimizer.step()


def test_a_grad_scaler_unscales_it_and_finds_an_overflow():
    param, optimizer = narrowed(random(0))
    scaler = torch.amp.GradScaler("cpu")
    for factor, steps in (1.0, 1), (1e38, 1), (1.0, 2):
        optimizer.zero_grad()
        scaler.scale((param * random(1)).sum() * factor).backward()
        scaler.unscale_(optimizer)
        if factor == 1:
            assert ((exact(param.grad) - random(1)).abs() <= 2 * gap(random(1))).all()
        scaler.step(optimizer), scaler.update()
        assert optimizer.state[param]["step"] == steps


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_torchs_optimizer_can_step_with_it(options):
    param, _optimizer = narrowed(random(0))
    twin = nn.Parameter(param.detach().clone())
    twin.grad = exact(param.grad)
    for x in (param, twin):
        torch.optim.AdamW([x], **options).step()
    assert torch.equal(param, twin)


def test_report_reads_it():
    param, optimizer = narrowed(random(0))
    twin = nn.Parameter(param.detach().clone())
    twin.grad, wide = exact(param.grad), AdamW([twin])
    optimizer.step(), wide.step()
    assert str(report(optimizer, nn.ParameterList([param]))) == str(
        report(wide, nn.ParameterList([twin]))
    )


def test_a_compiled_model_can_be_traced_again_between_micro_batches():
    model = nn.Linear(64, 130)
    _optimizer, compiled = (
        AdamW(model.parameters(), grad_bits=8),
        torch.compile(model, backend="aot_eager", fullgraph=True),
    )
    for rows in (3, 5):
        compiled(torch.ones(rows, 64)).sum().backward()
    assert is_narrow(model.weight.grad)
    torch.testing.assert_close(
        exact(model.weight.grad), torch.full((130, 64), 8.0), rtol=0.02, atol=0
    )
