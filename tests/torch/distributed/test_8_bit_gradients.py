"""`grad_bits=8` on several ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from adamite.torch import AdamW
from tests.torch.distributed.ranks import on_ranks
from tests.torch.distributed.support import gathered, line, local, refused, whole
from tests.torch.gradients.support import exact, is_narrow, language_model, loss_of


def sharded(mesh, dtype=torch.float32, **options):
    model = language_model(dtype)
    for module in (model[1], model[4], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def accumulate(model, step):
    for part in range(3):
        loss_of(model, 100 * step + 10 * part + dist.get_rank()).backward()


@on_ranks(3)
def test_fsdp_accumulates_in_bytes_and_steps_as_torch_would_with_them():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model, wide = (sharded(line(), mp_policy=policy) for _ in range(2))
    ours = AdamW(model.parameters(), lr=0.01, grad_bits=8, max_grad_norm=0.5)
    twins = [whole(p).requires_grad_() for p in model.parameters()]
    theirs = torch.optim.AdamW(twins, lr=0.01)
    accumulate(wide, 0)
    for step in range(3):
        accumulate(model, step)
        for param, twin, other in zip(model.parameters(), twins, wide.parameters(), strict=True):
            assert is_narrow(local(param.grad)) == (param.dim() == 2)
            twin.grad = whole(param.grad)
            assert step or (twin.grad - whole(other.grad)).norm() < 0.02 * twin.grad.norm()
        norm = nn.utils.clip_grad_norm_(twins, 0.5)
        ours.step(), theirs.step()
        assert ours.grad_norm.item() == pytest.approx(norm.item(), rel=1e-5)
        model.zero_grad(set_to_none=step == 0)
    torch.testing.assert_close([whole(p) for p in model.parameters()], twins)


@on_ranks(2)
def test_no_wide_gradient_keeps_fsdps_buffer_and_the_model_can_be_moved():
    model = sharded(line())
    large, small = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
    _optimizer = AdamW([{"params": large, "grad_bits": 8}, {"params": small}])
    model.to("cpu")
    accumulate(model, 0)
    assert all(is_narrow(local(p.grad)) for p in large)
    assert all(local(p.grad).untyped_storage().nbytes() == local(p).nbytes for p in small)


@on_ranks(4)
def test_replicas_of_a_shard_stay_equal_when_torch_clips():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
    model = sharded(mesh, torch.bfloat16)
    optimizer = AdamW(model.parameters(), lr=0.01, grad_bits=8, state_bits=8)
    for step in range(3):
        accumulate(model, step)
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.5).full_tensor() > 1
        norm = torch.stack([whole(p.grad).float().norm() for p in model.parameters()]).norm()
        assert norm.item() == pytest.approx(0.5, rel=0.02)
        assert is_narrow(local(model[1].weight.grad))
        optimizer.step()
        optimizer.zero_grad()
    every = gathered([local(p).tolist() for p in model.parameters()])
    assert every[:2] == every[2:]


@on_ranks(2)
def test_ddp_is_refused_with_the_remedy():
    model = nn.parallel.DistributedDataParallel(language_model())
    _optimizer = AdamW(model.parameters(), grad_bits=8)
    refused(loss_of(model, 0).backward, "grad_bits=8.*DDP.*fully_shard.*gradient_as_bucket_view")


@on_ranks(1)
def test_one_rank_works_under_ddp_and_is_told_not_to_reduce_in_place():
    model, plain = nn.parallel.DistributedDataParallel(language_model()), language_model()
    _optimizer = AdamW(model.parameters(), grad_bits=8)
    accumulate(model, 0), accumulate(plain, 0)
    ours, expected = model.module[1].weight.grad, plain[1].weight.grad
    assert (exact(ours) - expected).norm() < 0.03 * expected.norm()
    refused(lambda: dist.all_reduce(ours), "grad_bits=8.*allreduce.*clone")
