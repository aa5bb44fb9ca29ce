"""Promises 1 and 2 on networks that hypothesis builds."""

import copy

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checks import Net, assert_exact_when_disabled, calibrated, images, run_onnx, sqnr
from torch import nn

import fxquant

WIDTH = 4


def aliased(m, x):
    y = m.conv(x)
    view = y.flatten(2)
    y += x
    return view.view_as(y) * 0.5 + y


def assigned(m, x):
    y = m.conv(x)
    y[:, :2] = y[:, 2:].sigmoid()
    return y


def without_gradient(m, x):
    with torch.no_grad():
        gate = m.conv(x).sigmoid()
    return x * gate


def second_consumer(m, x):
    y = m.conv(x)
    return m.act(m.norm(y)) + y


BODIES = [
    lambda m, x: m.act(m.norm(m.conv(x))),
    lambda m, x: m.act(m.norm(m.conv(x)).add_(x)),
    lambda m, x: m.conv(m.act(m.conv(x))),
    lambda m, x: x * torch.sigmoid(m.conv(x).mean((2, 3), keepdim=True)),
    lambda m, x: m.conv(torch.cat([x[:, :2], m.conv(x).chunk(2, 1)[1]], 1)),
    lambda m, x: m.conv(F.dropout(x, 0.2, m.training)) * (2 if m.training else 1),
    lambda m, x: m.conv(x) if x.shape[-1] % 2 else m.norm(m.conv(x)),
    lambda m, x: F.interpolate(m.conv(F.max_pool2d(x, 2)), x.shape[2:], mode="bilinear"),
    lambda m, x: torch.add(
        x, F.conv2d(x, m.conv.weight.flip(0), padding=1, groups=m.conv.groups), alpha=2
    ),
    aliased,
    assigned,
    without_gradient,
    second_consumer,
]
ACTIVATIONS = [
    nn.ReLU(),
    nn.ReLU(True),
    nn.ReLU6(True),
    nn.Hardswish(),
    nn.SiLU(True),
    nn.LeakyReLU(),
    nn.GELU(),
]


@st.composite
def networks(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    blocks = []
    for _ in range(draw(st.integers(1, 3))):
        mode, groups = draw(st.sampled_from(["zeros", "reflect"])), draw(st.sampled_from([1, 2, 4]))
        conv = nn.Conv2d(
            WIDTH, WIDTH, 3, 1, 1, groups=groups, bias=draw(st.booleans()), padding_mode=mode
        )
        norm = nn.BatchNorm2d(WIDTH, affine=draw(st.booleans()))
        if norm.affine:
            norm.weight.data = torch.tensor([1.0, -0.7, 0.0, 2.0])
            norm.bias.data.normal_()
        act = copy.deepcopy(draw(st.sampled_from(ACTIVATIONS)))
        block = Net(draw(st.sampled_from(BODIES)), conv=conv, norm=norm, act=act)
        if draw(st.integers(0, 4)) == 0:
            draw(st.sampled_from([block, conv])).register_forward_hook(lambda m, args, y: y.flip(1))
        blocks.append(block)
    return nn.Sequential(nn.Conv2d(3, WIDTH, 1), *blocks, nn.Conv2d(WIDTH, WIDTH, 1))


@given(networks())
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
def test_float_when_disabled_and_simulated_when_converted(model):
    calls = [(images(3, 8),), (images(2, 7),)]
    prepared = calibrated(model, *calls, copy=True)
    converted = fxquant.convert(prepared)
    with torch.no_grad():
        assert all(sqnr(prepared(*args), converted(*args)) > 45 for args in calls)
    assert_exact_when_disabled(model, prepared, calls)


@given(model=networks())
@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@torch.no_grad()
def test_onnx_runtime_computes_what_is_simulated(model, tmp_path_factory):
    example, x, path = images(3, 8), images(3, 8), tmp_path_factory.mktemp("random") / "m.onnx"
    prepared = calibrated(model.eval(), example, x, images(2, 7))
    fxquant.export(fxquant.convert(prepared), path, example)
    outputs, ops = run_onnx(path, x)
    assert sqnr(prepared(x), outputs) > sqnr(model(x), prepared(x)) - 1
    assert "Conv" not in ops
