"""Run by test_two_ranks, under torchrun. Rank 1's data is ten times as large as rank 0's."""

import datetime
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fxquant

DDP = nn.parallel.DistributedDataParallel
NARROW = fxquant.Config(weight_bits=4)


def prepare(norm=nn.BatchNorm2d, config=None):
    torch.manual_seed(0)
    return fxquant.auto_prepare(
        nn.Sequential(nn.Conv2d(3, 4, 3), norm(4), nn.ReLU(), nn.Conv2d(4, 2, 1)), config=config
    )


def batch():
    return (2 * torch.rand(4, 3, 8, 8) - 1) * (1, 10)[dist.get_rank()]


def train(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    torch.manual_seed(dist.get_rank())
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch()).square().mean().backward()
        optimizer.step()


def check(prepared):
    own = {key: value.tolist() for key, value in prepared.fxquant.state_dict().items()}
    dist.all_gather_object(both := [None, None], own)
    assert both[0] == both[1]
    assert 9 < own["quantize_0_input.range"][1] <= 10
    print("agree", flush=True)


def loops_that_work_in_float():
    rank = dist.get_rank()
    for norm in nn.BatchNorm2d, nn.Identity:
        with (model := DDP(prepared := prepare(norm))).join():
            train(model, 4 * rank)  # so rank 0 has no batch at all
        check(prepared)

    # The prepared model lies deeper, and has no buffers of the user's.
    model = DDP(nn.Sequential(prepared := prepare(nn.Identity)))
    for _ in range(1 + rank):
        with model.no_sync():
            model(batch()).sum().backward()
    (model(batch()).sum() + model(batch()).sum()).backward()
    if rank == 0:
        with torch.no_grad():
            model.eval()(batch())
        prepared.state_dict()
        fxquant.convert(prepared)
    check(prepared)

    prepared = prepare(nn.Identity)
    if rank == 0:  # as if it alone had loaded a checkpoint
        prepared(batch() * 10)
    DDP(prepared)
    check(prepared)


def learned_ranges_get_the_mean_gradient():
    config = fxquant.Config(learn_ranges=True)
    model, alone = DDP(prepared := prepare(nn.Identity, config)), prepare(nn.Identity, config)
    x = batch()
    model(x).square().mean().backward()
    alone(x).square().mean().backward()
    for ours, own in zip(*map(fxquant.range_parameters, (prepared, alone)), strict=True):
        dist.all_reduce(total := torch.zeros_like(own) if own.grad is None else own.grad)
        assert torch.allclose(ours.grad, total / 2)
    with model.join():
        train(model, 1 + 2 * dist.get_rank())
    dist.all_gather_object(both := [None, None], torch.cat(fxquant.range_parameters(prepared)))
    assert both[0].equal(both[1]) and both[0].any()


def calibration_uses_all_data():
    torch.manual_seed(1)
    batches = [(2 * torch.rand(8, 3, 8, 8) - 1) * scale for scale in (1, 10, 2)]
    together = prepare(config=NARROW)
    fxquant.calibrate(DDP(together), batches[dist.get_rank() :: 2], method="minmax")
    fxquant.refine(together, batches[dist.get_rank() :: 2])
    check(together)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "is_initialized", lambda: False)
        fxquant.calibrate(alone := prepare(config=NARROW), batches, method="minmax")
        fxquant.refine(alone, batches)
    assert torch.allclose(alone.eval()(batches[1]), together.eval()(batches[1]), atol=1e-3)

    with pytest.raises(fxquant.CalibrationError, match="NaN"):
        fxquant.calibrate(prepare(), [batch() * (1, torch.nan)[dist.get_rank()]])
    fxquant.calibrate(prepared := prepare(), [batch()] * dist.get_rank())
    check(prepared)
    if dist.get_rank() == 0:
        with pytest.warns(fxquant.FallbackWarning, match="only rank 0's data"):
            fxquant.refine(prepared, [batch()])
    dist.barrier()


if __name__ == "__main__":
    warnings.simplefilter("ignore", fxquant.AccuracyWarning)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
    train(DDP(prepared := prepare()))
    check(prepared)

    with pytest.raises(fxquant.ModelError, match="before wrapping"):
        fxquant.auto_prepare(DDP(nn.Linear(2, 2)))

    fxquant.calibrate(prepared := prepare(), [batch()])
    check(prepared)

    loops_that_work_in_float()
    learned_ranges_get_the_mean_gradient()
    calibration_uses_all_data()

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
