import json
from fractions import Fraction

import pytest
import safetensors.torch
import torch
from support.checks import Small, calibrated, images, sqnr
from torch import nn

import fxquant
from fxquant.backends.reference import arithmetic

REFERENCE = fxquant.Target.named("reference")


def convolutions():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU6(), nn.Conv2d(8, 4, 3)
    ).eval()


@pytest.mark.parametrize("rounding", ["half_even", "half_up", "half_away", "floor"])
@pytest.mark.parametrize("symmetric", [False, True])
def test_with_power_of_two_scales_training_is_the_hardware_bit_for_bit(rounding, symmetric):
    chip = REFERENCE.extend(
        "chip",
        signed_activations=True,
        symmetric_activations=symmetric,
        per_channel=False,
        power_of_two_scales=True,
        bias_bits=8,
        rounding=rounding,
    )
    prepared, x = calibrated(convolutions(), images(), target=chip), images()
    assert torch.equal(prepared(-x), fxquant.lower(fxquant.convert(prepared), x)(-x))


@pytest.mark.parametrize("bits", [(1, 8), (2, 4), (3, 2), (4, 12), (8, 16)])
@pytest.mark.parametrize("symmetric", [False, True])
def test_any_width_deploys_as_simulated(bits, symmetric):
    config, x = fxquant.Config(*bits, symmetric_weights=symmetric), images()
    converted = fxquant.convert(
        prepared := calibrated(convolutions(), x, target="reference", config=config)
    )
    assert sqnr(prepared(-x), fxquant.lower(converted, x)(-x)) > 35
    assert all(len(row.unique()) <= 2 ** bits[0] for row in converted[3].weight)


def test_the_file_holds_what_hardware_needs(tmp_path):
    chip, x = REFERENCE.extend("chip", signed_activations=True, bias_bits=8), images(1)
    converted = fxquant.convert(calibrated(convolutions(), x, target=chip))
    fxquant.export(converted, tmp_path / "m.json", x, test_vectors=True)
    document = json.loads((tmp_path / "m.json").read_text())
    tensors = safetensors.torch.load_file(tmp_path / document["tensors"])
    layer = next(node for node in document["nodes"] if node["op"] == "layer")
    assert document["version"] == 1 and (layer["output"]["min"], layer["output"]["max"]) == (
        -128,
        127,
    )
    assert tensors[layer["weight"]].dtype == tensors[layer["bias"]].dtype == torch.int8
    # One output value by hand, in Python's own integers, as docs/runtimes/reference.md defines it.
    patch = tensors[f"vectors/{layer['inputs'][0]}"][0, :, :3, :3] - layer["input_zero_points"][0]
    for channel in range(8):
        weight, bias, up, multiplier, down = (
            tensors[layer[key]][channel]
            for key in ("weight", "bias", "bias_shift", "multiplier", "shift")
        )
        total = int((patch * weight).sum()) + (int(bias) << int(up))
        code = (
            round(Fraction(total * int(multiplier), 1 << int(down))) + layer["output"]["zero_point"]
        )
        assert tensors[f"vectors/{layer['name']}"][0, channel, 0, 0] == min(max(code, -128), 127)


def test_overflow_is_reported(tmp_path):
    def export(**changes):
        converted = fxquant.convert(
            calibrated(Small(), x := images(), target=REFERENCE.extend("chip", **changes))
        )
        fxquant.export(converted, tmp_path / "m.json", x)

    with pytest.warns(fxquant.OverflowWarning, match=r"body needs an accumulator of \d+ bits"):
        export(accumulator_bits=20)
    with (
        pytest.warns(fxquant.OverflowWarning),
        pytest.raises(fxquant.ExportError, match="stem overflows"),
    ):
        export(accumulator_bits=12)
    with pytest.warns(
        fxquant.OverflowWarning, match="bias of head overflows 8 bits.*3 of the layers"
    ):
        export(bias_bits=8)


def test_packing_round_trips():
    codes = torch.arange(-8, 7, dtype=torch.int8).view(3, 5)
    assert arithmetic.pack(codes)[:2].tolist() == [0x98, 0xBA]
    assert torch.equal(arithmetic.unpack(arithmetic.pack(codes), [3, 5]), codes.long())
