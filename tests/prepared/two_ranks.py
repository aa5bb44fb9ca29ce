"""Run by test_two_ranks, under torchrun. Rank 1's data is ten times as large as rank 0's."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fxquant


def prepare(norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    return fxquant.auto_prepare(
        nn.Sequential(nn.Conv2d(3, 4, 3), norm(4), nn.ReLU(), nn.Conv2d(4, 2, 1))
    )


def batch():
    return (2 * torch.rand(4, 3, 8, 8) - 1) * (1, 10)[dist.get_rank()]


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        optimizer.zero_grad()
        model(batch()).square().mean().backward()
        optimizer.step()


def check(prepared):
    own = {key: value.tolist() for key, value in prepared.fxquant.state_dict().items()}
    dist.all_gather_object(both := [None, None], own)
    assert both[0] == both[1]
    assert 9 < own["quantize_0_input.range"][1] <= 10
    print("agree", flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(nn.parallel.DistributedDataParallel(prepared := prepare()))
    check(prepared)

    with pytest.raises(fxquant.ModelError, match="before wrapping"):
        fxquant.auto_prepare(nn.parallel.DistributedDataParallel(nn.Linear(2, 2)))

    fxquant.calibrate(prepared := prepare(), [batch()])
    check(prepared)

    # Torch's SyncBatchNorm gathers batch statistics on GPUs only, so here they are frozen.
    fxquant.freeze(prepared := nn.SyncBatchNorm.convert_sync_batchnorm(prepare()), ranges=False)
    train(prepared)
    check(prepared)
    assert type(fxquant.convert(prepared)[1]) is nn.Identity

    train(prepared := fully_shard(prepare(), mesh=init_device_mesh("cpu", (2,))))
    check(prepared)
    whole = {
        k: v.full_tensor() if hasattr(v, "full_tensor") else v
        for k, v in prepared.state_dict().items()
    }
    (single := prepare()).load_state_dict(whole)
    assert torch.allclose(prepared.eval()(x := batch()), fxquant.convert(single)(x), atol=1e-5)
    dist.destroy_process_group()
