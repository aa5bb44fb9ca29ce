"""A planted bad layer is found."""

import pytest
import torch
from support.checks import sqnr
from torch import nn

import fxquant


@pytest.fixture
def planted():
    """Layer 2 has huge weights that read a dead input, and leave no steps for the others."""
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(5))).eval()
    model[1].weight.data[0] = model[1].bias.data[0] = 0
    model[2].weight.data[:, 0] = 40
    return model, torch.randn(256, 32).split(64)


def test_compare_puts_it_first(planted, tmp_path):
    model, batches = planted
    prepared = fxquant.auto_prepare(model)
    fxquant.calibrate(prepared, batches)
    comparison = fxquant.compare(prepared, batches)
    worst, *others = comparison.layers
    assert worst.name == "2" and worst.alone_db < min(layer.alone_db for layer in others) - 20
    assert {layer.name for layer in others if layer.accumulated_db < 20} == {"3", "4"}
    assert comparison.output_db == pytest.approx(
        sqnr(model(x := torch.cat(batches)), prepared(x)), abs=0.01
    )
    clipping = [
        max(n.clipped for n in fxquant.compare(prepared, [gain * x]).layers) for gain in (1, 4)
    ]
    assert clipping[0] < 0.01 and clipping[1] > 0.2
    comparison.plot(tmp_path / "noise.png")
    assert (tmp_path / "noise.png").read_bytes().startswith(b"\x89PNG")
    assert str(comparison).splitlines()[2].startswith("2 ")


def test_the_search_keeps_it_in_float(planted, tmp_path):
    model, batches = planted

    def metric(candidate):
        return (
            -(candidate(batches[0]) - model(batches[0])).norm().item()
            / model(batches[0]).norm().item()
        )

    config = fxquant.search_precision(model, batches, metric=metric, max_drop=0.05, weight_bits=[8])
    assert config.overrides == {"2": "float"}
    config.to_toml(tmp_path / "found.toml")
    assert fxquant.Config.from_toml(tmp_path / "found.toml") == config


def test_the_search_spends_a_size_budget_on_it(planted):
    model, batches = planted
    config = fxquant.search_precision(model, batches, max_bytes=7000)
    assert config.overrides["2"] == "float"
    assert fxquant.inspect(model, config=config).summary["quantized_bytes"] <= 7000
    with pytest.raises(fxquant.ConfigError, match="Raise the budget"):
        fxquant.search_precision(model, batches, max_bytes=100)
