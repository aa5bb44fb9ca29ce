"""The promises, as assertions."""

import math
import subprocess
import sys
import warnings

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import fxquant
from fxquant.util.values import tensors_in

_PACKAGES = {
    "openvino": "openvino",
    "xnnpack": "executorch",
    "litert": "ai_edge_litert",
    "qnn": "onnxruntime_qnn",
}


def skip_unless_installed(target):
    pytest.importorskip(_PACKAGES.get(target, "torch"))


def sqnr(wanted, got):
    """The worst over all tensors, in dB."""
    worst = math.inf
    for a, b in zip(tensors_in(wanted), tensors_in(got), strict=True):
        assert a.shape == b.shape
        a, b = a.cpu(), b.cpu()
        if noise := (a.double() - b.double()).square().sum().item():
            signal = a.double().square().sum().item()
            worst = min(
                worst, 10 * math.log10(signal / noise) if signal and noise < math.inf else -math.inf
            )
    return worst


def step(model, args, seed=0):
    torch.manual_seed(seed)
    model.zero_grad()
    output = model(*args)
    sum(t.sin().mean() for t in tensors_in(output) if t.requires_grad).backward()
    return output


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_exact_when_disabled(model, prepared, calls):
    """``prepared`` must have tensors of its own."""
    with fxquant.disabled(prepared):
        for seed, args in enumerate(calls):
            with torch.no_grad():
                assert sqnr(model.eval()(*args), prepared.eval()(*args)) > 80
            assert sqnr(step(model.train(), args, seed), step(prepared.train(), args, seed)) > 80
            assert sqnr(gradients(model), gradients(prepared)) > 60
    state = prepared.state_dict()
    assert all(sqnr(value, state[key]) > 80 for key, value in model.state_dict().items())


def calibrated(model, *calls, example=False, method="mse", **options):
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    prepared = fxquant.auto_prepare(model, calls[0] if example else None, **options)
    fxquant.calibrate(prepared, calls, lambda model, call: model(*call), method=method)
    return prepared.eval()


def rows(model, example=None, **options):
    return {row["name"]: row for row in fxquant.inspect(model, example, **options).to_dict()["ops"]}


def run_onnx(path, *inputs):
    """The outputs under default options, and the ops that ONNX Runtime has chosen."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = f"{path}.optimized", 3
    session = onnxruntime.InferenceSession(str(path), options)
    feed = {
        i.name: t.numpy() for i, t in zip(session.get_inputs(), tensors_in(inputs), strict=True)
    }
    graph = onnx.load(options.optimized_model_filepath, format="protobuf").graph
    return [torch.from_numpy(y) for y in session.run(None, feed)], [n.op_type for n in graph.node]


def quietly(function, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fxquant.FallbackWarning)
        return function(*args, **kwargs)


def stay_python():
    """No graph can hold this, so the forward that calls it stays Python."""
    locals()


class Net(nn.Module):
    """A model from a function of itself and its inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.body, self.head = nn.Conv2d(8, 8, 3, padding=1), nn.Linear(8, 4)

    def forward(self, x):
        y = self.norm(self.stem(x)).relu()
        y = nn.functional.dropout(y + self.body(y), 0.1, self.training)
        return self.head(y.mean((2, 3)))


def images(count=4, size=8):
    return torch.randn(count, 3, size, size)


def install(folder, files):
    """Installs a project of these files with pip. Returns where, for PYTHONPATH."""
    (source := folder / "source").mkdir()
    for name, text in files.items():
        (source / name).write_text(text)
    flags = ["-q", "--no-deps", "--no-build-isolation", "--no-compile", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, source], check=True)
    return folder / "site"


def joined(value):
    return torch.cat([tensor.flatten().cpu() for tensor in tensors_in(value)])
