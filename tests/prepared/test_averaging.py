"""Averages of a prepared model, and loads of other weights into it."""

import copy

import pytest
import torch
from support.checks import Net, calibrated, sqnr
from timm.utils import ModelEmaV2, ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn

import fxquant

_generator = torch.Generator().manual_seed(0)
X = torch.randn(256, 16, generator=_generator) @ torch.randn(16, 16, generator=_generator) / 3
NARROW = fxquant.Config(weight_bits=4)


def mlp(classes=4):
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, classes)).eval()


def refined(model):
    fxquant.refine(prepared := calibrated(model, X, config=NARROW), [X])
    return prepared


def quality(prepared):
    with fxquant.disabled(prepared):
        exact = prepared(X)
    return sqnr(exact, prepared(X))


AVERAGERS = {
    "swa": lambda m: AveragedModel(m),
    "swa of buffers": lambda m: AveragedModel(m, use_buffers=True),
    "ema": lambda m: AveragedModel(m, None, None, get_ema_multi_avg_fn(0.999), use_buffers=True),
    "timm 2": lambda m: ModelEmaV2(m, 0.999),
    "timm 3": lambda m: ModelEmaV3(m, 0.999),
}


@pytest.mark.parametrize("name", AVERAGERS)
def test_an_average_from_before_calibration_and_refine_follows_both(name):
    prepared = fxquant.auto_prepare(mlp(), config=NARROW)
    average = AVERAGERS[name](prepared)
    update = getattr(average, "update", None) or average.update_parameters
    update(prepared)
    fxquant.calibrate(prepared, [X])
    fxquant.refine(prepared, [X])
    for _ in range(600 if name == "swa of buffers" else 50):
        update(prepared)
    if name not in ("swa", "swa of buffers"):  # it remembers the switches, which have not changed
        assert average.module.fxquant.quantize_0_input.range[2] < 0.1
    assert sqnr(prepared(X), fxquant.convert(average.module)(X)) > 45


def test_an_average_that_keeps_the_earlier_keys_says_what_it_has_missed():
    prepared = calibrated(mlp(), X, config=NARROW)
    own, live = (average := copy.deepcopy(prepared)).state_dict(), prepared.state_dict()
    fxquant.refine(prepared, [X])
    for key, tensor in own.items():
        tensor.lerp_(live[key], 0.1)
    with pytest.raises(fxquant.ModelError, match="Make the average after refine"):
        fxquant.convert(average)


def test_update_bn_gathers_statistics_anew_though_they_are_frozen():
    prepared = fxquant.auto_prepare(nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8)), X).train()
    prepared(X)
    fxquant.freeze(prepared)
    update_bn([X + 0.1], prepared)
    assert (
        sqnr(X.add(0.1).mean(0) @ prepared[0].weight.T + prepared[0].bias, prepared[1].running_mean)
        > 25
    )
    assert not prepared[1].training


@pytest.mark.parametrize("whole", [True, False])
def test_other_weights_drop_what_was_fitted_to_the_old_ones(whole):
    prepared, other = refined(mlp()), mlp()
    ranges = prepared.fxquant.quantize_0_input.range.clone()
    for path in [""] if whole else ["0", "2"]:
        prepared.get_submodule(path).load_state_dict(other.get_submodule(path).state_dict())
    assert not any(t.any() for key, t in prepared.state_dict().items() if ".weights_" in key)
    assert prepared.fxquant.quantize_0_input.range.equal(ranges) and quality(prepared) > 12


def test_the_same_weights_keep_it():
    before = (prepared := refined(model := mlp()))(X)
    prepared.load_state_dict(copy.deepcopy(model.state_dict()))
    assert prepared(X).equal(before)


@pytest.mark.parametrize("classes", [4, 7])
@pytest.mark.parametrize("nested", [False, True])
def test_a_checkpoint_without_its_head_gives_the_rest(classes, nested):
    source, prepared = refined(mlp()), fxquant.auto_prepare(mlp(classes), config=NARROW)
    state = {key: t for key, t in source.state_dict().items() if not key.startswith("2.")}
    with pytest.raises(fxquant.CheckpointError, match=r"lacks 2\.bias"):
        prepared.load_state_dict(state)
    owner, prefix = (nn.Sequential(prepared), "0.") if nested else (prepared, "")
    report = owner.load_state_dict({prefix + key: t for key, t in state.items()}, strict=False)
    assert report == ([f"{prefix}2.weight", f"{prefix}2.bias"], [])
    assert prepared.fxquant.weights_0.offsets.equal(source.fxquant.weights_0.offsets)
    assert not prepared.fxquant.weights_2.fitted.any() and quality(prepared) > 15


def test_a_tied_weight_needs_only_one_of_its_keys():
    def tied():
        model = Net(lambda net, x: net.b(net.a(x).relu()), a=nn.Linear(16, 16), b=nn.Linear(16, 16))
        model.b.weight = model.a.weight
        return model.eval()

    state = (source := refined(tied())).state_dict()
    del state["b.weight"]
    (prepared := fxquant.auto_prepare(tied(), config=NARROW)).load_state_dict(state, strict=False)
    assert prepared(X).equal(source(X))
    prepared.load_state_dict({"a.weight": torch.randn(16, 16)}, strict=False)
    assert not prepared.fxquant.weights_b.fitted.any()


def test_an_ema_quantizes_as_soon_as_its_model_does():
    prepared, schedule = calibrated(mlp(), X), fxquant.Schedule(start=1)
    schedule.apply(prepared, 0)
    average = copy.deepcopy(prepared)
    schedule.apply(prepared, 1)
    for own, live in zip(average.buffers(), prepared.buffers(), strict=True):
        own.lerp_(live, 1e-4)
    assert sqnr(prepared(X), average(X)) > 60
