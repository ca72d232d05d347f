"""Stepping during backward, against the ordinary step."""

import copy
import gc
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from adamite.torch import Adam, AdamW
from tests.oracle import Oracle

FORMATS = [
    (torch.float64, {"amsgrad": True}),
    (torch.float32, {}),
    (torch.float32, {"state_bits": 16}),
    (torch.float32, {"state_bits": 8}),
    (torch.bfloat16, {}),
    (torch.bfloat16, {"state_bits": 32}),
    (torch.bfloat16, {"state_bits": 8}),
    (torch.bfloat16, {"master_weights": True, "state_bits": 8}),
    (torch.float16, {"master_weights": True}),
]
TOKENS = torch.randint(11, (8, 16), generator=torch.Generator().manual_seed(0))


class Tied(nn.Module):
    """The embedding is also the output layer, and one layer is used twice."""

    def __init__(self):
        super().__init__()
        self.embedding, self.twice, self.once = (
            nn.Embedding(11, 9),
            *(nn.Linear(9, 9) for _ in "ab"),
        )
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, step, call=lambda layer, x: layer(x)):
        x = self.embedding(TOKENS[step])
        for layer in (self.twice, self.once, self.twice):
            x = call(layer, x).tanh()
        return nn.functional.cross_entropy(x @ self.embedding.weight.T, TOKENS[step].flip(0))


def start(dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = Tied().to(dtype)
    groups = [
        {"params": [(n, p) for n, p in model.named_parameters() if p.dim() == 2]},
        {"params": [(n, p) for n, p in model.named_parameters() if p.dim() == 1], "lr": 0.02},
    ]
    return model, AdamW(groups, **{"lr": 0.01} | options)


def train(model, optimizer, steps, **keywords):
    for step in steps:
        optimizer.zero_grad()
        model(step, **keywords).backward()
        optimizer.step()


def assert_same(first, second):
    runs = [
        [{"weights": p, **optimizer.state.get(p, {})} for p in model.parameters()]
        for model, optimizer in (first, second)
    ]
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def both(script, *arguments, **options):
    """Run `script` with the ordinary step and with hooks, and compare."""
    ordinary, early = start(*arguments, **options), start(*arguments, **options)
    script(*ordinary)
    with early[1].step_in_backward():
        script(*early)
    assert_same(ordinary, early)
    return early


@pytest.mark.parametrize("engine", ["numba", "torch"])
@pytest.mark.parametrize(("dtype", "options"), FORMATS, ids=str)
def test_it_equals_the_ordinary_step_under_a_schedule(dtype, options, engine):
    def script(model, optimizer):
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10)
        for step in range(5):
            train(model, optimizer, [step])
            schedule.step()

    model, optimizer = both(script, dtype, engine=engine, **options)
    assert optimizer.state[model.embedding.weight]["step"] == 5
    assert model.unused not in optimizer.state


def test_it_follows_algorithm_1():
    theta = torch.tensor([5.0, -3.0], dtype=torch.float64, requires_grad=True)
    optimizer, oracle = Adam([theta], lr=0.1), Oracle([5.0, -3.0], lr=0.1)
    with optimizer.step_in_backward():
        for _ in range(3):
            oracle.step(2 * oracle.weights)
            theta.square().sum().backward()
            # Each step rounds the weight once, and a step 50 times smaller a few times.
            np.testing.assert_allclose(theta.detach(), oracle.weights, rtol=3 * 2**-52)
            optimizer.step()


def test_one_gradient_exists_at_a_time(monkeypatch):
    # With a trainer's module imported, the hook searches the stack.
    monkeypatch.setitem(sys.modules, "pytorch_lightning.trainer.trainer", types.ModuleType("x"))
    model, optimizer = start()
    alive, counts = [], []

    def note(param):
        alive.append(weakref.ref(param.grad))
        counts.append(sum(gradient() is not None for gradient in alive))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(note)
    optimizer.step_in_backward()
    train(model, optimizer, range(3))
    assert counts == [1] * 15


def freeze(model, _):
    model.once.weight.requires_grad_(not model.once.weight.requires_grad)


def reload(_, optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def replace_data(model, _):
    model.twice.weight.data = model.twice.weight.data.t().contiguous().t()


def narrow(_, optimizer):
    optimizer.param_groups[0]["state_bits"] = 8


def reorder(_, optimizer):
    for key in ("params", "param_names"):
        optimizer.param_groups[0][key].reverse()


def by_hand(model, _):
    model.unused.grad = torch.ones_like(model.unused)


def switch_engine(_, optimizer):
    optimizer.engine = "torch"


def forget(_, optimizer):
    optimizer.state.clear()


CHANGES = [freeze, reload, replace_data, narrow, reorder, by_hand, switch_engine, forget]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(CHANGES), min_size=3, max_size=7))
def test_whatever_changes_between_iterations(changes):
    def script(model, optimizer):
        train(model, optimizer, [0])
        for step, change in enumerate(changes, 1):
            optimizer.zero_grad()
            change(model, optimizer)
            model(step).backward()
            optimizer.step()

    both(script, torch.bfloat16)


def test_a_group_that_is_added_later():
    def script(model, optimizer):
        last = optimizer.param_groups.pop()
        train(model, optimizer, [0])
        model.zero_grad()
        optimizer.add_param_group(last)
        train(model, optimizer, [1, 2])

    model, _ = both(script, torch.bfloat16)
    assert model.once.bias.grad is None


def test_a_closure_a_tensor_rate_and_checkpointed_activations():
    def script(model, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = model(0, lambda layer, x: checkpoint(layer, x, use_reentrant=False))
            loss.backward()
            return loss

        assert optimizer.step(closure) > optimizer.step(closure)

    both(script, lr=torch.tensor(0.01))


def test_removing_it_and_copying_the_optimizer():
    ordinary, (model, optimizer) = start(torch.bfloat16), start(torch.bfloat16)
    train(*ordinary, range(4))
    train(model, optimizer, [0])
    handle = optimizer.step_in_backward()
    assert optimizer.step_in_backward() is handle
    train(model, optimizer, [1, 2])
    twin = copy.deepcopy((model, optimizer))
    handle.remove()
    for run in ((model, optimizer), twin):
        train(*run, [3])
        assert run[0].once.bias.grad is not None
        assert_same(run, ordinary)


def test_the_hooks_do_not_keep_a_model_alive():
    model, optimizer = start()
    optimizer.step_in_backward()
    train(model, optimizer, [0])
    weight = weakref.ref(model.once.weight)
    del model, optimizer
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize(
    ("name", "value"), [("max_grad_norm", 1.0), ("nonfinite", "skip"), ("nonfinite", "raise")]
)
def test_guards_are_refused_even_when_set_later(name, value):
    model, optimizer = start(**{name: value})
    with pytest.raises(RuntimeError, match=f"{name}.* needs every gradient"):
        optimizer.step_in_backward()
    train(model, optimizer, [0])
    assert model.once.bias.grad is not None

    model, optimizer = start()
    optimizer.step_in_backward()
    setattr(optimizer, name, value)
    with pytest.raises(RuntimeError, match="needs every gradient"):
        model(0).backward()
    assert_same((model, optimizer), start())


def test_differentiable_is_refused():
    with pytest.raises(RuntimeError, match="differentiable=True"):
        start(differentiable=True)[1].step_in_backward()


def test_accumulation_is_refused_before_a_second_update():
    ordinary, (model, optimizer) = start(), start()
    train(*ordinary, [0])
    optimizer.step_in_backward()
    model(0).backward()
    with pytest.raises(RuntimeError, match="second gradient"):
        model(1).backward()
    optimizer.step()
    assert_same((model, optimizer), ordinary)


def test_reentrant_checkpoints_are_refused_where_they_split_a_gradient():
    def around(name):
        def script(model, optimizer):
            def call(layer, x):
                inside = layer is getattr(model, name)
                return checkpoint(layer, x, use_reentrant=True) if inside else layer(x)

            train(model, optimizer, range(2), call=call)

        return script

    both(around("once"))
    with pytest.raises(RuntimeError, match=r"'twice\..*use_reentrant=False"):
        both(around("twice"))


def test_a_weight_that_backward_still_needs_is_noticed():
    x, weight = (torch.ones(2, 2, requires_grad=True) for _ in range(2))
    loss = (x @ weight.detach() @ weight).sum()
    with Adam([weight]).step_in_backward(), pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_a_scaler_is_refused_only_while_it_scales_and_the_hooks_are_on():
    def iteration(model, optimizer, scaler):
        optimizer.zero_grad()
        scaler.scale(model(0)).backward()
        scaler.step(optimizer)
        scaler.update()

    both(lambda *run: iteration(*run, torch.amp.GradScaler("cpu", enabled=False)))
    model, optimizer = start()
    with optimizer.step_in_backward(), pytest.raises(RuntimeError, match="scaled gradients"):
        iteration(model, optimizer, torch.amp.GradScaler("cpu"))
    iteration(model, optimizer, torch.amp.GradScaler("cpu"))
    assert optimizer.state[model.once.bias]["step"] == 2


@pytest.mark.parametrize("in_place", [False, True])
def test_a_rate_that_comes_too_late_is_refused(in_place):
    model, optimizer = start(lr=torch.tensor(0.01))
    optimizer.step_in_backward()
    model(0).backward()
    if in_place:
        optimizer.param_groups[0]["lr"].fill_(0.5)
    else:
        optimizer.param_groups[1]["lr"] = 0.5
    with pytest.raises(RuntimeError, match=r"Set it before backward"):
        optimizer.step()


def test_a_bad_gradient_is_named():
    model, optimizer = start()
    model.embedding.sparse = True
    optimizer.step_in_backward()
    with pytest.raises(RuntimeError, match=r"'embedding\.weight'.*sparse"):
        model.embedding(TOKENS[0]).sum().backward()


def test_a_backward_pass_on_the_average_is_refused_and_changes_nothing():
    ordinary, (model, optimizer) = start(ema_decay=0.5), start(ema_decay=0.5)
    train(*ordinary, range(3))
    optimizer.step_in_backward()
    train(model, optimizer, range(2))
    with optimizer.ema_weights(), pytest.raises(RuntimeError, match="step during backward"):
        model(5).backward()
    model(2).backward()
    optimizer.step()
    assert_same((model, optimizer), ordinary)


def test_a_limit_that_is_set_in_mid_iteration_is_refused_before_the_next_weight_moves():
    first, second = (torch.ones(3, requires_grad=True) for _ in range(2))
    optimizer = AdamW([first, second])
    with optimizer.step_in_backward():
        first.sum().backward()
        optimizer.max_grad_norm = 1.0
        with pytest.raises(RuntimeError, match="max_grad_norm needs every gradient"):
            second.sum().backward()
    assert second.eq(1).all()
