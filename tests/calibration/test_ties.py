import pytest
import torch
from torch import nn

import fxquant
from fxquant.analysis.listening import listening
from fxquant.calibration.ties import follow_heads
from fxquant.layers.integer import IntegerLayer

IDS = torch.randint(50, (16, 12), generator=torch.Generator().manual_seed(0))


def language_model(is_tied=True):
    model = nn.Sequential(nn.Embedding(50, 40), nn.LayerNorm(40), nn.Linear(40, 50, bias=False))
    model[1].weight.data[3] = 30
    if is_tied:
        model[2].weight = model[0].weight
    return model.eval()


@torch.no_grad()
def calls_of(prepared):
    calls = []
    with listening(prepared.fxquant.switches, False, calls.append):
        prepared(IDS)
    return calls


def fitted_calls(model, config):
    fxquant.calibrate(prepared := fxquant.auto_prepare(model, config=config), [IDS])
    table, head = calls_of(prepared)
    head.layer.quantizer.set_smoothing(torch.rand(40) + 0.5)
    head.layer.quantizer.set_log_clip(torch.randn(50) / 5)
    head.layer.quantizer.set_offsets(torch.randint(-1, 2, (50, 40)), head.layer.layout)
    return table, head


@pytest.mark.parametrize(
    "config",
    [
        fxquant.Config(),
        fxquant.Config(learn_ranges=True),
        fxquant.Config(dynamic_activations=True),
        fxquant.Config(4, None, group_size=16),
    ],
)
def test_a_table_gets_the_codes_of_its_head(config):
    table, head = fitted_calls(language_model(), config)
    follow_heads([table, head])
    assert IntegerLayer(table).codes.equal(IntegerLayer(head).codes)
    assert IntegerLayer(table).scale.equal(IntegerLayer(head).scale)


@pytest.mark.parametrize(("is_tied", "overrides"), [(False, {}), (True, {"0": {"weight_bits": 4}})])
def test_a_table_with_another_weight_or_format_is_left_alone(is_tied, overrides):
    table, head = fitted_calls(language_model(is_tied), fxquant.Config(overrides=overrides))
    before = IntegerLayer(table).codes
    follow_heads([table, head])
    assert IntegerLayer(table).codes.equal(before)
