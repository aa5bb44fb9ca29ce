"""Quantization-aware training on a device."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import stand_in, zoo
from support.checks import Small, calibrated, gradients, images, sqnr, step
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import fxquant
from fxquant.prepared import distributed

either_range = pytest.mark.parametrize(
    "config", [None, fxquant.Config(learn_ranges=True)], ids=["moving", "learned"]
)


def network():
    """It draws no random numbers, which would differ between devices."""
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU6()),
        *(nn.Conv2d(16, 16, 3, groups=16), nn.BatchNorm2d(16), nn.Hardswish()),
        *(nn.Conv2d(16, 8, 1), nn.SiLU(), nn.Flatten()),
        *(nn.Linear(128, 32), nn.LayerNorm(32), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)),
    )


def fit(model, x, steps=20, dtype=None):
    """The first and the last loss."""
    kind, labels, losses = x.device.type, (torch.arange(len(x)) % 4).to(x.device), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.8)
    scaler = torch.amp.GradScaler(kind, 2.0**20, enabled=dtype is torch.float16)  # it overflows
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(kind, dtype) if dtype else contextlib.nullcontext():
            losses.append(F.cross_entropy(model(x), labels))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    return losses[0].item(), losses[-1].item()


def ranges(prepared):
    state = prepared.fxquant.state_dict()
    return torch.stack([value for key, value in state.items() if key.endswith(".range")]).cpu()


@contextlib.contextmanager
def never_waiting():
    def allow(may_wait):
        stand_in.may_wait = may_wait
        if torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode("default" if may_wait else "error")

    allow(False)
    try:
        yield
    finally:
        allow(True)


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("it needs CUDA")
    return device


@pytest.fixture
def one_rank(gpu, tmp_path, monkeypatch):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1, device_id=gpu)
    monkeypatch.setattr(distributed, "is_running", lambda: True)  # so each collective call is made
    yield
    dist.destroy_process_group()


@either_range
@pytest.mark.parametrize("is_frozen", [False, True])
def test_steps_agree_with_the_cpu(device, config, is_frozen):
    on_host = calibrated(network(), images(32), config=config).train()
    if is_frozen:
        fxquant.freeze(on_host)
    prepared = copy.deepcopy(on_host).to(device)
    for scale in (1, 2, 0.5):
        x = scale * images(32)
        assert sqnr(step(on_host, (x,)), step(prepared, (x.to(device),)).cpu()) > 30
        assert sqnr(gradients(on_host), gradients(prepared).cpu()) > 20
    assert sqnr(ranges(on_host), ranges(prepared)) > 50
    assert sqnr(on_host[1].running_mean, prepared[1].running_mean.cpu()) > 80


@either_range
@pytest.mark.parametrize(
    "way", ["float32", "float16", "bfloat16", "channels last", "bfloat16 weights"]
)
def test_it_learns_and_converts(device, config, way):
    prepared, x = fxquant.auto_prepare(network().to(device), config=config), images(32).to(device)
    if way == "channels last":
        prepared, x = (each.to(memory_format=torch.channels_last) for each in (prepared, x))
    if way == "bfloat16 weights":
        prepared, x = prepared.bfloat16(), x.bfloat16()
    dtype = {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(way)
    if dtype and device.type == stand_in.NAME:
        pytest.skip("it has no autocast")
    first, last = fit(prepared, x, 40, dtype)
    assert last < first / 4 and ranges(prepared).dtype is torch.float32
    assert all(p.isfinite().all() for p in prepared.parameters())
    assert any(p.any() for p in fxquant.range_parameters(prepared)) == (config is not None)
    prepared, x = prepared.float().eval(), x.float()
    assert sqnr(prepared(x).cpu(), fxquant.convert(prepared)(x.cpu())) > 35


@either_range
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("name", ["network", "resnet18", "vit", "tiny_yolo"])
def test_a_step_never_waits_for_the_device(device, name, config, is_frozen):
    model, x = (network(), images()) if name == "network" else zoo.build(name)
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.momentum = 0.1  # without one, it waits in float too
    prepared, x = fxquant.auto_prepare(model.to(device), config=config).train(), x.to(device)
    optimizer = torch.optim.SGD(prepared.parameters(), 0.01)
    schedule = fxquant.Schedule(0, *[3 if is_frozen else None] * 2)
    for now in range(6):  # the first steps show that the learned ranges are in the optimizer
        with never_waiting() if now > 3 else contextlib.nullcontext():
            schedule.apply(prepared, now)
            step(prepared, (x,))
            optimizer.step()
    with never_waiting(), pytest.raises(RuntimeError, match="synchronizing"):
        x.sum().item()


def test_learned_ranges_seldom_wait_in_a_float_phase(device):
    prepared = fxquant.auto_prepare(network().to(device), config=fxquant.Config(learn_ranges=True))
    fit(prepared.apply(fxquant.disable_fake_quant), x := images().to(device), 8)
    with never_waiting():
        step(prepared, (x,))


def test_a_schedule_starts_in_float_and_freezes(device):
    model, x = network().to(device), images(32).to(device)
    prepared, schedule = fxquant.auto_prepare(model, copy=True), fxquant.Schedule(1, 2, 2)
    schedule.apply(prepared, 0)
    assert sqnr(model(x), prepared(x)) > 100
    schedule.apply(prepared, 1)
    assert 15 < sqnr(model(x), prepared(x)) < 60
    schedule.apply(prepared, 2)
    before = copy.deepcopy(prepared.state_dict())
    step(prepared.train(), (3 * x,))
    assert sqnr(before, prepared.state_dict()) == float("inf")


@either_range
def test_a_moving_average_is_a_quantized_model(device, config):
    prepared, x = fxquant.auto_prepare(Small().to(device), config=config), images(32).to(device)
    average = AveragedModel(prepared, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
    for _ in range(6):
        average.update_parameters(prepared)
        fit(prepared, x, 1)
    with fxquant.disabled(average.eval().module):
        exact = average(x)
    assert 20 < sqnr(exact, average(x)) < 90
    assert sqnr(average(x).cpu(), fxquant.convert(average.module)(x.cpu())) > 40


@either_range
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_changes_nothing(gpu, config, use_reentrant):
    plain = calibrated(network().to(gpu), x := images(32).to(gpu), config=config).train()
    again = copy.deepcopy(plain)
    plain(2 * x).sin().mean().backward()
    checkpoint(again, (2 * x).requires_grad_(), use_reentrant=use_reentrant).sin().mean().backward()
    assert sqnr(gradients(plain), gradients(again)) > 60
    assert sqnr(ranges(plain), ranges(again)) > 80


@either_range
def test_a_gradient_penalty_agrees_with_the_cpu(device, config):
    def penalize(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return gradients(model).cpu()

    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    on_host = calibrated(model, x := torch.randn(64, 8), config=config)
    prepared = copy.deepcopy(on_host).to(device)
    assert sqnr(penalize(on_host, x.clone()), penalize(prepared, x.to(device))) > 30


@either_range
def test_it_compiles_to_one_graph(gpu, config):
    eager = calibrated(network().to(gpu), x := images(32).to(gpu), config=config).train()
    compiled = torch.compile(prepared := copy.deepcopy(eager), fullgraph=True)
    for scale in (1, 2):
        assert sqnr(step(eager, (scale * x,)), step(compiled, (scale * x,))) > 25
    assert sqnr(gradients(eager), gradients(prepared)) > 15
    assert sqnr(ranges(eager), ranges(prepared)) > 40


def test_a_step_replays_as_a_cuda_graph(gpu):
    eager = calibrated(network().to(gpu), x := images(32).to(gpu)).train()
    prepared, graph, stream = copy.deepcopy(eager), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        prepared(x).sin().mean().backward()
    prepared.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        prepared(x).sin().mean().backward()
    step(eager, (x,))
    for _ in range(2):
        step(eager, (x.mul_(2),))
        graph.replay()
    assert sqnr(gradients(eager), gradients(prepared)) > 60
    assert sqnr(ranges(eager), ranges(prepared)) > 80


@either_range
@pytest.mark.parametrize("way", ["DDP", "SyncBatchNorm", "FSDP"])
def test_one_rank_over_nccl_trains_as_one_process(gpu, one_rank, config, way):
    model, x = network().to(gpu), images(32).to(gpu)
    alone = fxquant.auto_prepare(model, config=config, copy=True)
    if way == "SyncBatchNorm":
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    prepared = fxquant.auto_prepare(model, config=config)
    wrapper = (fully_shard if way == "FSDP" else nn.parallel.DistributedDataParallel)(prepared)
    assert fit(wrapper, x, 3) == pytest.approx(fit(alone, x, 3), rel=0.02)
    assert sqnr(ranges(alone), ranges(prepared)) > 35
    if way != "FSDP":
        with never_waiting():
            step(wrapper, (x,))


@pytest.mark.parametrize("where", ["cuda", "cpu"])
def test_calibrate_and_refine_over_nccl(one_rank, where):
    model, x = Small().eval().to(where), images(64).to(where)
    prepared = fxquant.auto_prepare(model, config=fxquant.Config(weight_bits=4))
    wrapper = nn.parallel.DistributedDataParallel(prepared) if where == "cuda" else prepared
    fxquant.calibrate(wrapper, [x, x])
    before = sqnr(model(x), prepared(x))
    fxquant.refine(wrapper, [x])
    assert 15 < before < sqnr(model(x), prepared(x))
