import onnx
import pytest
import torch
import torch.nn.functional as F
from support import zoo
from support.checks import Net, Small, calibrated, images, rows, run_onnx, sqnr
from torch import nn

import fxquant


def exported(model, x, path, dynamic=False, **options):
    converted = fxquant.convert(calibrated(model, x, **options))
    fxquant.export(converted, path, x, dynamic_batch=dynamic, dynamic_size=dynamic)
    return converted


def test_resnet18_shrinks_and_stays_in_integers_throughout(tmp_path):
    model, x = zoo.build("resnet18")
    exported(model, x, path := tmp_path / "m.onnx")
    assert 4 * sum(p.numel() for p in model.parameters()) / path.stat().st_size >= 3.8
    ops = run_onnx(path, x)[1]
    assert (ops.count("QLinearConv"), ops.count("QLinearAdd"), ops.count("QGemm")) == (20, 8, 1)
    assert (
        ops.count("QuantizeLinear") == 1
        and "DequantizeLinear" not in ops
        and ops[ops.index("QLinearConv") :].count("Transpose") <= 1
    )
    assert b".py" not in path.read_bytes()[:200_000]
    onnx.checker.check_model(path, full_check=True)


def test_batch_and_size_are_dynamic_on_request(tmp_path):
    model, x = zoo.build("lite_segmenter")
    converted = exported(model, x[:1], tmp_path / "m.onnx", dynamic=True)
    other = torch.randn(3, 3, 192, 208)
    outputs, ops = run_onnx(tmp_path / "m.onnx", other)
    assert sqnr(converted(other), outputs) > 20
    assert not {"Conv", "HardSigmoid", "HardSwish", "ReduceMean"} & set(ops)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 2, "stride": 2},
        {"kernel_size": 3, "stride": 2, "padding": 1, "output_padding": 1, "groups": 2},
        {"kernel_size": (2, 5), "stride": (3, 2), "padding": (0, 2), "output_padding": (2, 0)},
        {"kernel_size": 3, "bias": False},
    ],
)
def test_transposed_convolutions_become_plain_ones(options, tmp_path):
    x = torch.randn(2, 4, 5, 6)
    converted = exported(nn.ConvTranspose2d(4, 6, **options), x, tmp_path / "m.onnx")
    outputs, ops = run_onnx(tmp_path / "m.onnx", -x)
    assert sqnr(converted(-x), outputs) > 50 and "QLinearConv" in ops


def test_narrow_weights_are_packed_and_narrow_activations_are_kept(tmp_path):
    model, x = (
        nn.Sequential(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3)),
        torch.randn(1, 64, 8, 8),
    )
    converted = exported(model, x, path := tmp_path / "m.onnx", config=fxquant.Config(4, 4))
    assert path.stat().st_size < 0.6 * sum(p.numel() for p in model.parameters())
    (output,), ops = run_onnx(path, 3 * x)
    assert sqnr(converted(3 * x), output) > 30 and len(output.unique()) <= 16
    assert ops.count("QLinearConv") == 2


def test_weights_alone_can_be_quantized(tmp_path):
    model, x = Small().eval(), images()
    converted = fxquant.convert(
        fxquant.auto_prepare(model, config=fxquant.Config(activation_bits=None))
    )
    fxquant.export(converted, tmp_path / "m.onnx", x)
    assert sqnr(converted(-x), run_onnx(tmp_path / "m.onnx", -x)[0]) > 80
    assert 30 < sqnr(model(x), converted(x)) < 80


def test_a_large_model_uses_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr("fxquant.backends.onnx.writing._LARGEST_SINGLE_FILE", 100)
    exported(Small(), x := images(), tmp_path / "m.onnx")
    converted = exported(Small(), x, tmp_path / "m.onnx")  # which replaces both files
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert sqnr(converted(-x), run_onnx(tmp_path / "m.onnx", -x)[0]) > 30


def test_a_target_that_claims_too_much_is_caught_at_export(tmp_path):
    def pool(m, x):
        return m.b(F.avg_pool2d(m.a(x), 3, 3, ceil_mode=True, divisor_override=1))

    model, x = Net(pool, a=nn.Conv2d(3, 4, 1), b=nn.Conv2d(4, 4, 1)), images() + 3
    assert rows(model)["avg_pool"]["status"] == "float"
    boastful = fxquant.Target.named("onnxruntime").extend("boastful", ops={"avg_pool": "integer"})
    with pytest.raises(fxquant.ExportError, match="differs from the converted model"):
        exported(model, x, tmp_path / "m.onnx", target=boastful)
    assert not [*tmp_path.iterdir()]


def test_a_lowered_model_takes_other_shapes():
    converted = fxquant.convert(calibrated(Small(), images()))
    assert sqnr(converted(x := images(3, 11)), fxquant.lower(converted, images())(x)) > 30


@pytest.mark.parametrize("name", ["lenet", "vit"])
def test_torchs_own_exporters_take_a_converted_model(name):
    model, x = zoo.build(name)
    converted = fxquant.convert(calibrated(model, x))
    assert sqnr(converted(-x), torch.export.export(converted, (x,)).module()(-x)) > 60
    if hasattr(torch.jit, "trace"):
        assert sqnr(converted(-x), torch.jit.trace(converted, x)(-x)) > 60


@pytest.mark.parametrize("target", ["onnxruntime", "openvino"])
@pytest.mark.parametrize(
    "middle", [nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(3, 2, 1), nn.Conv2d(4, 4, 3)]
)
def test_what_is_float_in_the_plan_is_not_made_integer_by_the_runtime(target, middle):
    pytest.importorskip(target)
    model, x = nn.Sequential(nn.Conv2d(3, 4, 1), middle, nn.Conv2d(4, 4, 1)), images() + 1
    config = fxquant.Config(keep_float=["1"] * isinstance(middle, nn.Conv2d))
    converted = fxquant.convert(calibrated(model, x, target=target, config=config))
    if target == "openvino" and getattr(middle, "ceil_mode", False):  # wrong there even in float
        with pytest.raises(fxquant.ExportError, match="differs"):
            fxquant.lower(converted, x)
    else:
        assert sqnr(converted(other := x.flip(1)), fxquant.lower(converted, x)(other)) > 48


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_on_five_axes_exports(is_causal, tmp_path):
    def attend(m, x):
        return F.scaled_dot_product_attention(*m.qkv(x).chunk(3, -1), is_causal=is_causal)

    x = torch.randn(2, 2, 2, 5, 4)
    converted = exported(Net(attend, qkv=nn.Linear(4, 12)), x, tmp_path / "m.onnx")
    assert sqnr(converted(-x), run_onnx(tmp_path / "m.onnx", -x)[0]) > 80


def test_a_3d_convolution_without_a_bias_exports(tmp_path):
    prepared = fxquant.auto_prepare(nn.Conv3d(4, 4, 1, bias=False))
    fxquant.calibrate(prepared, [x := torch.randn(1, 4, 2, 2, 2)], tune_weights=False)
    fxquant.export(fxquant.convert(prepared), tmp_path / "m.onnx", x)
    assert "QLinearConv" in run_onnx(tmp_path / "m.onnx", x)[1]


def test_metadata_goes_into_the_file(tmp_path):
    converted, file = fxquant.convert(calibrated(Small(), x := images())), tmp_path / "m.onnx"
    fxquant.export(converted, file, x, metadata={"names": "{0: 'été'}"})
    assert [(p.key, p.value) for p in onnx.load(file).metadata_props] == [("names", "{0: 'été'}")]
    with pytest.raises(fxquant.ExportError, match="'stride' and its value through str"):
        fxquant.export(converted, file, x, metadata={"stride": 32})
    with pytest.raises(fxquant.ExportError, match="do not take the option metadata"):
        fxquant.export(converted, tmp_path / "m.pt", x, metadata={"names": ""})


def test_a_squeeze_of_a_longer_axis_does_nothing(tmp_path):
    model = Net(lambda net, x: net.layer(x).squeeze(1), layer=nn.Linear(8, 4))
    converted = fxquant.convert(calibrated(model, x := images()))
    fxquant.export(converted, tmp_path / "m.onnx", x)
    assert sqnr(converted(x), run_onnx(tmp_path / "m.onnx", x)) > 40


def test_a_number_may_be_read_from_a_constant_tensor(tmp_path):
    model = Net(
        lambda net, x: net.layer(x) * torch.full((4,), net.strides[1]), layer=nn.Linear(8, 4)
    )
    model.strides = torch.tensor([8.0, 16.0])
    converted = exported(model, x := images(), tmp_path / "m.onnx")
    assert sqnr(converted(-x), run_onnx(tmp_path / "m.onnx", -x)[0]) > 40


@pytest.mark.parametrize(
    ("kernel", "size", "is_folded"),
    [(7, 16, True), ((7, 9), 16, True), (7, 15, False), (3, 16, False)],
)
@torch.no_grad()
def test_a_large_strided_stem_runs_on_blocks(kernel, size, is_folded, tmp_path):
    padding = [side // 2 for side in nn.Conv2d(1, 1, kernel).kernel_size]
    model, x = nn.Sequential(nn.Conv2d(3, 5, kernel, 2, padding), nn.ReLU()), images(2, size)
    fxquant.export(converted := fxquant.convert(calibrated(model, x)), tmp_path / "m.onnx", x)
    (y,), ops = run_onnx(tmp_path / "m.onnx", x.flip(0, 1))
    assert sqnr(converted(x.flip(0, 1)), y) > 55 and ("Pad" not in ops) == is_folded
    assert ops.count("QLinearConv") == 1
