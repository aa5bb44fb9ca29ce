"""Any name that torch allows for a layer works."""

import gc
import pickle
import weakref
from collections import OrderedDict

import pytest
import torch
from support.checks import Small, calibrated, rows, sqnr, stay_python
from torch import nn

import fxquant

NAMES = [
    "in",
    "None",
    "self",
    'a"b',
    "a'b",
    "a\\b",
    "a\nb",
    "a[0]",
    "a*",
    "a:1",
    "a b",
    "µ",
    "٣",
    "²",
]


class Branching(nn.Linear):
    def forward(self, x):
        stay_python()
        return super().forward(x)


def named(name, layer=nn.Linear):
    inner = nn.Sequential(OrderedDict([(name, nn.Linear(4, 4))]))
    return nn.Sequential(OrderedDict([(name, layer(4, 4)), ("act", nn.ReLU()), ("a0", inner)]))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("layer", [nn.Linear, Branching])
def test_it_runs_converts_and_is_stored(name, layer, tmp_path):
    model, x = named(name, layer).eval(), torch.randn(8, 4)
    prepared = pickle.loads(pickle.dumps(calibrated(model, x, example=True, target="x86")))
    with fxquant.disabled(prepared):
        assert torch.equal(model(x), prepared(x))
    assert rows(prepared)[name]["weight_bits"] == 8
    assert len(fxquant.inspect(prepared).summary["python_forwards"]) == (layer is Branching)
    fxquant.export(converted := fxquant.convert(prepared), tmp_path / "m.pt", x)
    lowered = fxquant.lower(fxquant.load(tmp_path / "m.pt", named(name, layer)), x)
    assert 25 < sqnr(model(x), converted(x)) < 80 and sqnr(converted(-x), lowered(-x)) > 35


@pytest.mark.parametrize("name", NAMES)
def test_a_selector_that_is_a_layers_name_selects_that_layer_alone(name):
    found = rows(named(name), config=fxquant.Config(keep_float=[name]))
    assert [n for n, row in found.items() if row["weight"] and not row["weight_bits"]] == [name]


def test_the_one_name_that_we_need_is_refused_at_any_depth():
    with pytest.raises(fxquant.ModelError, match=r"0\.fxquant has a name that fxquant needs"):
        fxquant.auto_prepare(nn.Sequential(named("fxquant")))


def test_nothing_keeps_a_models_class_alive():
    model = type("Local", (Small,), {})()
    model.head = type("Inner", (Branching,), {})(8, 4)
    fxquant.convert(calibrated(model, torch.randn(2, 3, 8, 8), example=True))
    references = weakref.ref(type(model)), weakref.ref(type(model.head))
    del model
    gc.collect(), gc.collect()
    assert [reference() for reference in references] == [None, None]
