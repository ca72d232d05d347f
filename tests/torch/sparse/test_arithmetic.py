"""SparseAdam's numbers, against the literal algorithm, torch's class and our dense step."""

import copy
import inspect
import math
import re
import runpy
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from adamite.engines.cpu import passes
from adamite.engines.cpu.sparse import SparseCpuEngine, SparseReader
from adamite.frontend.options import NonFiniteGradientError
from adamite.torch import AdamW, SparseAdam
from tests.support import FORMATS, ROOT, assert_same, reals, snapshot, tolerance
from tests.torch.sparse.support import RowOracle, gradient, random_gradient, table, train


def test_it_has_torchs_signature():
    ours = [*inspect.signature(SparseAdam).parameters.values()]
    theirs = inspect.signature(torch.optim.SparseAdam).parameters.values()
    assert [(p.name, p.default, p.kind) for p in ours[: len(theirs)]] == [
        (p.name, p.default, p.kind) for p in theirs
    ]
    assert isinstance(SparseAdam([table(1, 1)]), torch.optim.SparseAdam)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "options",
    [{}, {"eps": 0.5, "betas": (0.5, 0.75)}, {"weight_decay": 0.3}, {"maximize": True}],
    ids=str,
)
def test_it_follows_the_literal_algorithm(options, dtype, engine):
    p = table(7, 45, dtype)  # a whole vector, and a tail of each width
    optimizer = SparseAdam([p], lr=0.1, engine=engine, **options)
    literal = {"sign": -1} if options.get("maximize") else options
    oracle = RowOracle(p, lr=0.1, **literal)
    for step in range(6):
        p.grad = random_gradient(p, step)
        p.grad._values().mul_(256).round_().div_(256)  # so that their sums are exact
        optimizer.step()
        oracle.step(p.grad)
    assert np.abs(reals(p) - oracle.weights).max() < tolerance(dtype, 6, 0.1)


def test_epsilon_is_added_before_the_correction():
    """With g = ε, the paper's first step is lr / 2."""
    for mode, expected in [("keras", 0.001**0.5 / (0.001**0.5 + 1)), ("paper", 0.5)]:
        p = torch.zeros(1, 1, dtype=torch.float64)
        p.grad = gradient(p, [0], [[1e-8]])
        SparseAdam([p], lr=1, eps_mode=mode).step()
        assert -p.item() == pytest.approx(expected, rel=1e-12)


def test_a_dense_group_can_take_adamws_steps():
    p, q = torch.ones(5), torch.ones(5)
    options = {"eps": 0.1, "weight_decay": 0.1}
    train(SparseAdam([{"params": [p], "eps_mode": "paper"}], **options), range(3))
    train(AdamW([q], **options), range(3))
    assert_same(p, q)


MODELS = {
    "Embedding": lambda: nn.Embedding(30, 6, sparse=True),
    "padding": lambda: nn.Embedding(30, 6, padding_idx=3, sparse=True),
    "max_norm": lambda: nn.Embedding(30, 6, max_norm=1.0, sparse=True),
    "bag of sums": lambda: nn.EmbeddingBag(30, 6, mode="sum", sparse=True),
    "bag of means": lambda: nn.EmbeddingBag(30, 6, padding_idx=3, sparse=True),
}


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("kind", MODELS)
def test_it_trains_as_torchs_class_does(kind, set_to_none, engine):
    """Gradients are accumulated over passes, of which some steps have none, or an empty one."""
    ours = MODELS[kind]().double()
    theirs = copy.deepcopy(ours)
    optimizers = [
        SparseAdam(ours.parameters(), 0.05, (0.8, 0.9), 1e-3, engine=engine),
        torch.optim.SparseAdam(theirs.parameters(), 0.05, (0.8, 0.9), 1e-3),
    ]
    for model, optimizer in zip([ours, theirs], optimizers, strict=True):
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9)
        generator = torch.Generator().manual_seed(0)
        for batches in [[4], [4, 2, 5], [], [3], [0], [0, 2], [6], [1]]:
            optimizer.zero_grad(set_to_none)
            for size in batches:
                model(torch.randint(30, (size, 3), generator=generator)).sin().sum().backward()
            optimizer.step()
            schedule.step()
    limit = 2 * tolerance(torch.float64, 8, 0.05)
    torch.testing.assert_close(ours.weight, theirs.weight, rtol=0, atol=limit)
    mine, torchs = (next(iter(optimizer.state.values())) for optimizer in optimizers)
    assert mine["step"] == torchs["step"] == 8 - set_to_none
    for key in ("exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(mine[key], torchs[key], rtol=0, atol=limit)


@pytest.mark.parametrize("name", [name for name in FORMATS if not name.endswith("8")])
def test_named_rows_get_the_dense_steps_bits_and_others_keep_theirs(name, engine):
    dtype, options = FORMATS[name]
    p, q = table(9, 45, dtype), table(9, 45, dtype)
    options = {**options, "lr": 0.1, "weight_decay": 0.1, "engine": engine}
    ours, dense = SparseAdam([p], **options), AdamW([q], eps_mode="keras", **options)
    rows, others = [7, 0, 4, 5], [1, 2, 3, 6, 8]
    for step in range(4):
        q.grad = torch.randn(q.shape).to(dtype)
        if step == 3:
            q.grad[4, 20] = math.nan
        p.grad = q.grad if step == 0 else gradient(p, rows, q.grad[rows])
        ours.step()
        dense.step()
        if step == 0:
            first = copy.deepcopy({"weights": p.data, **ours.state[p]})
    expected = {"weights": q.data, **dense.state[q]}
    for key, value in {"weights": p.data, **ours.state[p]}.items():
        if key != "step":
            assert_same(value[rows], expected[key][rows])
            assert_same(value[others], first[key][others])


@settings(max_examples=60)
@given(
    height=st.sampled_from([1, 2, 5, 64, 65, 3000]),
    width=st.sampled_from([1, 3, 8, 16, 31, 64, 1100]),
    lengths=st.lists(st.sampled_from([0, 1, 2, 15, 16, 200]), min_size=1, max_size=3),
)
def test_any_tables_are_stepped_as_their_summed_gradients_would_be(height, width, lengths):
    height = min(height, 100_000 // width)
    params = [table(height, width) for _ in lengths]
    optimizer = SparseAdam(params, lr=0.1, max_grad_norm=math.inf)
    expected, squares = [], 0.0
    for p, length in zip(params, lengths, strict=True):
        indices, values = torch.randint(height, (length,)), torch.randn(length, width)
        p.grad, q = gradient(p, indices, values), table(height, width)
        q.grad = torch.zeros_like(q)
        for index, entry in zip(indices, values, strict=True):
            q.grad[index] += entry
        AdamW([q], lr=0.1, weight_decay=0, eps_mode="keras").step()
        expected.append(q)
        squares += q.grad.double().square().sum().item()
    optimizer.step()
    assert_same(params, expected)
    assert optimizer.grad_norm.item() == pytest.approx(squares**0.5, rel=1e-12)


def test_indices_of_many_digits_are_sorted():
    p = torch.zeros(5_000_000, 1)
    indices = torch.tensor([4_999_999, 2**22, 0, 2**11, 2**22, 2**22 + 2**11, 0, 2**22])
    p.grad = gradient(p, indices.repeat(300), torch.ones(2400, 1))
    optimizer = SparseAdam([p], betas=(0, 0))
    optimizer.step()
    assert_same(optimizer.state[p]["exp_avg"], p.grad.to_dense())


def test_narrow_entries_are_summed_in_float32(engine):
    """In bfloat16 a sum of ones would stick at 256."""
    p = table(2, 3, torch.bfloat16)
    p.grad = gradient(p, [1] * 1001, torch.ones(1001, 3))
    optimizer = SparseAdam([p], betas=(0, 0), state_bits=32, engine=engine)
    optimizer.step()
    assert optimizer.state[p]["exp_avg"].tolist() == [[0] * 3, [1001] * 3]


@pytest.mark.parametrize("name", ["float32", "bf16-8"])
def test_threads_change_no_bit(name, engine):
    dtype, options = FORMATS[name]
    outcomes, usual = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            params = [table(3000, 50, dtype), table(5, 40, dtype)]
            optimizer = SparseAdam(params, engine=engine, nonfinite="skip", **options)
            for step in range(2):
                for p in params:
                    p.grad = random_gradient(p, step, entries=4000)
                optimizer.step()
            outcomes.append([snapshot(optimizer), optimizer.grad_norm if engine == "numba" else 0])
    finally:
        torch.set_num_threads(usual)
    assert_same(outcomes[0], outcomes[1])
    assert_same(outcomes[0], outcomes[2])


def test_one_norm_clips_sparse_and_dense_gradients_together(engine):
    """The norm is that of the summed rows: 3 for the table, where its entries' would be 10.6."""
    p, q = table(4, 1, torch.float64), table(1, 1, torch.float64)
    oracles = RowOracle(p, eps=0.1), RowOracle(q, eps=0.1)
    p.grad, q.grad = gradient(p, [2, 2], [[9], [-6]]), torch.full_like(q, 4)
    optimizer = SparseAdam([p, q], eps=0.1, max_grad_norm=1, engine=engine)
    optimizer.step()
    assert optimizer.grad_norm == 5
    assert p.grad._values().tolist() == [[9], [-6]]
    for oracle, param in zip(oracles, (p, q), strict=True):
        oracle.step(param.grad if param is p else q.grad.to_sparse(1), clip=1 / (5 + 1e-6))
        assert np.abs(reals(param) - oracle.weights).max() < tolerance(torch.float64, 1, 1e-3)


@pytest.mark.parametrize("bad", [[math.nan, 1], [math.inf, -math.inf], [3e38, 3e38]], ids=str)
def test_a_nonfinite_row_stops_the_whole_step(bad, engine, caplog):
    p, q = table(4, 1), torch.zeros(3)
    optimizer = SparseAdam([("table", p), ("bias", q)], nonfinite="skip", engine=engine)
    train(optimizer, [0])
    before = snapshot(optimizer)
    p.grad = gradient(p, [1, 0, 1], [[bad[0]], [1], [bad[1]]])
    optimizer.step()
    assert (optimizer.skipped_steps, optimizer.nonfinite_names) == (1, ["parameter 'table'"])
    assert "skipped" in caplog.text
    optimizer.nonfinite = "raise"
    with pytest.raises(NonFiniteGradientError, match="'table'"):
        optimizer.step()
    optimizer.nonfinite = "skip"
    assert_same(snapshot(optimizer), before)


def test_stepping_during_backward_gives_the_same_bits():
    outcomes = []
    for early in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(20, 4, sparse=True), nn.Linear(4, 1))
        optimizer = SparseAdam(model.parameters())
        if early:
            optimizer.step_in_backward()
        for _ in range(3):
            model(torch.randint(20, (9,))).square().sum().backward()
            assert (model[0].weight.grad is None) == early
            optimizer.step()
            optimizer.zero_grad()
        outcomes.append(snapshot(optimizer))
    assert_same(*outcomes)


def test_the_other_width_of_vector_gives_the_same_bits(monkeypatch):
    def run():
        optimizer = SparseAdam([table(9, 77, torch.bfloat16)], lr=0.1, state_bits=8)
        train(optimizer, range(3))
        return snapshot(optimizer)

    class OtherReader(SparseReader):
        """Its kernel is kept apart from the usual one."""

    usual = run()
    monkeypatch.setattr(passes, "_WIDTH", 48 - passes._WIDTH)
    monkeypatch.setattr(SparseCpuEngine, "reader", OtherReader)
    assert_same(run(), usual)


def test_the_example_learns_as_torch_does(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["embeddings.py", "--steps", "40"])
    runpy.run_path(str(ROOT / "examples/embeddings.py"), run_name="__main__")
    losses = re.findall(r" (\d\.\d{4}) ", capsys.readouterr().out)
    theirs, ours, lean = map(float, losses)
    assert theirs < math.log(6) - 0.01
    assert ours == pytest.approx(theirs, abs=2e-4)  # two in the last digit
    assert abs(lean - theirs) < (math.log(6) - theirs) / 10
