"""Groups, weights only, dynamic and 16-bit activations, on the real runtimes."""

import contextlib
import copy
from collections import Counter

import pytest
import torch
from support.checks import calibrated, run_onnx, skip_unless_installed, sqnr
from torch import nn

import fxquant
from fxquant import Config
from fxquant.backends.onnx import session

pytestmark = pytest.mark.filterwarnings("error::fxquant.FallbackWarning")

FORMATS = {
    "8 bits": Config(8, None),
    "4 bits": Config(4, None),
    "8 bits in groups": Config(8, None, group_size=32),
    "4 bits in groups": Config(4, None, group_size=32),
    "dynamic": Config(dynamic_activations=True),
    "dynamic, 4 bits": Config(4, dynamic_activations=True),
    "dynamic, 8 bits in groups": Config(8, group_size=32, dynamic_activations=True),
    "dynamic, 4 bits in groups": Config(4, group_size=32, dynamic_activations=True),
    "static, 4 bits in groups": Config(4, group_size=32),
}


def uneven():
    """No group size divides its widths."""
    return nn.Sequential(nn.Linear(80, 50), nn.ReLU(), nn.Linear(50, 7, bias=False)).eval()


def converted(model, x, config, target="onnxruntime"):
    return fxquant.convert(fxquant.auto_prepare(model, x, target, config))


def executed(path):
    return Counter(node.op_type for node in session.optimized_graph(path))


@pytest.mark.parametrize("name", FORMATS)
def test_onnx_runtime_computes_each_format_on_its_own_kernel(name, tmp_path):
    model, x, config = uneven(), torch.randn(2, 5, 80), FORMATS[name]
    fxquant.export(result := converted(model, x, config), path := tmp_path / "m.onnx", x)
    x = x * torch.logspace(-3, 3, 5)[:, None]
    x[0, 0] = 0
    assert sqnr(result(x), run_onnx(path, x)[0]) > 100
    is_blocked = config.group_size or (config.weight_bits == 4 and not config.dynamic_activations)
    ran = executed(path)
    assert ran["MatMulNBits" if is_blocked else "MatMulIntegerToFloat"] == 2
    assert not ran.keys() & {"Gemm", "FusedGemm", "MatMul", "DequantizeLinear"}


@pytest.mark.parametrize("size", fxquant.Target.named("onnxruntime").group_sizes)
def test_each_group_size_is_exact_at_the_largest_codes(size):
    """Without VNNI, other kernels saturate on these."""
    model, x = nn.Linear(300, 9).eval(), torch.rand(3, 300) / 10 + 1
    model.weight.data.uniform_(0.9, 1)
    result = converted(model, x, Config(group_size=size, dynamic_activations=True))
    assert sqnr(result(x), fxquant.lower(result, x)(x)) > 100


def test_float_kernels_get_their_weights_once_and_not_on_each_call(tmp_path):
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.Linear(6, 64)).eval()
    x = torch.randn(9, 3, 8)
    fxquant.export(converted(model, x, Config(8, None)), path := tmp_path / "m.onnx", x)
    assert not executed(path).keys() & {"DequantizeLinear", "Cast", "Mul"}


def test_sixteen_bit_activations_run_in_float_and_the_report_says_so(tmp_path):
    model, x = uneven(), torch.randn(64, 80)
    prepared = calibrated(model, (x,), config=Config(8, 16))
    layer = fxquant.inspect(prepared, x).ops[0]
    assert not layer.integer_kernel and "no kernels for 16-bit activations" in layer.reason
    fxquant.export(result := fxquant.convert(prepared), path := tmp_path / "m.onnx", x)
    assert sqnr(result(x), run_onnx(path, x)[0]) > 80


@pytest.mark.parametrize("target", ["x86", "openvino", "xnnpack"])
@pytest.mark.parametrize("name", FORMATS)
def test_the_other_runtimes_compute_each_format(name, target):
    skip_unless_installed(target)
    model, x, config = uneven(), torch.randn(2, 5, 80), FORMATS[name]
    if target == "xnnpack" and config.group_size and config.weight_bits == 8:
        with pytest.raises(fxquant.ConfigError, match="groups of at most 4 bits"):
            converted(model, x, config, target)
        return
    prepared = fxquant.auto_prepare(model, x, target, config)
    fxquant.calibrate(prepared, [x], check_accuracy=False)
    is_expanded = target == "xnnpack" and not config.dynamic_activations
    with pytest.warns(fxquant.FallbackWarning) if is_expanded else contextlib.nullcontext():
        lowered = fxquant.lower(result := fxquant.convert(prepared), x)
    assert sqnr(result(x), lowered(x)) > (45 if config.activation_bits else 100)


@pytest.mark.parametrize("name", ["8 bits", "4 bits", "dynamic"])
def test_x86_runs_them_on_its_integer_kernel_and_can_be_copied_afterwards(name):
    lowered = fxquant.lower(converted(uneven(), x := torch.randn(3, 80), FORMATS[name], "x86"), x)
    with torch.profiler.profile() as profile:
        y = lowered(x)
    assert Counter(event.name for event in profile.events())["onednn::qlinear_pointwise"] == 2
    assert torch.equal(copy.deepcopy(lowered)(x), y)
