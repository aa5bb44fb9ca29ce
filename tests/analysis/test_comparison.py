"""A planted bad layer is found."""

import pytest
import torch
from support.checks import sqnr

import fxquant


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
