import math

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support.checks import Net, calibrated, images, rows, run_onnx, sqnr
from torch import nn

import fxquant


@pytest.mark.parametrize(
    ("written", "op"),
    [
        (lambda x: x * F.relu6(x + 3) / 6, "hardswish"),
        (lambda x: x * (F.hardtanh(3.0 + x, 0.0, 6.0) / 6.0), "hardswish"),
        (lambda x: x.mul(F.relu6(x + 3.0, inplace=True).div_(6.0)), "hardswish"),
        (lambda x: (x + 3).clamp(0, 6) * (1 / 6), "hardsigmoid"),
        (lambda x: x.sigmoid() * x, "silu"),
        (lambda x: x.mul_(torch.sigmoid(x)), "silu"),
        (lambda x: x * F.softplus(x).tanh(), "mish"),
        (lambda x: 0.5 * x * (1.0 + torch.erf(x / math.sqrt(2.0))), "gelu"),
        (
            lambda x: (
                0.5
                * x
                * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))
            ),
            "gelu",
        ),
    ],
)
def test_an_activation_written_by_hand_becomes_one_op(written, op):
    model, x = (
        Net(lambda m, x: m.b(written(m.a(x))), a=nn.Conv2d(3, 3, 1), b=nn.Conv2d(3, 3, 1)),
        images(),
    )
    prepared = fxquant.auto_prepare(model)
    assert [row["op"] for row in rows(prepared).values()] == ["conv2d", op, "conv2d"]
    with torch.no_grad(), fxquant.disabled(prepared):
        assert sqnr(model(x), prepared(x)) > 100


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_each_convolution_fuses_with_norm_and_activation(name, rank):
    conv, norm = getattr(nn, f"{name}{rank}d")(2, 4, 3), getattr(nn, f"BatchNorm{rank}d")(4)
    report = fxquant.inspect(nn.Sequential(conv, norm, nn.ReLU6()), target="reference")
    assert report.summary["fusions"] == {"conv_bn_act": 1}


def test_the_residual_form_fuses_where_the_target_has_it():
    block = torchvision.models.resnet.BasicBlock(4, 4)
    assert fxquant.inspect(block, target="x86").summary["fusions"] == {
        "conv_bn_act": 1,
        "residual": 1,
    }
    assert fxquant.inspect(block).summary["fusions"] == {
        "conv_bn_act": 1,
        "conv_bn": 1,
        "add_act": 1,
    }


def test_padding_becomes_part_of_the_convolution(tmp_path):
    model = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(4, 4, 3, 2), nn.ReLU())
    x = torch.randn(2, 4, 8, 8)
    prepared = calibrated(model, x)
    assert fxquant.inspect(prepared).summary["fusions"] == {"pad_conv": 1}
    fxquant.export(fxquant.convert(prepared), tmp_path / "m.onnx", x)
    ops = run_onnx(tmp_path / "m.onnx", x)[1]
    assert "QLinearConv" in ops and "Pad" not in ops


def attend(m, x):
    q, k, v = m.qkv(x).chunk(3, -1)
    return m.out(m.drop(F.softmax(q @ k.mT * 0.5, dim=-1)) @ v)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("squeeze_excite", torchvision.ops.SqueezeExcitation(8, 2)),
        ("attention", Net(attend, qkv=nn.Linear(4, 12), drop=nn.Dropout(0.0), out=nn.Linear(4, 4))),
    ],
)
def test_a_block_fuses_only_on_a_target_with_its_kernel(name, model):
    assert any(f"not fused as {name}" in (row["reason"] or "") for row in rows(model).values())
    chip = fxquant.Target.named("reference").extend("chip", kernels=[name])
    assert fxquant.inspect(model, target=chip).summary["fusions"] == {name: 1}
