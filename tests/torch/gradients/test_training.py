"""An unchanged training loop with `grad_bits=8`."""

import copy
import gc
import io
import math
import weakref

import pytest
import torch
from torch import nn

from adamite import NonFiniteGradientError
from adamite.torch import AdamW, NAdam, StableAdamW
from tests.support import assert_same, snapshot
from tests.torch.gradients.support import (
    assert_near,
    deliver,
    exact,
    is_narrow,
    language_model,
    loss_of,
    narrowed,
    random,
)


def train(model, optimizer, steps, zero=None):
    for step in steps:
        for part in range(3):
            (loss_of(model, 3 * step + part) / 3).backward()
        optimizer.step()
        (zero or optimizer.zero_grad)()


def test_a_step_is_torchs_on_the_decoded_and_clipped_gradient(engine):
    param, ours = narrowed(random(0), lr=0.1, max_grad_norm=1.0, engine=engine)
    twin = nn.Parameter(param.detach().double())
    theirs = torch.optim.AdamW([twin], lr=0.1)
    for step in range(1, 3):
        deliver(param, step * random(step))
        twin.grad = exact(param.grad).double()
        norm = nn.utils.clip_grad_norm_([twin], 1.0)
        ours.step(), theirs.step()
        assert ours.grad_norm.item() == pytest.approx(norm.item(), rel=1e-12)
        torch.testing.assert_close(param, twin.float())
        ours.zero_grad()


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        (AdamW, torch.bfloat16, {"state_bits": 8}),
        (AdamW, torch.float16, {"master_weights": True, "ema_decay": 0.9, "cautious": True}),
        (NAdam, torch.float32, {"weight_decay": 0.1, "maximize": True}),
        (StableAdamW, torch.float32, {}),
    ],
)
def test_other_formats_and_rules_step_as_on_the_decoded_gradient(kind, dtype, options):
    param, twin = (nn.Parameter(random(9, dtype=dtype)) for _ in range(2))
    twin.grad_dtype = torch.float32
    ours, wide = kind([param], lr=0.1, grad_bits=8, **options), kind([twin], lr=0.1, **options)
    for step in range(3):
        deliver(param, random(step, dtype=dtype))
        twin.grad = exact(param.grad)
        ours.step(), wide.step()
    # The two kernels may fuse different products, which tips a rare rounding.
    assert (~param.isclose(twin, atol=1e-6)).float().mean() < 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tied_model_trains_as_without_it(dtype):
    losses = []
    for bits in (None, 8):
        model = language_model(dtype)
        optimizer = AdamW(model.parameters(), 3e-3, grad_bits=bits, max_grad_norm=1.0)
        train(model, optimizer, range(20))
        losses.append(loss_of(model, 1000).item())
    assert losses[0] < 2
    assert losses[1] == pytest.approx(losses[0], rel=0.01)


def test_a_gradient_is_freed_before_the_next_one_arrives():
    model, wide = language_model(), []
    _optimizer = AdamW(model.parameters(), grad_bits=8)
    model[4].weight.register_hook(lambda g: wide.append(weakref.ref(g.untyped_storage())))
    model[1].weight.register_hook(lambda _: wide.append(wide.pop()()))
    for part in range(2):
        loss_of(model, part).backward()
    assert wide == [None, None]
    assert [is_narrow(p.grad) for p in model.parameters()] == [
        p.dim() == 2 for p in model.parameters()
    ]


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("owner", ["model", "optimizer"])
def test_a_resumed_run_repeats_the_unbroken_one_however_it_zeroes(owner, to_none):
    def start():
        model = language_model(torch.bfloat16)
        return model, AdamW(model.parameters(), grad_bits=8, state_bits=8, nonfinite="skip")

    model, optimizer = start()
    train(model, optimizer, range(4))
    first, its = start()
    train(first, its, range(2), lambda: (first if owner == "model" else its).zero_grad(to_none))
    file = io.BytesIO()
    torch.save((first.state_dict(), its.state_dict()), file)
    second, again = start()
    for part, saved in zip((second, again), torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(saved)
    for run in (first, its), (second, again), copy.deepcopy((first, its)):
        train(*run, range(2, 4), lambda run=run: run[owner != "model"].zero_grad(to_none))
        assert_same(snapshot(run[1]), snapshot(optimizer))


@pytest.mark.parametrize(("saved", "ours"), [(8, None), (None, 8)])
def test_the_option_belongs_to_the_optimizer_and_not_to_a_checkpoint(saved, ours):
    param = nn.Parameter(random(0))
    optimizer = AdamW([param], grad_bits=ours)
    optimizer.load_state_dict(AdamW([nn.Parameter(random(0))], grad_bits=saved).state_dict())
    deliver(param, random(1))
    assert is_narrow(param.grad) == bool(ours)


def test_a_nan_in_one_micro_batch_skips_the_step_or_raises():
    bad = random(1)
    bad[5, 5] = math.nan
    param, optimizer = narrowed(random(0), bad, random(2), nonfinite="skip")
    optimizer.step()
    assert (optimizer.skipped_steps, len(optimizer.nonfinite_names)) == (1, 1)
    optimizer.nonfinite = "raise"
    with pytest.raises(NonFiniteGradientError, match="parameter 0"):
        optimizer.step()
    assert torch.equal(param, random(99))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((64, 32), torch.float32), ((128, 33), torch.float32), ((128, 64), torch.float64)],
)
def test_a_gradient_that_blocks_do_not_suit_stays_as_it_is(shape, dtype):
    param, optimizer = narrowed(random(0, shape, dtype))
    assert type(param.grad) is torch.Tensor
    assert torch.equal(param.grad, random(0, shape, dtype))
    optimizer.step()


def test_a_transposed_gradient_is_added_element_for_element():
    param, _optimizer = narrowed(torch.zeros(130, 64), random(5, (64, 130)).t())
    assert_near(param.grad, random(5, (64, 130)).t())


def test_a_buffer_that_the_user_put_in_grad_keeps_its_place():
    param, optimizer = narrowed(random(0))
    optimizer.step()
    param.grad = buffer = torch.zeros(130, 64)
    deliver(param, random(1))
    assert param.grad is buffer
    assert "because a wider tensor stands in its .grad" in optimizer.describe()
    assert torch.equal(buffer, random(1))
    optimizer.step()
    assert optimizer.state[param]["step"] == 2


def test_it_follows_groups_that_are_thawed_added_and_edited():
    frozen, added, edited = (nn.Parameter(random(n), requires_grad=bool(n)) for n in range(3))
    optimizer = AdamW([{"params": [frozen], "grad_bits": 8}, {"params": [edited]}])
    assert not frozen.requires_grad
    optimizer.add_param_group({"params": [added], "grad_bits": 8})
    frozen.requires_grad_()

    def kinds():
        optimizer.zero_grad()
        for param in (frozen, added, edited):
            deliver(param, random(0))
        optimizer.step()
        return [is_narrow(x.grad) for x in (frozen, added, edited)]

    assert kinds() == [True, True, False]
    optimizer.param_groups[0]["grad_bits"], optimizer.param_groups[1]["grad_bits"] = None, 8
    kinds()
    assert kinds() == [False, True, True]


def test_a_lazy_module_is_served_from_its_first_gradient():
    model = nn.LazyLinear(130)
    optimizer = AdamW(model.parameters(), grad_bits=8)
    model(random(0, (3, 64))).sum().backward()
    assert is_narrow(model.weight.grad)
    optimizer.step()


def test_the_hooks_go_with_the_optimizer_and_keep_nothing_alive():
    param, optimizer = narrowed(random(0))
    optimizer.step()
    del optimizer
    gc.collect()
    expected = exact(param.grad) + random(1)
    deliver(param, random(1))
    assert_near(param.grad, expected)
    param.grad = None
    deliver(param, random(1))
    assert type(param.grad) is torch.Tensor

    param, optimizer = narrowed(random(0), random(1))
    optimizer.step()
    references = [weakref.ref(x) for x in (param, optimizer, param.grad.stored.codes)]
    del param, optimizer
    gc.collect()
    assert [x() for x in references] == [None] * 3


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_gradient_with_a_graph_keeps_it():
    param, _optimizer = narrowed(random(0))
    first = exact(param.grad)
    param.square().sum().backward(create_graph=True)
    torch.testing.assert_close(param.grad, first + 2 * param)
    assert torch.autograd.grad(param.grad.sum(), param)[0].eq(2).all()
    param.grad = None


def test_stepping_during_backward_has_no_gradient_to_keep():
    models = language_model(), language_model()
    for model, bits in zip(models, (8, None), strict=True):
        optimizer = AdamW(model.parameters(), grad_bits=bits)
        with optimizer.step_in_backward():
            loss_of(model, 0).backward()
            optimizer.step()
        loss_of(model, 1).backward()
        assert is_narrow(model[1].weight.grad) == bool(bits)
    assert_same(*(dict(model.state_dict()) for model in models))


def test_a_wrong_value_is_refused():
    with pytest.raises(ValueError, match=r"Invalid grad_bits: 4\. Choose from None, 8"):
        AdamW([nn.Parameter(random(0))], grad_bits=4)


def test_describe_tells_the_same_before_during_and_after_an_iteration():
    model = language_model(torch.bfloat16)
    optimizer = AdamW(model.named_parameters(), grad_bits=8, state_bits=4)
    told = [optimizer.describe()]
    for action in loss_of(model, 0).backward, optimizer.step, optimizer.zero_grad:
        action()
        told.append(optimizer.describe())
    assert told == [told[0]] * 4
    large, small = told[0].batches
    assert "8-bit gradients, 4-bit state" in large.format
    assert large.gradient_bytes == large.elements * (1 + 2 / 32)
    assert large.reasons == ()
    assert "its gradient is not kept in 8 bits, because it has fewer than" in str(small.reasons)
