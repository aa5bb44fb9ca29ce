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
