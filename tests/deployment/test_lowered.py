"""A lowered model, used as any module is."""

import copy
import gc
import io
import logging
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.checks import Net, calibrated, skip_unless_installed, sqnr
from torch import nn

import fxquant
from fxquant.deployment.exporters import quiet

X = torch.randn(32, 8, generator=torch.Generator().manual_seed(0))
ALL = ["onnxruntime", "openvino", "xnnpack", "x86", "reference"]


def converted(target, function=lambda m, x: m.b(m.a(x).relu()), **attributes):
    skip_unless_installed(target)
    model = Net(function, a=nn.Linear(8, 8), b=nn.Linear(8, 4), **attributes)
    model.register_buffer("h", torch.zeros(32, 8))
    return fxquant.convert(calibrated(model.eval(), X, target=target))


def stream(m, x):
    m.h.copy_((y := torch.tanh(m.a(x) + m.h)).detach())
    return m.b(y)


@pytest.mark.parametrize("target", ["onnxruntime", "x86", "reference"])
def test_state_is_carried_and_the_users_stays(target):
    model = converted(target, stream)
    before, lowered = model.h.clone(), fxquant.lower(model, X)
    got = [lowered(x) for x in (X, -X, X)]
    assert model.h.equal(before)
    assert sqnr([model(x) for x in (X, -X, X)], got) > 35


def test_state_in_an_attribute_is_kept_by_x86_and_refused_elsewhere():
    def remember(m, x):
        m.last, earlier = (y := m.a(x)).detach(), m.last
        return m.b(y + earlier)

    lowered = fxquant.lower(model := converted("x86", remember, last=0), X)
    assert sqnr([model(X), model(-X)], [lowered(X), lowered(-X)]) > 35
    with pytest.raises(fxquant.ExportError, match="state that changes"):
        fxquant.lower(converted("reference", remember, last=0), X)


def test_a_python_number_is_computed_by_x86_and_refused_elsewhere():
    def best(m, x):
        return {"y": (y := m.a(x)), "best": y.max().item()}

    output = fxquant.lower(converted("x86", best), X)(X / 10)
    assert output["best"] == output["y"].max()
    with pytest.raises(fxquant.ExportError, match="Python float"):
        fxquant.lower(converted("reference", best), X)


class Cache:
    __slots__ = ("layers", "length")


def test_a_returned_cache_is_this_calls():
    def decode(m, x):
        cache = Cache()
        cache.layers, cache.length = [types.SimpleNamespace(keys=m.a(x))], int(x.shape[0])
        return m.b(cache.layers[0].keys), cache

    lowered = fxquant.lower(model := converted("reference", decode), X)
    caches = [lowered(x)[1] for x in (-X, X / 2, X[:3])]
    for cache, x in zip(caches, (-X, X / 2, X[:3]), strict=True):
        assert (
            cache.length == len(x) and sqnr(model(x)[1].layers[0].keys, cache.layers[0].keys) > 40
        )


def test_an_argument_that_has_changed_is_read_again():
    class Scaled(nn.Linear):
        def forward(self, x, options):
            return super().forward(x) * options.gain

    options = type("Options", (), {})()
    options.gain = 1
    model = fxquant.convert(calibrated(Scaled(8, 4), (X, options), target="reference"))
    first = (lowered := fxquant.lower(model, (X, options)))(X, options)
    options.gain = 2
    assert lowered(X, options).equal(2 * first)


def test_loading_takes_effect_and_spares_the_converted_model():
    model, other = converted("reference"), fxquant.lower(converted("reference"), X)
    before, outer = model(X), nn.Sequential(fxquant.lower(model, X))
    outer.load_state_dict(nn.Sequential(other).state_dict())
    assert outer(X).equal(other(X)) and model(X).equal(before)


def test_x86_loads_state_and_refuses_other_weights():
    torch.save(fxquant.lower(converted("x86", stream), X), file := io.BytesIO())
    lowered = copy.deepcopy(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    start, first = copy.deepcopy(lowered.state_dict()), lowered(X)
    lowered.load_state_dict(start)
    with pytest.raises(fxquant.CheckpointError, match="lower that again"):
        lowered.load_state_dict(converted("x86", stream).state_dict())
    assert lowered(X).equal(first)


def test_the_models_own_error_comes_through():
    layers, ids = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 2)), torch.arange(5)
    model = fxquant.convert(calibrated(layers, ids, target="reference"))
    with pytest.raises(IndexError, match="out of range"):
        fxquant.lower(model, ids)(ids + 1)


def process_state():
    handlers = [*logging.root.handlers, *logging.getLogger("torch").handlers, logging.lastResort]
    logs = logging.root.manager.disable, [(each, *each.filters) for each in handlers]
    return sys.stderr, gc.isenabled(), logs, [*warnings.filters], torch.compiler.is_compiling()


@pytest.mark.parametrize("target", ALL)
def test_a_thread_pool_may_bring_new_shapes(target):
    lowered = fxquant.lower(model := converted(target), X)
    inputs = [X, -X, X[:3], X[5:10]] * 100
    if target in ("openvino", "xnnpack"):  # slow to compile
        inputs = [X, -X] * 200
    wanted, before = [model(x) for x in inputs], process_state()
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lowered, inputs))
    assert sqnr(wanted, got) > 35 and process_state() == before


def test_exporting_mutes_only_its_own_thread(caplog):
    def speak(text):
        logging.getLogger("torch_like").warning(text)
        return sys.stderr

    with quiet(), ThreadPoolExecutor(1) as pool:
        inside = speak("exporter"), pool.submit(speak, "other").result()
    assert inside == (speak("after"),) * 2 and caplog.messages == ["other", "after"]


def test_x86_takes_packed_sequences():
    def forward(m, x):
        packed = nn.utils.rnn.pack_padded_sequence(m.fc(x), torch.tensor([5, 3]))
        return m.lstm(packed)[0].data

    model, x = Net(forward, fc=nn.Linear(8, 8), lstm=nn.LSTM(8, 4)), torch.randn(5, 2, 8)
    lowered = fxquant.lower(fxquant.convert(calibrated(model, x, target="x86")), x)
    assert sqnr(model(-x), lowered(-x)) > 20
