"""Parameters that look alike are loaded, described and measured together, and each as if alone."""

import copy
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from adamite.torch import AdamW, NAdam, StableAdamW, report
from adamite.torch.views import sample
from tests.support import assert_same, parameters, snapshot, train

FORMATS = [{}, {"state_bits": 16}, {"state_bits": 8, "master_weights": True}, {"state_bits": 4}]


def look_alikes(dtype=torch.float32):
    """Cohorts in two layouts, of scalars, of nothing, of two stacks, and of an odd size."""
    shapes = [(4, 6, 6, 32)] * 6 + [(), (0, 3)] * 2 + [(3, 16_384)] * 3 + [(3, 5)] * 2
    params = parameters(shapes, dtype)
    for param in params[:3]:
        param.data = param.data.contiguous(memory_format=torch.channels_last)
    return params


def trained(make, params, **options):
    """The second parameter has taken a step more than the rest."""
    optimizer = make(params, **options)
    params[1].grad = torch.ones_like(params[1])
    optimizer.step()
    train(optimizer, range(2))
    return optimizer


@pytest.mark.parametrize(
    ("old", "dtype"),
    [*zip(FORMATS, [torch.float32, torch.complex64, torch.bfloat16, torch.float32], strict=True)],
    ids=str,
)
def test_each_is_loaded_and_exported_as_it_would_be_alone(old, dtype):
    params = look_alikes(dtype)
    saved = trained(AdamW, params, engine="torch", **old).state_dict()
    for new in FORMATS:
        together = AdamW(params, **new)
        together.load_state_dict(saved)
        exported = together.torch_state_dict()["state"]
        for n, param in enumerate(params):
            alone, group = AdamW([param], **new), saved["param_groups"][0] | {"params": [n]}
            alone.load_state_dict({"state": {n: saved["state"][n]}, "param_groups": [group]})
            assert_same(together.state[param], alone.state[param])
            assert_same(exported[n], alone.torch_state_dict()["state"][0])
            for key, x in together.state[param].items():
                assert x.stride() == alone.state[param][key].stride()
                assert x.untyped_storage().nbytes() == x.nbytes
        sources = [*together.state.values(), *saved["state"].values()]
        tensors = [x for one in sources for x in one.values() if torch.is_tensor(x) and x.numel()]
        assert len({x.data_ptr() for x in tensors}) == len(tensors)


def spoil(key, value):
    return lambda entry: entry[key].view(-1)[-1:].fill_(value)


@pytest.mark.parametrize("n", [4, 12])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (spoil("exp_avg", -math.inf), "exp_avg holds a NaN or an infinity"),
        (spoil("exp_avg_sq", math.nan), "exp_avg_sq holds a NaN or an infinity"),
        (spoil("exp_avg_sq", -1e-30), "exp_avg_sq has negative values"),
        (spoil("exp_avg_sq", 0), "exp_avg_sq is 0 where exp_avg is not"),
        (spoil("step", 0), "step is 0, and yet exp_avg is not"),
        (spoil("step", 2.5), "step is 2.5"),
        (lambda entry: entry.update(exp_avg=entry["exp_avg"][:1]), "exp_avg has shape"),
        (lambda entry: entry.pop("step"), "step is missing"),
    ],
)
def test_the_one_that_is_damaged_is_named(n, damage, message):
    saved = trained(torch.optim.AdamW, look_alikes()).state_dict()
    optimizer = AdamW(look_alikes())
    optimizer.load_state_dict(saved)
    before = snapshot(optimizer)
    damage(saved["state"][n])
    with pytest.raises(ValueError, match=f"parameter {n} of group 0.*does not fit: {message}"):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)


def test_a_nan_in_our_own_checkpoint_hides_no_other_fault():
    optimizer = trained(AdamW, look_alikes(), engine="torch")
    saved = copy.deepcopy(optimizer.state_dict())
    for key in ("exp_avg", "exp_avg_sq"):
        spoil(key, math.nan)(saved["state"][3])
    optimizer.load_state_dict(saved)
    spoil("exp_avg_sq", 0)(saved["state"][4])
    with pytest.warns(UserWarning, match="exp_avg_sq is 0 where exp_avg is not"):
        optimizer.load_state_dict(saved)
    spoil("exp_avg_sq", -1)(saved["state"][4])
    with pytest.raises(ValueError, match=r"parameter 4 .*negative values"):
        optimizer.load_state_dict(saved)


def test_groups_are_alike_only_if_their_options_are():
    def make(**last):
        a, b, c = parameters([(4,)] * 3)
        return AdamW([{"params": [a]}, {"params": [b], "lr": 0.5}, {"params": [c], **last}])

    train(source := make(), [0])
    saved, target = source.state_dict(), make(state_bits=8)
    target.load_state_dict(saved)
    assert ["moments" in entry for entry in target.state.values()] == [False, False, True]
    assert [len(batch.parameters) for batch in target.describe().batches] == [2, 1]
    saved["param_groups"][1]["eps"] = -1.0
    with pytest.raises(ValueError, match="Invalid epsilon"):
        target.load_state_dict(saved)


def test_describe_tells_of_the_one_that_differs():
    params = parameters([(4, 4)] * 5)
    train(optimizer := AdamW(params), [0])
    params[2].grad = params[2].grad.t()
    optimizer.state[params[3]]["exp_avg"].untyped_storage().resize_(0)
    description = optimizer.describe()
    assert "why       group 0 parameter 2: weights with gaps, or a gradient" in description
    assert [*description.left_out.values()] == [("group 0 parameter 3",)]


@pytest.mark.parametrize(
    ("make", "dtype", "options"),
    [
        (AdamW, torch.complex64, {}),
        (AdamW, torch.bfloat16, FORMATS[2]),
        (AdamW, torch.float32, FORMATS[3]),
        (NAdam, torch.float32, {}),
        (StableAdamW, torch.float32, {"lr": 0.01}),
        (AdamW, torch.float32, {"grad_bits": 8}),
    ],
)
def test_each_is_measured_as_it_would_be_alone(make, dtype, options):
    params = look_alikes(dtype)
    optimizer = trained(make, params, engine="torch", **options)
    optimizer.zero_grad()
    sum(param.abs().square().sum() for param in params).backward()
    for param in params[3:5] + params[-2:]:
        param.grad.zero_()
    params[2].grad.mul_(math.inf)
    rows = report(optimizer, torch.nn.Module()).rows.values()
    assert [n for n, row in enumerate(rows) if row.nonfinite] == [2]
    for param, row in zip(params, rows, strict=True):
        alone = make([param], **{key: x for key, x in options.items() if key != "grad_bits"})
        alone.state[param] = optimizer.state[param]
        (expected,) = report(alone, torch.nn.Module()).rows.values()
        # Only the order of the float64 sums differs, and where torch's vector loops have tails.
        for x, y in zip(row, expected, strict=True):
            assert x == (pytest.approx(y, rel=2**-20, nan_ok=True) if isinstance(y, float) else y)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.size = max(self.size, 0 if op.is_view else result.numel())
        return result


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 2, 1, 0)])
def test_a_gradient_of_any_layout_is_sampled_without_a_copy(order):
    gradient = torch.arange(16 * 3 * 5 * 32.0).view(16, 3, 5, 32).permute(order)
    with Largest() as largest:
        kept = sample(gradient)
    assert kept.tolist() == gradient.flatten().tolist()[::31]
    assert largest.size == len(kept)
