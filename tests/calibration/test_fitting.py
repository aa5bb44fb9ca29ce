"""What ``refine`` finds for weights in groups, and for tied ones."""

import copy

import pytest
import torch
from support.checks import Net, calibrated, sqnr
from torch import nn

import fxquant
from fxquant.analysis.listening import listening
from fxquant.calibration import fitting, scales
from fxquant.layers.integer import IntegerLayer

COLUMNS = 72  # the last group is short


def groups_of(bits=4, **options):
    return fxquant.Config(bits, **{"activation_bits": None, "group_size": 16} | options)


def data(outlier=1.0):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1024, 24, generator=generator) @ torch.randn(24, COLUMNS, generator=generator)
    x += torch.randn(x.shape, generator=generator)
    x[:, ::16] *= outlier
    return x[:768], x[768:]


def linear():
    torch.manual_seed(0)
    nn.init.normal_((layer := nn.Linear(COLUMNS, 40)).weight)
    return nn.Sequential(layer).eval()


def transposed():
    weight = nn.Parameter(linear()[0].weight.detach().t().contiguous())
    return Net(lambda self, x: x @ self.weight, weight=weight).eval()


@torch.no_grad()
def refined(model, config, x):
    fxquant.refine(prepared := calibrated(model, x, config=config), [x])
    return prepared


@torch.no_grad()
def quality(model, config, outlier=1.0):
    x, held_out = data(outlier)
    return sqnr(model(held_out), refined(model, config, x)(held_out))


@pytest.mark.parametrize("build", [linear, transposed])
@pytest.mark.parametrize(
    "config",
    [
        groups_of(),
        groups_of(2),
        groups_of(8),
        groups_of(symmetric_weights=False),
        groups_of(learn_ranges=True),
        groups_of(activation_bits=8, dynamic_activations=True),
    ],
)
@torch.no_grad()
def test_groups_gain_and_the_gain_is_saved_and_converted(build, config):
    model, (x, held_out) = build(), data()
    options = {"config": config, "target": "reference"}
    before = sqnr(model(held_out), (prepared := calibrated(model, x, **options))(held_out))
    fxquant.refine(prepared, [x])
    found = prepared(held_out)
    assert sqnr(model(held_out), found) > before + 2
    assert sqnr(found, fxquant.convert(prepared)(held_out)) > 80
    fresh = fxquant.auto_prepare(build(), **options).eval()
    fresh.load_state_dict(prepared.state_dict())
    assert fresh(held_out).equal(found)


def test_each_group_gets_a_scale_of_its_own(monkeypatch):
    found = quality(linear(), groups_of(3))
    monkeypatch.setattr(scales, "_GROUP_STRETCHES", (1.0,))
    monkeypatch.setattr(scales.Rounder, "best_gains", lambda *_: torch.ones(1, 40, 5))
    assert found > quality(linear(), groups_of(3)) + 0.2


def test_columns_with_large_inputs_are_scaled_up(monkeypatch):
    found = quality(linear(), groups_of(), outlier=30)
    monkeypatch.setattr(fitting, "_takes_factors", lambda call: False)
    assert found > quality(linear(), groups_of(), outlier=30) + 2


def test_rows_may_be_taken_in_chunks(monkeypatch):
    x, held_out = data()
    whole = refined(linear(), groups_of(), x)(held_out)
    monkeypatch.setattr(scales, "_CHUNK_ELEMENTS", 7 * COLUMNS)
    assert sqnr(whole, refined(linear(), groups_of(), x)(held_out)) > 60


def test_groups_of_zeros_and_dead_inputs_stay_harmless():
    model, (x, held_out) = linear(), data()
    model[0].weight.data[:3, :32] = model[0].weight.data[5] = model[0].weight.data[:, 40] = 0
    x[:, 50:53] = 0
    assert sqnr(model(held_out), refined(model, groups_of(), x)(held_out)) > 18


def test_refining_twice_loses_nothing():
    model, (x, held_out) = linear(), data(30)
    fxquant.refine(again := copy.deepcopy(once := refined(model, groups_of(), x)), [x])
    assert sqnr(model(held_out), again(held_out)) > sqnr(model(held_out), once(held_out)) - 0.7


@pytest.mark.parametrize("config", [groups_of(), fxquant.Config(4)])
@torch.no_grad()
def test_a_tied_table_keeps_the_codes_of_its_head_and_later_layers_make_up_for_them(config):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(50, 32), nn.Linear(32, 6), nn.Linear(6, 32), nn.Linear(32, 50, bias=False)
    )
    model[3].weight, ids = model[0].weight, torch.randint(50, (64, 12))
    before = sqnr(model.eval()(ids), calibrated(model, ids, config=config)(ids))
    converted = fxquant.convert(refined(model, config, ids))
    layers = [each for each in converted.modules() if isinstance(each, IntegerLayer)]
    table, head = (each for each in layers if len(each.codes) == 50)
    assert table.codes.equal(head.codes) and table.scale.equal(head.scale)
    assert sqnr(model(ids), converted(ids)) > before + 2


@pytest.mark.parametrize("config", [groups_of(), fxquant.Config(7, None)])
@torch.no_grad()
def test_one_layer_can_be_rounded_from_its_covariance_alone(config):
    model, (x, held_out), calls = linear(), data(), []
    prepared = fxquant.auto_prepare(model, config=config).eval()
    with listening(prepared.fxquant.switches, True, calls.append):
        before = sqnr(model(held_out), prepared(held_out))
    rows = scales.requantize(calls[0], x.T.cov()[None])
    assert torch.allclose(rows[0], calls[0].fake_rows(), atol=1e-5)
    assert sqnr(model(held_out), prepared(held_out)) > before + 2


def two_layers():
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)).eval()
    return model, calibrated(model, x := torch.randn(128, 16)), x


@pytest.mark.parametrize("outlier", [10, 100, 1e3, 1e6])
def test_an_outlier_that_calibration_did_not_see_spoils_no_weights(outlier):
    model, prepared, x = two_layers()
    (spoiled := x.clone())[0, 0] = outlier
    fxquant.refine(prepared, spoiled.chunk(4))
    assert sqnr(model(x), prepared(x)) > 32


def test_data_of_another_scale_is_refused():
    _, prepared, x = two_layers()
    before = prepared(x)
    with pytest.raises(fxquant.CalibrationError, match="inputs of 0 lie far outside"):
        fxquant.refine(prepared, [4 * x])
    assert prepared(x).equal(before)


@pytest.mark.parametrize("limit", [0, 1.5])
def test_max_batches_is_a_whole_number(limit):
    _, prepared, x = two_layers()
    with pytest.raises(fxquant.CalibrationError, match="max_batches is"):
        fxquant.refine(prepared, [x], max_batches=limit)
