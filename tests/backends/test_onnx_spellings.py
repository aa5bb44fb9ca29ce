"""Functions that torch's exporter gets wrong on inputs which no check would draw."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from support.checks import Net, calibrated, run_onnx, sqnr
from torch import nn

import fxquant

X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def exported(function, path, x=X, **options):
    model = Net(lambda net, x: function(net.conv(x)), conv=nn.Conv2d(3, 4, 1))
    fxquant.export(converted := fxquant.convert(calibrated(model, (x,))), path, x, **options)
    return converted


def test_nearest_pixels_and_chunks_are_torchs_at_any_size(tmp_path):
    def function(y):
        return F.interpolate(y.chunk(2, 2)[0], size=(14, 14)) + y.mean(dim=None, keepdim=True)

    converted = exported(function, tmp_path / "m.onnx", dynamic_size=True)
    for x in (torch.randn(2, 3, 52, 49), torch.randn(2, 3, 7, 26)):
        assert sqnr(converted(x), run_onnx(tmp_path / "m.onnx", x)[0]) > 35


def test_nearest_pixels_are_torchs_at_a_fixed_size(tmp_path):
    converted = exported(lambda y: F.interpolate(y, size=(8 * 41, 8)), tmp_path / "m.onnx")
    assert sqnr(converted(X), run_onnx(tmp_path / "m.onnx", X)[0]) > 35


def test_a_factor_that_float32_lacks_fixes_its_axis(tmp_path):
    with pytest.raises(fxquant.ExportError, match=r"cannot be free.*test_onnx_spellings"):
        exported(lambda y: F.interpolate(y, None, 0.7), tmp_path / "m.onnx", dynamic_size=True)


def test_a_query_without_keys_gives_zeros(tmp_path):
    def function(y):
        mask = torch.ones(8, 8, dtype=torch.bool).tril(-2)
        return F.scaled_dot_product_attention(y, y, y, mask)

    exported(function, tmp_path / "m.onnx")
    (result,) = run_onnx(tmp_path / "m.onnx", X)[0]
    assert not result[:, :, :2].any() and result[:, :, 2:].any(-1).all()
    assert "IsNaN" not in {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}


def test_a_max_pool_along_one_axis_leaves_it_free(tmp_path):
    def function(y):
        return F.max_pool1d(y.flatten(2), 3, 2, 1) + torch.max_pool1d(y.flatten(2), [2])

    converted = exported(function, tmp_path / "m.onnx", dynamic_axes={"x": {2: "height"}})
    x = torch.randn(2, 3, 13, 8)
    assert sqnr(converted(x), run_onnx(tmp_path / "m.onnx", x)[0]) > 35


def test_an_early_opset_gets_a_group_norm_spelled_out(tmp_path):
    weight, bias = torch.randn(2, 4)
    options = {"opset": 17, "dynamic_size": True}
    converted = exported(lambda y: F.group_norm(y, 2, weight, bias), tmp_path / "m.onnx", **options)
    x = torch.randn(2, 3, 5, 11)
    assert sqnr(converted(x), run_onnx(tmp_path / "m.onnx", x)[0]) > 35
