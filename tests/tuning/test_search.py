"""A planted bad layer gets the bits."""

import pytest

import fxquant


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
