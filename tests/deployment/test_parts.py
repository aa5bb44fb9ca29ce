"""A part or a method of a converted model, with the scales that it has in the whole."""

import pickle

import onnxruntime
import pytest
import torch
from support.checks import sqnr
from torch import nn

import fxquant

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.AccuracyWarning")
X = torch.randn(8, 4, 8, 8, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(4, 4, 3, 1, 1), nn.BatchNorm2d(4), nn.SiLU()

    def forward(self, x):
        return x + self.act(self.norm(self.conv(x)))


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(Block(), nn.Conv2d(4, 4, 2, 2), nn.BatchNorm2d(4), nn.ReLU())
        self.decoder = nn.Sequential(Block(), nn.Conv2d(4, 4, 1))
        self.left, self.right = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)

    def encode(self, image):
        y = self.encoder(image)
        return y + self.left(y)

    def decode(self, code):
        return self.decoder(code * 4 + self.right(code))

    def forward(self, x):
        return self.decode(self.encode(x))

    def predict(self, image):
        return self(image).mean((2, 3))


def converted(model, forward=None, x=X, **options):
    prepared = fxquant.auto_prepare(model.eval(), **options)
    fxquant.calibrate(prepared, [x], forward)
    return fxquant.convert(prepared)


def exported(module, file, example, **options):
    fxquant.export(module, file, example, **options)
    session = onnxruntime.InferenceSession(file)
    (name,) = (value.name for value in session.get_inputs())
    return name, lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])


def test_methods_have_the_scales_of_the_whole_whatever_the_example(tmp_path):
    """At 4 bits any other scale would show. The examples are zeros, so none comes from them."""
    model = converted(Codec(), config=fxquant.Config(activation_bits=4))
    first, encode = exported(model, tmp_path / "e.onnx", X * 0, method="encode")
    second, decode = exported(model, tmp_path / "d.onnx", encode(X) * 0, method="decode")
    assert (first, second) == ("image", "code")
    assert sqnr(model(X), decode(encode(X))) > 40


def test_a_lowered_part_has_them_too_and_can_be_stored():
    model = converted(
        nn.Sequential(Codec().encoder, Block(), nn.Conv2d(4, 4, 1)),
        config=fxquant.Config(activation_bits=4),
    )
    y = X
    for part in model:
        y = pickle.loads(pickle.dumps(fxquant.lower(part, y * 0)))(y)
    assert sqnr(model(X), y) > 40


def test_smoothed_linear_layers_keep_their_factors(tmp_path):
    x = torch.randn(64, 16) * torch.logspace(-1, 2, 16)
    halves = (
        nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16), nn.Tanh()) for _ in "ab"
    )
    model = converted(nn.Sequential(*halves), x=x)
    first, second = (exported(part, tmp_path / "m.onnx", x * 0)[1] for part in model)
    assert sqnr(model(x), second(first(x))) > 50


def test_a_method_may_call_the_forward(tmp_path):
    model = converted(Codec())
    name, predict = exported(model, tmp_path / "m.onnx", X, method="predict")
    assert name == "image" and sqnr(model.predict(X), predict(X)) > 35


def test_what_cannot_be_taken_out_is_refused(tmp_path):
    model = converted(Codec())
    with pytest.raises(fxquant.ModelError, match=r"no method 'decod'.*decode"):
        fxquant.export(model, tmp_path / "m.onnx", X, method="decod")
    with pytest.raises(fxquant.ExportError, match="holds the whole model"):
        fxquant.export(model.encoder, tmp_path / "m.pt", X)
    with pytest.raises(fxquant.ModelError, match="new module around parts"):
        fxquant.export(model.encoder[:2], tmp_path / "m.onnx", X)


def test_a_layer_that_calibration_never_ran_is_not_passed_off_as_integer(tmp_path):
    model = Codec()
    model.spare = nn.Sequential(nn.Conv2d(4, 4, 1))
    with pytest.raises(fxquant.ExportError, match=r"spare.*calibrat"):
        fxquant.export(converted(model).spare, tmp_path / "m.onnx", X)


@pytest.mark.filterwarnings("ignore:The runtime computes")
@pytest.mark.parametrize("index", [0, 2])
def test_a_layer_leaves_its_neighbours_factors_behind(index):
    layers = nn.Conv2d(4, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1)
    layers[0].weight.data *= torch.logspace(-1, 1, 4).view(4, 1, 1, 1)
    model = converted(nn.Sequential(*layers), config=fxquant.Config(per_channel=False))
    x = nn.Sequential(*layers[:index])(X).detach()
    assert sqnr(layers[index](x), fxquant.lower(model[index], x)(x)) > 25


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return (x + self.conv(x)).relu()


def test_a_block_leaves_the_factors_of_its_residual_stream_behind():
    layers = nn.Conv2d(4, 4, 1), Residual(), nn.Conv2d(4, 4, 1)
    with torch.no_grad():
        for tensor in (*layers[0].parameters(), *layers[1].parameters()):
            tensor[0] *= 100
        for reader in (layers[1].conv, layers[2]):
            reader.weight[:, 0] /= 100
    model, x = converted(nn.Sequential(*layers)), layers[0](X).detach()
    assert sqnr(layers[1](x)[:, 1:], fxquant.lower(model[1], x)(x)[:, 1:]) > 25


@pytest.mark.filterwarnings("ignore:The runtime computes")
def test_a_relu_after_a_part_stays_outside_it():
    body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 1))
    model, x = nn.Sequential(body, nn.ReLU(), nn.Conv2d(4, 2, 1)), torch.randn(2, 3, 8, 8)
    fxquant.calibrate(prepared := fxquant.auto_prepare(model), [x])
    assert sqnr(body(x), fxquant.lower(fxquant.convert(prepared)[0], x)(x)) > 25


class Stepping(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.h = nn.Linear(6, 6), nn.Buffer(torch.zeros(2, 6))

    def step(self, x):
        self.h = (self.h * 0.5 + self.fc(x)).detach()
        return self.h

    def forward(self, x):
        return self.step(x)


def test_a_lowered_method_starts_from_the_models_state_which_can_be_set():
    model, x = Stepping(), torch.randn(2, 6)
    fxquant.calibrate(prepared := fxquant.auto_prepare(model, copy=True), [x])
    (converted := fxquant.convert(prepared)).h.zero_()
    lowered, wanted = fxquant.lower(converted, x, method="step"), model(x)
    assert sqnr(wanted, lowered(x)) > 25 > sqnr(wanted, lowered(x))
    lowered.h = torch.zeros(2, 6)
    assert sqnr(wanted, lowered(x)) > 25 and sqnr(wanted, lowered.get_buffer("h")) > 25
