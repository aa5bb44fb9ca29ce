"""The .tflite writer, on LiteRT's own interpreter."""

import numpy
import pytest
import torch
import torch.nn.functional as F
from support import zoo
from support.checks import Net, calibrated, images, sqnr
from support.op_claims import copier
from torch import nn

import fxquant

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


def read(path):
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    codes = [NAMES[code.builtinCode] for code in model.operatorCodes]
    return model, [codes[op.opcodeIndex] for op in model.subgraphs[0].operators]


def written(x):
    y = x.clone()
    y[:, 1:3] = x[:, :2] * 2
    y[..., 0] = 1.0
    return y


# Each gets an NHWC tensor of 2x4x6x7. Ops that share an entry save the time of a lowering.
FLOAT_OPS = {
    "unary": lambda x: [
        f(x)
        for f in (
            torch.abs,
            torch.neg,
            torch.exp,
            torch.sin,
            torch.cos,
            torch.tanh,
            torch.floor,
            torch.sign,
            torch.sigmoid,
        )
    ],
    "positive": lambda x: [
        f(x.abs() + 1) for f in (torch.log, torch.sqrt, torch.rsqrt, torch.reciprocal)
    ],
    "activations": lambda x: [
        f(x * 3)
        for f in (
            F.relu6,
            F.hardtanh,
            F.hardsigmoid,
            F.hardswish,
            F.silu,
            F.gelu,
            F.elu,
            F.selu,
            F.mish,
            F.softplus,
            F.leaky_relu,
        )
    ],
    "clamps": lambda x: (
        x.clamp(min=-0.3),
        x.clamp(-0.2, 0.5),
        x.clamp(max=x[:1]),
        F.prelu(x, torch.arange(4.0)),
    ),
    "broadcasts": lambda x: (
        x + x[0, 0],
        2 - x,
        x * x.mT[..., :1, :1],
        x / (x[:, :1].abs() + 1),
        torch.add(x, x[0], alpha=3),
        x**2,
        x.abs() ** 1.5,
    ),
    "choices": lambda x: (
        torch.where((x > 0) & (x < 1), x, 0.5),
        x.masked_fill(~(x >= 0), 2),
        (x != 0).float(),
        x.maximum(x.flip(1)),
    ),
    "reductions": lambda x: (
        x.sum(1),
        x.mean((2, 3)),
        x.amax(-1, True),
        x.mean(),
        x.var(1),
        x.std((2, 3)),
        x.argmax(1),
        *x.max(2),
        x.cumsum(1),
        x.min(),
    ),
    "softmax": lambda x: (x.softmax(1), x.softmax(-1), x.log_softmax(2)),
    "norms": lambda x: (
        F.layer_norm(x, (6, 7)),
        F.group_norm(x, 2),
        F.instance_norm(x),
        F.batch_norm(x, torch.ones(4), torch.arange(1.0, 5)),
        F.normalize(x),
    ),
    "views": lambda x: (
        x.flatten(2),
        x.flatten(1),
        x.view(2, 2, 2, 6, 7).transpose(1, 2).reshape(2, 4, 6, 7),
        x.reshape(8, 7, 6),
        x[:, :, None, ::2, 1:],
        x[1, :, -1],
        x[:, :1].expand(-1, 3, -1, -1),
    ),
    "pieces": lambda x: (
        *x.chunk(2, 1),
        *x.split([1, 6], 3),
        torch.stack([x, -x], 2),
        torch.cat([x, torch.ones(2, 1, 6, 7)], 1),
        x.repeat(1, 2, 1, 2),
        x[:, [3, 0, -1]],
        x.roll(2, 2),
    ),
    "closed rows": lambda x: F.scaled_dot_product_attention(x, x, x, x[..., :6] > x.mean() + 0.5),
    "writes": written,
    "shuffles": lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[..., :6], 2)),
    "pads": lambda x: (
        [F.pad(x, (1, 2, 0, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")]
        + [F.pad(x, (-1, 2, 0, 0, 1, 0), value=3)]
    ),
    "max pools": lambda x: (
        F.max_pool2d(x, 2),
        F.max_pool2d(x - 9, 3, 2, 1),
        F.max_pool2d(x, 2, ceil_mode=True),
        F.max_pool1d(x[0], 3, 1, 1),
        F.adaptive_max_pool2d(x, 1),
    ),
    "average pools": lambda x: (
        F.avg_pool2d(x, 3, 2, 1),
        F.avg_pool2d(x, 3, 2, 1, True, False),
        F.avg_pool2d(x, 2, ceil_mode=True),
        F.avg_pool1d(x[0], 2),
        F.adaptive_avg_pool2d(x, (3, 7)),
    ),
    "nearest": lambda x: (
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, (5, 11)),
        F.interpolate(x, (9, 4), mode="nearest-exact"),
        F.interpolate(x[0], scale_factor=3),
    ),
    "bilinear": lambda x: [
        F.interpolate(x, (9, 4), mode="bilinear", align_corners=a) for a in (False, True)
    ],
    "products": lambda x: (
        x @ x.mT,
        x @ torch.arange(7.0),
        x[0, 0] @ x.mT,
        F.scaled_dot_product_attention(x, x, x, is_causal=True),
        torch.einsum("nchw,ndhw->ncd", x, x),
    ),
}
LAYERS = {
    "strided": lambda: nn.Conv2d(4, 6, (3, 2), 2, (1, 0)),
    "same": lambda: nn.Conv2d(4, 6, 4, padding="same", dilation=(1, 3), bias=False),
    "grouped": lambda: nn.Conv2d(4, 6, 3, groups=2, padding=1, padding_mode="reflect"),
    "depthwise": lambda: nn.Conv2d(4, 8, 3, groups=4, padding=2, dilation=2),
    "transposed": lambda: nn.ConvTranspose2d(
        4, 6, (3, 2), (2, 3), (1, 0), (1, 2), groups=2, dilation=(2, 1)
    ),
    "conv1d": lambda: nn.Sequential(
        nn.Flatten(2), nn.Conv1d(4, 4, 3, 2, 1), nn.ReLU(), nn.ConvTranspose1d(4, 2, 4, 2, 1)
    ),
    "linear": lambda: nn.Linear(7, 5),
}


@pytest.mark.parametrize("name", FLOAT_OPS)
@torch.no_grad()
def test_a_float_op_gives_what_torch_does(name):
    model = Net(lambda m, x: FLOAT_OPS[name](m.conv(x)), conv=nn.Conv2d(3, 4, 1)).eval()
    x, other = torch.randn(2, 2, 3, 6, 7)
    prepared = fxquant.auto_prepare(model, target="litert", config=fxquant.Config(keep_float=["*"]))
    assert sqnr(model(other), fxquant.lower(fxquant.convert(prepared), x)(other)) > 70


@pytest.mark.parametrize("config", [{}, {"activation_bits": None}], ids=["int8", "weights"])
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_a_layer_of_any_geometry_agrees_with_its_simulation(name, config):
    model, (x, other) = nn.Sequential(LAYERS[name]()).eval(), torch.randn(2, 2, 4, 6, 7)
    config = fxquant.Config(**config)
    converted = fxquant.convert(calibrated(model, x, other, target="litert", config=config))
    assert sqnr(converted(other), fxquant.lower(converted, x)(other)) > 50


@pytest.mark.parametrize("name", ["lite_segmenter", "tiny_yolo", "lenet"])
def test_a_network_is_nhwc_throughout(name, tmp_path):
    model, x = zoo.build(name)
    converted = fxquant.convert(calibrated(model, x, target="litert"))
    fxquant.export(converted, tmp_path / "m.tflite", x, channels_last=True)
    ops = read(tmp_path / "m.tflite")[1]
    # YOLO itself permutes each of its two maps, and returns it both raw and as boxes.
    assert ops.count("TRANSPOSE") == (4 if name == "tiny_yolo" else 0)


def test_a_mobile_network_holds_no_float_tensor(tmp_path):
    def forward(m, x):
        y = F.hardswish(m.stem(x))
        y = y * F.hardsigmoid(m.gate(F.adaptive_avg_pool2d(y, 1)))
        low = F.leaky_relu(m.down(F.pad(F.silu(y), (0, 1, 0, 1))))
        ups = m.up(low), F.interpolate(low, scale_factor=2.0, mode="bilinear")
        return m.head(torch.cat([*ups, F.avg_pool2d(y, 3, 1, 1)], 1)).sigmoid()

    layers = {"stem": nn.Conv2d(3, 8, 3, padding=1), "gate": nn.Conv2d(8, 8, 1)}
    layers |= {"down": nn.Conv2d(8, 8, 3, 2), "up": nn.ConvTranspose2d(8, 8, 4, 2, 1)}
    model, x = Net(forward, **layers, head=nn.Conv2d(24, 2, 1)), images(2, 16)
    converted = fxquant.convert(calibrated(model, x, target="litert"))
    names = {"input_names": ["photo"], "output_names": ["mask"], "metadata": {"classes": "é"}}
    path = tmp_path / "m.tflite"
    fxquant.export(converted, path, x, integer_io=True, channels_last=True, **names)
    stored, ops = read(path)
    assert {t.type for t in stored.subgraphs[0].tensors} == {
        schema.TensorType.INT8,
        schema.TensorType.INT32,
    }
    assert {"LEAKY_RELU", "TRANSPOSE_CONV", "RESIZE_BILINEAR"} <= set(ops)
    assert bytes(stored.buffers[stored.metadata[0].buffer].data).decode() == "é"

    from ai_edge_litert.interpreter import Interpreter

    run = Interpreter(str(path)).get_signature_runner()
    scale, zero_point = run.get_input_details()["photo"]["quantization"]
    codes = (x.permute(0, 2, 3, 1) / scale + zero_point).round().clamp(-128, 127)
    mask = (run(photo=codes.numpy().astype("int8"))["mask"].astype(numpy.float32) + 128) / 256
    assert sqnr(converted(x), torch.from_numpy(mask).permute(0, 3, 1, 2)) > 45


def test_an_op_without_a_form_is_named_with_its_line(tmp_path):
    model = Net(lambda m, x: m.conv(x).sort().values, conv=nn.Conv2d(3, 4, 1))
    converted = fxquant.convert(calibrated(model, images(), target="litert"))
    with pytest.raises(
        fxquant.ExportError, match=r"no form for the op aten.sort.*test_litert.py:\d+"
    ):
        fxquant.export(converted, tmp_path / "m.tflite", images())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("gain", [0.3713, 0.0213, 1e-4])
@torch.no_grad()
def test_a_cat_rescales_its_parts_exactly(gain):
    model = Net(lambda m, x: torch.cat([m.a(x), m.b(x)], 1), a=copier(1, 3), b=copier(gain, 3))
    model = nn.Sequential(model, nn.MaxPool2d(1), nn.Conv2d(6, 6, 1, groups=6, bias=False))
    nn.init.ones_(model[2].weight)
    x = torch.rand(4, 3, 16, 16)
    prepared = fxquant.auto_prepare(model, target="litert")
    fxquant.calibrate(prepared, [x], balance=False, check_accuracy=False)
    converted = fxquant.convert(prepared)
    differs = (fxquant.lower(converted, x)(x) - converted(x)).abs() > 1e-3
    assert differs.float().mean() < 0.002


@torch.no_grad()
def test_the_ties_of_a_resize_are_no_fault_where_other_errors_average_out():
    def body(m, x):
        return m.b(F.interpolate(m.a(x), scale_factor=2.0, mode="bilinear")).sin().sum((2, 3))

    model, x = Net(body, a=copier(1, 3), b=copier(1, 3)), torch.rand(16, 3, 64, 64) - 0.5
    converted = fxquant.convert(calibrated(model, x, target="litert", method="minmax"))
    drift = fxquant.lower(converted, x)(x) - converted(x)
    assert (drift > 0).all()  # the runtime rounds each tie up
