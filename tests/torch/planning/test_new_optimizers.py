"""What one optimizer has learnt serves the next, and never makes it wrong."""

import gc
import itertools
import weakref

import pytest
import torch

from adamite.torch import Adam, AdamW, NAdam, StableAdamW
from adamite.torch.planning import rows
from tests.support import assert_same, parameters, snapshot, train

SHAPES = [(6, 40), (7,), (6, 40)]
KINDS = [
    (AdamW, {}),
    (AdamW, {"amsgrad": True}),
    (AdamW, {"state_bits": 8, "seed": 1}),
    (AdamW, {"state_bits": 8, "seed": 2}),
    (AdamW, {"engine": "torch", "max_grad_norm": 1.0}),
    (Adam, {"weight_decay": 0.1, "eps": 0.0}),
    (NAdam, {}),
    (StableAdamW, {}),
]


def run(kind, options, transposed):
    params = parameters(SHAPES)
    if transposed:
        params[0] = params[0].detach().t().contiguous().t().requires_grad_()
    optimizer = kind(params, lr=0.1, **options)
    train(optimizer, range(3))
    return snapshot(optimizer)


def test_each_steps_as_it_would_in_a_process_of_its_own():
    cases, alone = [(*x, turned) for x, turned in itertools.product(KINDS, (False, True))], []
    for case in cases:
        rows._seen.clear()
        alone.append(run(*case))
    for _ in range(2):
        assert_same([run(*case) for case in cases], alone)


def test_a_tensor_that_only_looks_like_an_earlier_one_is_still_refused():
    train(AdamW(parameters([(40,)])), [0])
    (param,) = parameters([(40,)])
    param.grad = torch.ones(40)
    param.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match="storage of its weights has been freed or shrunk"):
        AdamW([param]).step()


def test_an_option_that_only_equals_an_earlier_one_is_still_refused():
    AdamW(parameters([(4,)]), seed=1)
    with pytest.raises(ValueError, match=r"Invalid seed: 1\.0"):
        AdamW(parameters([(4,)]), seed=1.0)


def test_nothing_that_they_share_keeps_a_tensor_alive():
    params, numbers = parameters(SHAPES), [torch.tensor(x) for x in (0.1, 0.9, 0.99)]
    optimizer = AdamW(params, lr=numbers[0], betas=tuple(numbers[1:]))
    train(optimizer, range(3))
    tensors = [*params, *numbers, params[0].grad, *optimizer.state[params[0]].values()]
    references = [*map(weakref.ref, tensors)]
    gc.disable()  # they must go at once
    try:
        del params, numbers, optimizer, tensors
        assert [x() for x in references] == [None] * len(references)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("last", "message"),
    [(lambda p: p[1], "more than one parameter group"), (lambda p: ("name", p[3]), "with names")],
)
def test_many_groups_are_checked_against_each_other_as_in_torch(last, message):
    params = parameters([(2,)] * 4)
    for kind in (AdamW, torch.optim.AdamW):
        with pytest.raises(ValueError, match=message):
            kind([{"params": [p]} for p in (*params[:3], last(params))])
        optimizer = kind([{"params": [p]} for p in params[:3]])
        with pytest.raises(ValueError, match=message):
            optimizer.add_param_group({"params": [last(params)]})
        assert len(optimizer.param_groups) == 3
