"""Factors and ranges for the structures that collapse without them."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from support.checks import Net, run_onnx, sqnr
from torch import nn

import fxquant


def calibrated(model, batches, config=None, **options):
    prepared = fxquant.auto_prepare(model.eval(), batches[0], config=config)
    fxquant.calibrate(prepared, batches, check_accuracy=False, **options)
    return prepared.eval()


@torch.no_grad()
def gain(model, x, config=None):
    """Of balancing, on other data."""
    *batches, held_out = x.chunk(8)
    without, found = (calibrated(model, batches, config, balance=on) for on in (False, True))
    assert sqnr(found(held_out), fxquant.convert(found)(held_out)) > 45
    return sqnr(model(held_out), found(held_out)) - sqnr(model(held_out), without(held_out))


@torch.no_grad()
def uneven(writers, readers):
    for layer in writers:
        layer.weight[0] *= 100
        layer.bias[0] *= 100
    for layer in readers:
        layer.weight[:, 0] /= 100


def convs(*names):
    return {name: nn.Conv2d(8, 8, 1) for name in names}


def residual():
    def forward(net, x):
        y = net.a(x)
        return net.c(F.max_pool2d(F.relu(y + net.b(y)), 2))

    net = Net(forward, **convs("a", "b", "c"))
    uneven([net.a, net.b], [net.b, net.c])
    return net


def joined():
    def forward(net, x):
        return net.c(torch.cat([net.a(x).relu(), net.b(x)], 1))

    net = Net(forward, c=nn.Conv2d(16, 8, 1), **convs("a", "b"))
    uneven([net.a], [net.c])
    return net


@pytest.mark.parametrize("build", [residual, joined])
def test_factors_pass_through_adds_pools_and_cats_and_cost_no_op(build, tmp_path):
    model, x = build(), torch.randn(128, 8, 6, 6)
    assert gain(model, x) > 10
    fxquant.export(fxquant.convert(calibrated(model, x.chunk(4))), path := tmp_path / "m.onnx", x)
    assert "Mul" not in [node.op_type for node in onnx.load(path).graph.node]


def test_features_in_different_units_are_balanced():
    model, units = nn.Linear(6, 4), torch.logspace(-2, 3, 6)
    model.weight.data /= units
    assert gain(model, torch.randn(512, 6) * units) > 15


def test_a_dead_channel_sets_no_range():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4))
    with torch.no_grad():
        model[0].weight[0] *= 1000
        model[2].weight[:, 0] = 0
    x = torch.randn(512, 8)
    assert sqnr(model(x), calibrated(model, x.chunk(4))(x)) > 30


@pytest.mark.parametrize("method", ["mse", "percentile", "minmax"])
def test_the_order_of_batches_does_not_matter(method):
    model, batches = residual(), [torch.randn(8, 8, 6, 6) * size for size in (0.1, 1, 3, 0.5)]
    one, other = (calibrated(model, each, method=method) for each in (batches, batches[::-1]))
    assert sqnr(one(batches[1]), other(batches[1])) > 70


def test_a_dynamic_layer_balances_its_own_input():
    model, x = nn.Linear(64, 32), torch.randn(64, 16, 64)
    x[..., 0] *= 100
    model.weight.data[:, 0] /= 100
    assert gain(model, x, fxquant.Config(dynamic_activations=True)) > 10


def test_the_scales_of_a_wide_layer_are_fitted_to_its_inputs():
    model, x = nn.Linear(1000, 32), torch.randn(1024, 2) @ torch.randn(2, 1000)
    plain, tuned = (
        calibrated(model, [x], fxquant.Config(8, None), tune_weights=on) for on in (False, True)
    )
    assert sqnr(model(x), tuned(x)) > sqnr(model(x), plain(x)) + 4


def test_a_massive_token_does_not_decide_the_bias():
    model, x = nn.Linear(32, 32), torch.randn(16, 32, 32)
    x[:, 0] = 1000
    prepared = calibrated(model, [x], fxquant.Config(8, None))
    assert sqnr(model(x)[:, 1:], prepared(x)[:, 1:]) > 35


@pytest.mark.parametrize("config", [None, fxquant.Config(dynamic_activations=True)])
def test_a_file_has_the_factors_in_the_norm(config, tmp_path):
    model, x = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 8)), torch.randn(32, 4, 16)
    model[0].weight.data[0], model[1].weight.data[:, 0] = 100, 0.001
    converted = fxquant.convert(calibrated(model, [x], config))
    fxquant.export(converted, path := tmp_path / "m.onnx", x)
    assert sqnr(model(x), run_onnx(path, x)[0]) > 30
    graph = onnx.load(path).graph
    norm = next(node for node in graph.node if node.op_type == "LayerNormalization")
    assert "Mul" not in [node.op_type for node in graph.node if norm.output[0] in node.input]


def test_the_report_says_why_a_norm_or_a_log_is_spared():
    def forward(net, x):
        y = net.a(x)
        y = net.b(y * torch.rsqrt((y * y).mean(1, keepdim=True) + 1e-8))
        return net.c(torch.log(y * y + 1e-6))

    report = fxquant.inspect(Net(forward, **convs("a", "b", "c")), torch.randn(2, 8, 4, 4))
    products = [row for row in report.ops if row.op == "mul"]
    assert [row.status for row in products] == ["float"] * 3
    assert all("norm" in row.reason or "log" in row.reason for row in products)


def test_calibration_runs_under_autocast():
    model, x = residual(), torch.randn(64, 8, 6, 6)
    with torch.autocast("cpu"):
        prepared = calibrated(model, x.chunk(2))
    assert sqnr(model(x), prepared(x)) > 25


def test_converted_models_load_each_others_state_with_or_without_factors():
    model, x = residual(), torch.randn(64, 8, 6, 6)
    for has_factors in (False, True):
        source, other = (
            fxquant.convert(calibrated(model, [x], balance=on))
            for on in (has_factors, not has_factors)
        )
        other.load_state_dict(source.state_dict())
        assert other(x).equal(source(x))
