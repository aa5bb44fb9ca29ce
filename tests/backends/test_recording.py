"""ONNX graphs that are written straight from a call, and those that are left to the exporter."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from support.checks import Net, calibrated, run_onnx, sqnr
from torch import nn

import fxquant
from fxquant.backends.onnx import recording

X = torch.randn(2, 4, 6, 6, generator=torch.Generator().manual_seed(0))


def exported(function, file):
    model = Net(function, a=nn.Conv2d(4, 8, 3, padding=1), b=nn.Conv2d(8, 4, 1), c=nn.Linear(6, 3))
    model = fxquant.convert(calibrated(model.eval(), X))
    fxquant.export(model, file, X)
    onnx.checker.check_model(file, full_check=True)
    outputs, kernels = run_onnx(file, X.flip(0, 2))
    wanted = model(X.flip(0, 2))
    for pair in zip(wanted, outputs, strict=True):
        assert sqnr(*pair) > 25
    return onnx.load(file).producer_name, kernels


def each_known_op(m, x):
    y = F.silu(m.a(x), inplace=True)
    first, second = y.chunk(2, 1)
    z = m.b(torch.cat((F.max_pool2d(first, 3, 1, 1), F.hardswish(second)), -3))
    z += x * torch.arange(6)
    scores = (z.flatten(2).mT @ z.permute(0, 1, -1, 2).reshape(2, 4, -1) / 9).softmax(-1)
    return (
        scores[:, 3, -30::2].unsqueeze(0).expand(2, -1, -1).tanh(),
        m.c(F.leaky_relu(z, 0.3)) - x.new_ones(3),
        F.interpolate(F.relu6(z), scale_factor=(2, 3)).clamp(max=1).sigmoid(),
        F.adaptive_avg_pool2d(F.hardsigmoid(y), 1).squeeze().t() + y.relu().mean((2, 3)).T,
    )


def test_common_ops_get_the_kernels_that_the_exporter_gives_them(tmp_path, monkeypatch):
    torch.manual_seed(0)
    producer, kernels = exported(each_known_op, tmp_path / "m.onnx")
    monkeypatch.setattr(recording, "recorded", lambda *_: None)
    torch.manual_seed(0)
    other, wanted = exported(each_known_op, tmp_path / "m.onnx")
    assert (producer, other) == ("fxquant", "pytorch")
    integer = [sorted(op for op in ops if op.startswith("Q")) for ops in (kernels, wanted)]
    assert integer[0] == integer[1]


def through_a_view(x):
    (y := x + 1)[:, :2].mul_(-2)
    return y


def a_constant_that_changes(x):
    y = x + (shift := torch.ones(6))
    return y * shift.add_(2)


def a_caught_refusal(x):
    try:
        return x.sin()
    except:  # noqa: E722 - as some models do
        return x + 1


@pytest.mark.parametrize(
    "function",
    [
        through_a_view,
        a_constant_that_changes,
        a_caught_refusal,
        lambda x: x + torch.tensor(x.numpy()),
        lambda x: x + torch.tensor(x.tolist()),
        lambda x: x + x[0, 0, 0, 0].item(),
        lambda x: x + torch.rand_like(x),
        lambda x: x + torch.ones(2**13, 2, 4, 1, 6),
    ],
)
def test_what_a_recording_could_get_wrong_is_left_to_the_exporter(function):
    assert recording.recorded(lambda x: [x + x], [X]) is not None
    assert recording.recorded(lambda x: [function(x)], [X]) is None
