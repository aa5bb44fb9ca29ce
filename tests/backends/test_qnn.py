import pytest
import torch
import torch.nn.functional as F
from support.checks import Net, calibrated, images, quietly, sqnr
from torch import nn

import fxquant

pytest.importorskip("onnxruntime_qnn")


def gated(m, x):
    y = F.silu(m.first(x))
    y = F.max_pool2d(y * m.gate(y.mean((2, 3), keepdim=True)).sigmoid() + y, 2)
    return m.head(F.hardswish(m.second(y)).flatten(1))


@torch.no_grad()
def test_sixteen_bit_activations_run_on_the_htp_and_gain_accuracy():
    layers = {"first": nn.Conv2d(3, 8, 3), "gate": nn.Conv2d(8, 8, 1), "second": nn.Conv2d(8, 8, 1)}
    model, x, found = Net(gated, **layers, head=nn.Linear(72, 10)).eval(), images(16), {}
    for bits in (8, 16):
        config = fxquant.Config(activation_bits=bits)
        converted = fxquant.convert(calibrated(model, x, target="qnn", config=config))
        found[bits] = sqnr(converted(x), fxquant.lower(converted, x)(x))
        assert sqnr(model(x), converted(x)) > 30
    assert found[16] > found[8] + 15


@pytest.mark.parametrize("activation", [nn.Identity(), nn.ReLU()], ids=["plain", "relu"])
@torch.no_grad()
def test_a_layer_saturates_before_a_cat_of_a_wider_range(activation):
    def forward(m, x):
        return m.last(torch.cat([activation(m.narrow(x)), m.wide(x)], 1))

    layers = {"narrow": nn.Conv2d(4, 8, 1), "wide": nn.Conv2d(4, 8, 1), "last": nn.Conv2d(16, 8, 1)}
    model, x = Net(forward, **layers), torch.randn(2, 4, 16, 16)
    model.narrow.weight[:, 2:] = -model.narrow.weight[:, :2]
    alike = torch.cat([x[:, :2], 0.8 * x[:, :2]], 1)
    converted = fxquant.convert(calibrated(model, alike, target="qnn"))
    assert (
        sqnr(converted(x), fxquant.lower(converted, alike)(x))
        > 30
        > 15
        > sqnr(model(x), converted(x))
    )


def refused(m, x):
    return m.second((m.first(x).abs() + 1).acosh())


def test_an_op_that_the_htp_refuses_is_named_with_its_line(tmp_path):
    model, x = Net(refused, first=nn.Conv2d(3, 4, 1), second=nn.Conv2d(4, 4, 1)), images() * 9
    prepared = calibrated(model, x, target="qnn")
    line = rf"HTP refuses .*Acosh at .*test_qnn.py:{refused.__code__.co_firstlineno + 1}"
    with pytest.raises(fxquant.ExportError, match=line):
        fxquant.lower(fxquant.convert(prepared), x)
    with pytest.warns(fxquant.FallbackWarning, match=line):
        fxquant.export(fxquant.convert(prepared), tmp_path / "m.onnx", x)
    assert "cpu::Acosh" in str(quietly(fxquant.inspect, prepared, x, check_export=True))


@torch.no_grad()
def test_weights_alone_and_embeddings_stay_on_the_htp():
    layers = nn.Embedding(20, 8), nn.ConvTranspose1d(6, 4, 4, 2), nn.Linear(18, 3)
    model, ids = nn.Sequential(*layers), torch.randint(20, (2, 6))
    converted = fxquant.convert(calibrated(model, ids, target="qnn"))
    assert sqnr(converted(ids), fxquant.lower(converted, ids)(ids)) > 30


def test_a_resize_to_no_whole_size_is_refused():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Upsample(scale_factor=1.5, mode="bilinear"))
    converted = fxquant.convert(calibrated(model, x := images(1, 15), target="qnn"))
    with pytest.raises(fxquant.ExportError, match="no whole size"):
        fxquant.lower(converted, x)


def between(function):
    layers = {"first": nn.Conv2d(3, 4, 1), "second": nn.Conv2d(4, 4, 3, padding=1)}
    model = Net(lambda m, x: m.second(function(m.first(x).relu())), **layers)
    return fxquant.convert(calibrated(model, x := images(2), target="qnn")), x


MISCOMPUTED = {
    "fill": lambda y: F.pad(y, (1, 1, 1, 1), value=-3.0),
    "overhang": lambda y: F.avg_pool2d(y, 3, 2, ceil_mode=True),
    "padded overhang": lambda y: F.avg_pool2d(y, 3, 2, 1, True, count_include_pad=False),
    "counted padding": lambda y: F.avg_pool2d(y, (3, 5), (2, 4), 1, True),
    "gathers": lambda y: F.interpolate(y.flatten(2), None, 2, "linear").unflatten(2, (16, 8)),
    "group norm": lambda y: F.group_norm(y, 2, torch.arange(1.0, 5.0), torch.arange(4.0)),
}


@pytest.mark.filterwarnings("ignore:The runtime computes 1 .* avg_pool")
@pytest.mark.parametrize("name", MISCOMPUTED)
def test_what_the_htp_would_get_wrong_is_respelled(name):
    converted, x = between(MISCOMPUTED[name])
    assert sqnr(converted(x), fxquant.lower(converted, x)(x)) > 30


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_pixels_may_come_as_bytes(axes):
    model = Net(lambda m, x: m.conv(x.permute(axes).float() / 255), conv=nn.Conv2d(3, 4, 1))
    x = torch.randint(256, (1, 3, 8, 3), dtype=torch.uint8)
    converted = fxquant.convert(calibrated(model, x, target="qnn"))
    assert sqnr(converted(x), fxquant.lower(converted, x)(x)) > 30


def test_an_op_that_the_htp_gets_wrong_is_named_with_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr("fxquant.backends.onnx.htp._correct_overhang", lambda pool: None)
    converted, x = between(pool := MISCOMPUTED["overhang"])
    line = rf"CPU at AveragePool at \S*test_qnn.py:{pool.__code__.co_firstlineno}"
    with pytest.raises(fxquant.ExportError, match=line):
        fxquant.export(converted, tmp_path / "m.onnx", x, integer_io=True, channels_last=True)


def test_the_error_of_float16_is_allowed_for_with_a_warning():
    model = nn.Sequential(nn.Linear(64, 70), nn.GELU(), nn.Linear(70, 10))
    x, config = torch.randn(12, 64), fxquant.Config(activation_bits=None)
    converted = fxquant.convert(calibrated(model, x, target="qnn", config=config))
    with pytest.warns(UserWarning, match="2% was allowed"):
        assert sqnr(converted(x), fxquant.lower(converted, x)(x)) > 40
