"""`state_bits=4` on several ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard

from adamite.torch import AdamW
from tests.torch.distributed.ranks import launch, on_ranks
from tests.torch.distributed.support import give_gradients, line, same, sharded, snapshot, spread
from tests.torch.distributed.test_checkpoints import load, save
from tests.torch.distributed.test_fsdp1 import with_fsdps_functions, wrapped

WAYS = ("sharded", "full", "broadcast")


def model_of():
    """The rows split unevenly, the bias is cut within blocks, and a rank has none of the last."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 4096), nn.Linear(4096, 1))


def start():
    model = sharded(model_of()) if dist.get_world_size() > 1 else model_of()
    return model, AdamW(model.named_parameters(), state_bits=4)


def go_on(model, optimizer, steps):
    for step in steps:
        give_gradients(model.parameters(), step)
        optimizer.step()
    return snapshot(model.parameters(), optimizer)


def save_all(folder):
    model, optimizer = start()
    saved = go_on(model, optimizer, range(2))
    for way in WAYS:
        save(model, optimizer, folder / way, way)
    return saved, go_on(model, optimizer, [2])


def load_all(folder):
    results = []
    for way in WAYS:
        model, optimizer = start()
        load(model, optimizer, folder / way, way)
        results.append((go_on(model, optimizer, []), go_on(model, optimizer, [2])))
    return results


def test_it_is_saved_on_two_ranks_and_resumed_on_one_and_on_three(tmp_path):
    saved, unbroken = launch(2, save_all, folder=tmp_path)[0]
    assert ["nibbles" in entry for entry in saved] == [True, False, True, False]
    for size in (1, 3):
        for loaded, later in launch(size, load_all, folder=tmp_path)[0]:
            same(loaded, saved)
            # Other shards have other noise, and each run corrects a weight by up to the rate.
            weights = [[entry["weights"] for entry in run] for run in (later, unbroken)]
            torch.testing.assert_close(*weights, rtol=0, atol=2e-3)


@on_ranks(2)
def test_shards_that_cut_blocks_take_8_bits():
    params = [spread(torch.zeros(64, n), line(), [Shard(1)]).requires_grad_() for n in (128, 96)]
    optimizer = AdamW(params, state_bits=4)
    give_gradients(params, 0)
    optimizer.step()
    assert ["nibbles" in optimizer.state[p] for p in params] == [True, False]
    assert "the 2 shards of its last axis are not whole blocks of 32" in optimizer.describe()


@on_ranks(2)
def test_fsdp1_takes_8_bits():
    for original in (False, True):
        model = wrapped(nn.Linear(256, 512, bias=False), original)
        optimizer = AdamW(model.parameters(), state_bits=4)
        for _ in range(2):
            model(torch.ones(256)).sum().backward()
            optimizer.step()
            with_fsdps_functions(model, optimizer, with_fsdps_functions(model, optimizer))
        assert all("moments" in state for state in optimizer.state.values())
        assert "because FullyShardedDataParallel has flattened it" in optimizer.describe()
