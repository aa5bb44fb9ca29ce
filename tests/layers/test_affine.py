"""One format describes per tensor, per channel, per group and per token."""

import dataclasses
import itertools

import pytest
import torch
from support.checks import sqnr
from torch import nn

from fxquant import Config, Target
from fxquant.layers import affine
from fxquant.layers.integer import IntegerLayer
from fxquant.layers.switches import Switches
from fxquant.layers.weight_quantizer import WeightQuantizer
from fxquant.layers.weighted import Layer, LayerCall
from fxquant.spec.formats import WeightFormat
from fxquant.spec.layout import Layout
from fxquant.spec.number_format import (
    PER_CHANNEL,
    PER_TENSOR,
    PER_TOKEN,
    IntegerType,
    NumberFormat,
    per_group,
)

# The block, a tensor's shape, and one block's shape.
BLOCKS = {
    "tensor": (PER_TENSOR, (4, 3, 5), (4, 3, 5)),
    "channel": (PER_CHANNEL, (4, 3, 5), (1, 3, 5)),
    "token": (PER_TOKEN, (4, 3, 5), (1, 1, 5)),
    "group": (per_group(4), (3, 8), (1, 4)),
    "ragged group": (per_group(4), (3, 10), (1, 4)),
}


def blocks_of(shape, size):
    starts = itertools.product(*(range(0, n, s) for n, s in zip(shape, size, strict=True)))
    return [tuple(slice(a, a + s) for a, s in zip(start, size, strict=True)) for start in starts]


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("symmetric", [False, True])
def test_each_block_is_rounded_as_torch_rounds_it_alone(name, symmetric):
    block, shape, size = BLOCKS[name]
    number_format = NumberFormat(IntegerType(4, signed=True), (-8, 7), block, symmetric)
    x = torch.randn(shape) * torch.rand(shape).pow(-1)
    low, high = affine.extremes(x, block)
    qparams = affine.choose_qparams(low.clamp_max(0), high.clamp_min(0), number_format)
    y, rms = affine.fake_quantize(x, qparams, number_format), affine.root_mean_squares(x, block)
    assert list(qparams.scale.shape) == block.counts(shape)
    for index, each in zip(blocks_of(shape, size), rms.flatten(), strict=True):
        least, most = min(x[index].min().item(), 0), max(x[index].max().item(), 0)
        scale = max(-least, most) / 7 if symmetric else (most - least) / 15
        zero_point = 0 if symmetric else -8 - round(least / scale)
        wanted = torch.fake_quantize_per_tensor_affine(x[index], scale, zero_point, -8, 7)
        torch.testing.assert_close(y[index], wanted)
        torch.testing.assert_close(each, x[index].square().mean().sqrt())
    assert NumberFormat.from_list(number_format.to_list()) == number_format


@pytest.mark.parametrize("options", [{}, {"symmetric_weights": False}, {"learn_ranges": True}])
def test_groups_of_weights_fold_and_convert_like_rows(options):
    linear, norm, x = nn.Linear(40, 6), nn.BatchNorm1d(6).eval(), torch.randn(16, 40)
    linear.weight.data[:, :16] *= 20
    norm.weight.data.normal_()
    x[:, :16] /= 20
    by_rows, scores = WeightFormat.of(Config(4, **options), Target.named("reference")), []
    for block in (PER_CHANNEL, per_group(16)):
        codes = dataclasses.replace(by_rows.codes, block=block)
        weights = dataclasses.replace(by_rows, codes=codes)
        layer = Layer(Layout("linear"), WeightQuantizer("w", weights, (6, 40)), Switches())
        simulated = layer(x, linear.weight, linear.bias, norm)
        integer = IntegerLayer(LayerCall(layer, linear.weight, linear.bias, norm))
        assert sqnr(simulated, integer(x)) > 100 and integer.codes.unique().numel() <= 16
        scores.append(sqnr(norm(linear(x)), simulated))
    assert integer.scale.shape == (6, 3) and scores[1] > scores[0] + 6


def test_a_value_on_the_end_of_a_learned_range_has_a_gradient():
    x = torch.tensor([-3.5, -3, 1, 3, 3.5], requires_grad=True)
    qparams = affine.QParams(torch.ones((), requires_grad=True), -3, 3)
    steps = x.detach().round().clamp(-3, 3)
    affine.with_scale_gradient(x, steps, qparams, PER_TENSOR).sum().backward()
    assert x.grad.tolist() == [0, 1, 1, 1, 0]
