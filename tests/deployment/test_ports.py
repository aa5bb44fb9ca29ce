"""``integer_io`` and ``channels_last``, read back as a user of each format would."""

import json

import onnx
import pytest
import torch
from support.checks import Net, Small, calibrated, images, run_onnx, skip_unless_installed, sqnr
from torch import nn

import fxquant
from fxquant.backends.ports import Port
from fxquant.deployment.notes import ExportWarning

FORMATS = [
    *((target, ".onnx") for target in ("onnxruntime", "qnn", "tensorrt")),
    *(("openvino", ".xml"), ("litert", ".tflite"), ("xnnpack", ".pte"), ("reference", ".json")),
]
BOTH = {"integer_io": True, "channels_last": True}


def two_layers():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3), nn.ReLU())


def converted(model, target="onnxruntime"):
    return fxquant.convert(calibrated(model, images(), target=target))


@pytest.mark.filterwarnings("error::fxquant.deployment.notes.ExportWarning")
@pytest.mark.parametrize(("target", "suffix"), FORMATS)
def test_each_format_takes_both_and_a_wrong_scale_is_caught(target, suffix, tmp_path, monkeypatch):
    skip_unless_installed(target)
    model, seen, encoded = converted(two_layers(), target), [], Port.encoded
    monkeypatch.setattr(Port, "encoded", lambda *args: seen.append(y := encoded(*args)) or y)
    fxquant.export(model, tmp_path / f"m{suffix}", images(), **BOTH)
    assert seen and all(x.shape == (4, 8, 8, 3) and x.element_size() == 1 for x in seen)
    monkeypatch.setattr(Port, "encoded", lambda port, x: encoded(port, x * 1.2))
    with pytest.raises(fxquant.ExportError, match="differs"):
        fxquant.export(model, tmp_path / f"other{suffix}", images(), **BOTH)


def test_an_onnx_file_says_how_its_ends_are_scaled(tmp_path):
    model, path, x = converted(two_layers()), tmp_path / "m.onnx", images(3, 10)
    fxquant.export(model, path, images(), dynamic_batch=True, dynamic_size=True, **BOTH)
    properties = {each.key: each.value for each in onnx.load(path).metadata_props}
    taken, given = (json.loads(properties["fxquant.io"])[name] for name in ("input", "output"))
    assert (taken["dtype"], taken["channels_last"]) == ("uint8", True)
    codes = (x / taken["scale"] + taken["zero_point"]).round().clamp(0, 255).byte()
    (y,), ops = run_onnx(path, codes.permute(0, 2, 3, 1).contiguous())
    assert (
        sqnr(model(x), (y.permute(0, 3, 1, 2).float() - given["zero_point"]) * given["scale"]) > 50
    )
    assert not {"QuantizeLinear", "DequantizeLinear", "Transpose"} & set(ops)


@pytest.mark.filterwarnings("error::fxquant.deployment.notes.ExportWarning")
@pytest.mark.parametrize(("target", "suffix"), [FORMATS[0], FORMATS[4]])
def test_probabilities_have_a_known_range(target, suffix, tmp_path):
    skip_unless_installed(target)
    model = converted(Net(lambda m, x: m.small(x).softmax(1), small=Small()), target)
    fxquant.export(model, tmp_path / f"m{suffix}", images(), integer_io=True)


def test_an_end_without_a_range_stays_float_with_a_warning(tmp_path):
    model = converted(Net(lambda m, x: m.small(x.sin()), small=Small()))
    with pytest.warns(ExportWarning) as caught:
        fxquant.export(model, tmp_path / "m.onnx", images(), **BOTH)
    assert [str(each.message)[:38] for each in caught] == [
        "integer_io leaves the input x in float",
        "integer_io leaves the output output in",
    ]
    (y,), _ = run_onnx(tmp_path / "m.onnx", (x := images()).permute(0, 2, 3, 1).contiguous())
    assert y.dtype is torch.float32 and sqnr(model(x), y) > 30


def test_a_format_that_cannot_express_them_refuses(tmp_path):
    with pytest.raises(fxquant.ExportError, match=r"\.pt files do not take the option integer_io"):
        fxquant.export(converted(Small(), "x86"), tmp_path / "m.pt", images(), integer_io=True)


@pytest.mark.filterwarnings("error::fxquant.deployment.notes.ExportWarning")
def test_a_half_precision_model_gets_integer_ends(tmp_path):
    model = fxquant.convert(calibrated(two_layers().half(), x := images().half()))
    fxquant.export(model, tmp_path / "m.onnx", x, integer_io=True)
    assert (
        onnx.load(tmp_path / "m.onnx").graph.input[0].type.tensor_type.elem_type
        == onnx.TensorProto.UINT8
    )
