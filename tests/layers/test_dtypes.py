"""Only real floats are rounded."""

import pytest
import torch
import torch.nn.functional as F
from support.checks import Net, calibrated, rows, sqnr, stay_python
from torch import nn

import fxquant

X = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("error:Casting complex", "ignore:.*parts saw no data")


def spectrum(net, x):
    return torch.fft.fft(net.a(x))


FORWARDS = {
    "layer": lambda n, x: n.mix(spectrum(n, x)),
    "convolution": lambda n, x: n.conv(spectrum(n, x).view(-1, 4, 4)).flatten(1),
    "computed weight": lambda n, x: F.linear(spectrum(n, x), torch.view_as_complex(n.pairs)),
    "product": lambda n, x: spectrum(n, x) @ n.mix.weight,
    "cast weight": lambda n, x: F.linear(y := spectrum(n, x), n.c.weight.to(y.dtype)),
    "mask": lambda n, x: spectrum(n, x) * n.c(x).sigmoid(),
    "sum": lambda n, x: torch.cat([spectrum(n, x) + n.c(x), n.c(x)]),
    "integer table": lambda n, x: F.embedding(x.argmax(1), n.table) % 7 + n.a(x),
}


@pytest.mark.parametrize("way", ["example", "no example", "branch", "Python"])
@pytest.mark.parametrize("name", FORWARDS)
def test_complex_and_integer_tensors_stay_whole(name, way):
    branches = way in ("branch", "Python")

    def forward(net, x):
        y = FORWARDS[name](net, x)
        if way == "Python":
            stay_python()
        return net.b(y.imag if y.is_complex() else y) if branches else (y, net.b(y.abs()))

    model = Net(
        forward,
        **{name: nn.Linear(16, 16) for name in "abc"},
        mix=nn.Linear(16, 16, dtype=torch.cfloat),
        conv=nn.Conv1d(4, 4, 1, dtype=torch.cfloat),
        pairs=nn.Parameter(torch.randn(16, 16, 2)),
    ).eval()
    model.register_buffer("table", torch.randint(1 << 40, (16, 16)))
    prepared = calibrated(model, X, example=way == "example")
    assert bool(fxquant.inspect(prepared).summary["python_forwards"]) == (way == "Python")
    wanted = model(X)
    for result in (prepared(X), fxquant.convert(prepared)(X), prepared.train()(X)):
        pairs = [(wanted, result)] if branches else zip(wanted, result, strict=True)
        assert all((a - b).norm() < 0.05 * a.norm() for a, b in pairs)


def test_the_report_says_why_a_complex_layer_is_float():
    model = Net(FORWARDS["layer"], a=nn.Linear(16, 16), mix=nn.Linear(16, 4, dtype=torch.cfloat))
    row = rows(model)["mix"]
    assert row["status"] == "float" and "complex" in row["reason"]
    assert 25 < fxquant.compare(calibrated(model, X), [X]).output_db < 100


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bool])
@pytest.mark.parametrize("keep_python", [[], ["", "0"]])
@pytest.mark.parametrize("layer", [nn.Linear(16, 4), nn.Conv1d(8, 4, 1)])
def test_integer_input_is_refused_as_the_float_model_refuses_it(layer, keep_python, dtype):
    model, x = nn.Sequential(layer, nn.ReLU()), torch.rand(8, 8, 16) * 3
    prepared = calibrated(model, x, config=fxquant.Config(keep_python=keep_python))
    for each in (model, prepared, fxquant.convert(prepared)):
        with pytest.raises(RuntimeError):
            each(x.to(dtype))


def test_a_model_that_casts_its_own_input_takes_bytes():
    model = Net(lambda net, x: net.a(x / 255), a=nn.Linear(16, 4))
    x = torch.randint(256, (64, 16), dtype=torch.uint8)
    assert sqnr(model(x), fxquant.convert(calibrated(model, x))(x)) > 30
