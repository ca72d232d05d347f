"""Any option may change at any step, in any group, and still has every check."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adamite.torch import Adam, AdamW, AdamWScheduleFree
from tests.support import assert_same, parameters, snapshot, train

_NUMBER = st.sampled_from([float, np.float64, np.float32, torch.tensor])
_BETA = st.sampled_from([0, 0.5, 0.75, 1 - 2.0**-20])
_EDITS = st.one_of(
    st.tuples(st.sampled_from(["lr", "weight_decay"]), st.sampled_from([0, 0.125, 0.25, 1, 1.5])),
    st.tuples(st.just("eps"), st.sampled_from([2.0**-100, 2.0**-20, 0.5, 2])),
    st.tuples(st.just("betas"), st.tuples(_BETA, _BETA)),
    st.tuples(st.sampled_from(["maximize", "decoupled_weight_decay"]), st.booleans()),
)


def in_groups(kind, dtype=torch.float32, **options):
    return kind([{"params": [p]} for p in parameters([(40,)] * 3, dtype)], **options)


@settings(max_examples=60)
@given(st.lists(st.lists(st.tuples(st.integers(0, 2), _EDITS, _NUMBER), max_size=3), max_size=8))
def test_any_edits_give_torchs_steps(steps):
    ours, theirs = (in_groups(x, torch.float64, weight_decay=0.5) for x in (Adam, torch.optim.Adam))
    for step, edits in enumerate([[], *steps]):
        for group, (name, value), kind in edits:
            theirs.param_groups[group][name] = value
            if name == "betas":
                value = [*map(kind, value)]
            elif not isinstance(value, bool):
                value = kind(value)
            ours.param_groups[group][name] = value
        train(ours, [step]), train(theirs, [step])
    torch.testing.assert_close(snapshot(ours)["params"], snapshot(theirs)["params"])


def test_one_cycle_gives_torchs_steps_with_a_momentum_for_each_group(engine):
    runs = in_groups(AdamW, engine=engine), in_groups(torch.optim.AdamW)
    for optimizer in runs:
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, [0.1, 0.2, 0.3], 10, max_momentum=[0.95, 0.9, 0.99]
        )
        for step in range(9):
            train(optimizer, [step])
            schedule.step()
    torch.testing.assert_close(*(snapshot(x)["params"] for x in runs))


def test_a_list_of_betas_may_be_edited_in_place():
    runs = in_groups(AdamW), in_groups(torch.optim.AdamW)
    for optimizer in runs:
        betas = optimizer.param_groups[1]["betas"] = [0.9, 0.99]
        for step in range(4):
            betas[step % 2] -= 0.1
            train(optimizer, [step])
    torch.testing.assert_close(*(snapshot(x)["params"] for x in runs))


@pytest.mark.parametrize(
    ("options", "edit", "message"),
    [
        ({}, {"betas": (1.0, 0.999)}, "index 0: 1.0"),
        ({}, {"betas": (0.9, math.nan)}, "index 1: nan"),
        ({}, {"betas": (0.9,)}, "Give 2 numbers"),
        ({}, {"seed": 0.0}, "Invalid seed"),
        ({}, {"eps": -1e-300}, "Invalid epsilon"),
        ({}, {"weight_decay": math.inf}, "Invalid weight_decay"),
        ({}, {"weight_decay": "0.1"}, "is text"),
        ({"ema_decay": 1.0}, {"ema_decay": 1.0000001}, "Invalid ema_decay"),
        ({"ema_decay": 1.0}, {"ema_decay": True}, "Invalid ema_decay"),
        ({"state_bits": 8}, {"betas": (0.999, 0.99)}, "has no bound"),
        ({"state_bits": 8}, {"eps": 1e-20}, "would act as a larger one"),
        ({"max_grad_norm": 1.0}, {"max_grad_norm": 2.0}, "can't be set for one group"),
        ({"max_grad_norm": 1.0}, {"max_grad_norm": -1.0}, "Invalid max_grad_norm"),
    ],
)
def test_a_schedule_that_leaves_its_range_is_refused_until_it_is_put_right(options, edit, message):
    ours, twin = (in_groups(AdamW, **options) for _ in range(2))
    for optimizer in ours, twin:
        for step in range(2):
            optimizer.param_groups[1]["betas"] = (0.9 - step / 10, 0.999)
            train(optimizer, [step])
    before = dict(ours.param_groups[1])
    ours.param_groups[1].update(edit)
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            train(ours, [2])
    ours.param_groups[1].update(before)
    train(ours, [2]), train(twin, [2])
    assert_same(snapshot(ours), snapshot(twin))


def test_a_rules_own_check_sees_a_scheduled_number():
    optimizer = in_groups(AdamWScheduleFree)
    optimizer.train()
    train(optimizer, [0])
    optimizer.param_groups[2]["betas"] = (0.0, 0.999)
    with pytest.raises(ValueError, match="β₁ above 0"):
        train(optimizer, [1])


def test_denormals_count_again_once_a_falling_eps_stops_hiding_them():
    param = torch.zeros(40, requires_grad=True)
    optimizer = Adam([param], lr=1.0)
    for eps, gradient in (1e-8, 0.0), (1e-9, 0.0), (1e-30, 1e-19):
        optimizer.param_groups[0]["eps"], param.grad = eps, torch.full((40,), gradient)
        optimizer.step()
    m, v = 0.1 / (1 - 0.9**3), 0.001 / (1 - 0.999**3)
    assert param[0].item() == pytest.approx(-m / math.sqrt(v), rel=1e-3)


def test_the_limit_of_the_norm_may_follow_a_schedule():
    ours, theirs = in_groups(AdamW, eps=1.0), in_groups(torch.optim.AdamW, eps=1.0)
    params = [group["params"][0] for group in theirs.param_groups]
    theirs.register_step_pre_hook(
        lambda *_: torch.nn.utils.clip_grad_norm_(params, ours.max_grad_norm or math.inf) and None
    )
    for step, limit in enumerate([1.0, 2.0, None, 0.5]):
        ours.max_grad_norm = limit
        train(ours, [step]), train(theirs, [step])
    torch.testing.assert_close(snapshot(ours)["params"], snapshot(theirs)["params"])
