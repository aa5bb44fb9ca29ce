import onnx
import pytest
import torch
from torch import nn

import fxquant


class Embedded(nn.Module):
    def __init__(self, stride=4, bias=True):
        super().__init__()
        self.patches = nn.Conv2d(3, 16, 4, stride, bias=bias)
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, 8)

    def forward(self, x):
        return self.head(self.norm(self.patches(x).flatten(2).transpose(1, 2)))


def converted(model, x):
    prepared = fxquant.auto_prepare(model, x)
    fxquant.calibrate(prepared, [x], check_accuracy=False)
    return fxquant.convert(prepared)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("axes", [None, {"x": [0, 2, 3]}])
def test_a_patch_embedding_gives_floats_from_an_integer_kernel(tmp_path, bias, axes):
    model = converted(Embedded(bias=bias).eval(), x := torch.randn(4, 3, 18, 16))
    fxquant.export(model, path := tmp_path / "m.onnx", x, dynamic_axes=axes)
    ops = [node.op_type for node in onnx.load(path).graph.node]
    assert "ConvInteger" in ops
    assert "Conv" not in ops


def test_overlapping_patches_keep_the_faster_kernel(tmp_path):
    model = converted(Embedded(stride=2).eval(), x := torch.randn(4, 3, 16, 16))
    fxquant.export(model, path := tmp_path / "m.onnx", x)
    assert "ConvInteger" not in [node.op_type for node in onnx.load(path).graph.node]
