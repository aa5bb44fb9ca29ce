"""A planted bad layer is found."""

import pytest
import torch
from support.checks import sqnr

import fxquant


def test_compare_puts_it_first(planted, tmp_path):
    model, batches = planted
    prepared = fxquant.auto_prepare(model)
    fxquant.calibrate(prepared, batches, balance=False)  # which would mend it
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


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo().min])
def test_masked_logits_do_not_count(mask):
    class Masked(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).masked_fill(torch.arange(8) > 4, mask)

    prepared, x = fxquant.auto_prepare(model := Masked(16, 8)), torch.randn(64, 16)
    fxquant.calibrate(prepared, [x])
    wanted = sqnr(model(x)[:, :5], prepared.eval()(x)[:, :5])
    assert fxquant.compare(prepared, [x]).output_db == pytest.approx(wanted, abs=0.01)


@pytest.mark.parametrize(
    "config",
    [fxquant.Config(4, None, group_size=16), fxquant.Config(dynamic_activations=True)],
)
def test_a_lone_layer_has_the_noise_of_the_output_in_any_format(config):
    model, x = torch.nn.Sequential(torch.nn.Linear(32, 8)), torch.randn(4, 16, 32)
    x[..., 0] *= 50
    fxquant.calibrate(prepared := fxquant.auto_prepare(model, config=config), [x])
    prepared.fxquant.weight_quantizer("0").set_smoothing(x.abs().amax((0, 1)).sqrt())
    (layer,) = fxquant.compare(prepared, [x]).layers
    wanted = pytest.approx(sqnr(model(x), fxquant.convert(prepared)(x)), abs=0.05)
    assert layer.alone_db == wanted and layer.accumulated_db == wanted
