"""DeepSpeed's ZeRO stages and CPU offload, on two ranks."""

import json
import os
import re

import pytest
import torch
import torch.distributed as dist

from adamite.torch import AdamW, NAdam
from tests.support import ROOT
from tests.torch.distributed.ranks import on_ranks
from tests.torch.distributed.support import model_of, random, refused, same

MANUAL = (ROOT / "docs/frameworks.md").read_text()
every_stage = pytest.mark.parametrize("stage", [1, 2, 3, "offload 2", "offload 3"])


def engine_of(stage, kind=AdamW, more=None, dtype=torch.float32, model=None, **options):
    """Two groups, which stages 1 and 2 show the optimizer one at a time."""
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    import deepspeed

    # Or it would spend a minute compiling a collective of its own, in place of gloo's.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    if isinstance(stage, str):
        config = json.loads(re.search(r"```json\n(.*?)```", MANUAL, re.DOTALL)[1])
        config["zero_optimization"]["stage"] = int(stage[-1])
    else:
        config = {"zero_optimization": {"stage": stage}, "zero_allow_untested_optimizer": True}
    config["zero_optimization"] |= {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config |= {"train_micro_batch_size_per_gpu": 8, "gradient_clipping": 0.0}
    config |= {"bf16": {"enabled": dtype == torch.bfloat16}, **(more or {})}
    model = model or model_of()
    params = list(model.parameters())
    groups = [{"params": params[::2]}, {"params": params[1::2], "weight_decay": 0.0}]
    optimizer = kind(groups, lr=0.01, eps=1e-3, **options)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, steps):
    """The losses."""
    losses = []
    for step in steps:
        x = random((8, 6), 100 * step + dist.get_rank(), next(engine.parameters()).dtype)
        losses.append((engine(x) - 1).square().mean())
        engine.backward(losses[-1])
        engine.step()
    return torch.stack(losses).detach()


@every_stage
@on_ranks(2)
def test_it_trains_as_torchs_does_under_deepspeeds_own_clipping(stage):
    more = {"gradient_clipping": 0.1}
    ours, theirs = (train(engine_of(stage, x, more), range(8)) for x in (AdamW, torch.optim.AdamW))
    torch.testing.assert_close(ours, theirs)
    assert ours[-1] < 0.9 * ours[0]


@every_stage
@on_ranks(2)
def test_what_needs_the_whole_model_is_refused(stage):
    for options, message in [
        ({"max_grad_norm": 1.0}, 'max_grad_norm under DeepSpeed.*"gradient_clipping"'),
        ({"nonfinite": "skip"}, "nonfinite under DeepSpeed.*check_grad_overflow"),
        ({"ema_decay": 0.9}, "ema_decay under DeepSpeed"),
    ]:
        engine = engine_of(stage, **options)
        refused(lambda engine=engine: train(engine, [0]), message)


@on_ranks(2)
def test_an_average_of_float32_copies_is_refused():
    engine = engine_of(0, dtype=torch.bfloat16, ema_decay=0.9)
    train(engine, range(2))
    refused(engine.basic_optimizer.ema_weights().__enter__, "none of the model's own parameters")


@on_ranks(2)
def test_the_guards_work_with_no_partitions():
    engine = engine_of(0, max_grad_norm=0.1)
    reference = engine_of(0, torch.optim.AdamW, {"gradient_clipping": 0.1})
    torch.testing.assert_close(train(engine, range(4)), train(reference, range(4)))


@every_stage
@on_ranks(2)
def test_every_format_resumes_bit_for_bit(stage, tmp_path):
    """DeepSpeed gives the optimizer float32 weights, whatever the model's are."""
    cases = [(AdamW, torch.float32, {"state_bits": bits}) for bits in (None, 16, 8)]
    cases += [(kind, torch.bfloat16, {"state_bits": 8}) for kind in (AdamW, NAdam)]
    cases.append((AdamW, torch.bfloat16, {"master_weights": True, "amsgrad": True}))
    for number, (kind, dtype, options) in enumerate(cases):
        unbroken, resumed = (engine_of(stage, kind, dtype=dtype, **options) for _ in "ab")
        train(unbroken, range(2))
        unbroken.save_checkpoint(tmp_path / str(number))
        resumed.load_checkpoint(tmp_path / str(number))
        runs = []
        for engine in (unbroken, resumed):
            losses = train(engine, range(2, 5))
            runs.append((losses, list(engine.basic_optimizer.state.values())))
        same(*runs, f"{dtype}, {options}")
        assert ("moments" in runs[1][1][0]) == (options.get("state_bits") == 8)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_partitions_take_8_bits_where_4_are_asked_for(stage, tmp_path):
    """Each is long enough for blocks, and made of whole ones."""
    model = torch.nn.Sequential(torch.nn.Linear(6, 512), torch.nn.Linear(512, 512))
    engine = engine_of(stage, model=model, state_bits=4)
    train(engine, range(2))
    engine.save_checkpoint(tmp_path)
    engine.load_checkpoint(tmp_path)
    assert all("moments" in state for state in engine.basic_optimizer.state.values())
    train(engine, [2])
