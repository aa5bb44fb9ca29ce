"""The rules of "Explicit Quantization" in TensorRT's developer guide, and models that try them."""

from functools import partial

import numpy
import onnx
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from support.checks import Net, Small, calibrated, images

LAYERS = ("Conv", "ConvTranspose", "Gemm")


def upstream(name, makers):
    """The kinds of op that a value comes from."""
    if (node := makers.get(name)) is None:
        return set()
    return {node.op_type}.union(*(upstream(source, makers) for source in node.input))


def assert_explicit_form(path, is_weights_only=False):
    """Returns the graph's nodes, by the name of each output."""
    model = onnx.load(path)
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    codes = {name for name, array in stored.items() if array.dtype == numpy.int8}
    makers = {name: node for node in model.graph.node for name in node.output}
    assert {node.domain for node in model.graph.node} == {""}
    for node in model.graph.node:
        sources = [makers[name].op_type if name in makers else None for name in node.input]
        if node.op_type.endswith("uantizeLinear"):
            scale, zero_point = (stored[name] for name in node.input[1:])
            assert scale.dtype == numpy.float32 and (scale > 0).all()
            assert zero_point.dtype == numpy.int8 and not zero_point.any()
            assert scale.ndim == 0 or node.input[0] in stored  # only weights have several
        # Nothing but a DequantizeLinear reads codes.
        if node.op_type != "DequantizeLinear":
            assert "QuantizeLinear" not in sources
            assert node.op_type == "QuantizeLinear" or not codes.intersection(node.input)
        if node.op_type == "GRU":
            assert not any("DequantizeLinear" in upstream(name, makers) for name in node.input[1:3])
        if node.op_type in LAYERS and "DequantizeLinear" in sources[:2]:
            assert [s == "DequantizeLinear" for s in sources[:2]] == [not is_weights_only, True]
            weight = makers[node.input[1]]
            assert stored[weight.input[0]].dtype == numpy.int8
            assert [a.i for a in weight.attribute if a.name == "axis"] in ([0], [])
            assert all(stored[bias].dtype == numpy.float32 for bias in node.input[2:])
    return makers


def looking_up(is_tied=False):
    model = nn.Sequential(nn.Embedding(48, 16), nn.LayerNorm(16), nn.Linear(16, 48))
    if is_tied:
        model[2].weight = model[0].weight
    return model, torch.randint(48, (4, 8))


def recurrent(kind):
    cell = kind(8, 4, 2, bidirectional=True)
    model = Net(lambda m, x: m.head(m.cell(x)[0]), cell=cell, head=nn.Linear(8, 4))
    return model, torch.randn(5, 2, 8)


WEIGHTS_ONLY = fxquant.Config(activation_bits=None)
# In each, some integer weights meet no quantized input.
FLOAT_READERS = {
    "embedding": (looking_up, None),
    "tied": (lambda: looking_up(True), None),
    "tied, weights only": (lambda: looking_up(True), WEIGHTS_ONLY),
    "weights only": (lambda: (Small(), images()), WEIGHTS_ONLY),
    **{kind.__name__: (partial(recurrent, kind), None) for kind in (nn.LSTM, nn.GRU, nn.RNN)},
}


def float_reader(name):
    """The converted model, and an example."""
    build, config = FLOAT_READERS[name]
    model, x = build()
    return fxquant.convert(calibrated(model, x, target="tensorrt", config=config)), x


def around(function, before=lambda x: x, x=None):
    """A converted convolution between two functions, and an example."""
    model = Net(lambda m, x: function(m.conv(before(x))), conv=nn.Conv2d(3, 4, 1))
    x = images() if x is None else x
    return fxquant.convert(calibrated(model, x, target="tensorrt")), x


def pixels(before):
    x = torch.randint(256, (2, 3, 8, 3), dtype=torch.uint8)
    return around(torch.relu, lambda x: before(x).float() / 255, x)


def spectrum(y):
    window = torch.hann_window(32)
    return torch.stft(y.flatten(1), 32, 16, window=window, return_complex=True).abs()


# The exporter's own forms of these do not build. Each has its options of export.
RESPELLED = {
    "permuted pixels": (lambda: pixels(lambda x: x.permute(0, 3, 1, 2)[:, [2, 1, 0]]), {}),
    "viewed pixels": (
        lambda: pixels(lambda x: x.view(x.shape[0], 3, 4, 6)),
        {"dynamic_batch": True},
    ),
    "spectrum": (lambda: around(spectrum), {}),
    "adaptive pool": (
        lambda: around(lambda y: F.adaptive_avg_pool2d(y, 3)),
        {"dynamic_size": True},
    ),
}
# By the words of the warning.
REFUSED = {
    "Col2Im": lambda: around(lambda y: F.fold(y.flatten(2), 16, 2, stride=2)),
    "a dilated MaxPool": lambda: around(lambda y: F.max_pool2d(y, 3, 1, dilation=2)),
    "a MaxPool with indices": lambda: around(lambda y: F.max_pool2d(y, 2, return_indices=True)),
    "an antialiased Resize": lambda: around(
        lambda y: F.interpolate(y, 5, mode="bilinear", antialias=True)
    ),
    "Concat on uint8": lambda: pixels(lambda x: torch.cat([x, x], 2)),
}
