"""Ctrl-C, raised at the moments at which Python would: as a function starts, or a C call ends."""

import copy
import random
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from rich.console import Console
from support.checks import Net, calibrated, stay_python
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxquant
from fxquant.analysis.batches import with_progress
from fxquant.util import torch_private

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
BLOCKS = ("__enter__", "__exit__")
# Python itself swallows an interrupt that lands in a finalizer.
pytestmark = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore:None of the inputs"
)


def in_python(net, x):
    stay_python()
    y = net.norm(net.a(x))
    return checkpoint(lambda t: F.linear(t, net.a.weight), y, use_reentrant=True)


def network():
    torch.manual_seed(0)
    inner = Net(in_python, a=nn.Linear(8, 8), norm=nn.BatchNorm1d(8).eval())
    return nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), inner)


def interrupted(call, at=None):
    """Interrupts the call at the nth time that it is at some place. Without one, lists them."""
    places, counts, blocks = [], {}, []

    def profile(frame, event, _):
        is_block = frame.f_code.co_name in BLOCKS
        if event == "return" and blocks and blocks[-1] is frame:
            blocks.pop()
        elif event == "call" and is_block:
            blocks.append(frame)
        if event in ("call", "c_return"):
            owner = blocks[-1].f_back if blocks else frame
            place = frame.f_code, frame.f_lasti, owner.f_code, owner.f_lasti, bool(blocks)
            counts[place] = counts.get(place, 0) + 1
            places.append((place, counts[place]))
            if places[-1] == at:
                blocks.clear()
                raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt as interrupt:
        return interrupt  # which keeps its frames alive, as an interactive session does
    finally:
        sys.setprofile(None)
    return None if at else places


def moments(call, count):
    """A sample of the places in a call: half inside ``with`` statements' own code."""
    call()
    last = dict(interrupted(call))
    places = [(place, n) for place, times in last.items() for n in sorted({1, times})]
    kinds = [[each for each in places if each[0][-1] is inside] for inside in (True, False)]
    return [p for kind in kinds for p in random.Random(0).sample(kind, min(count // 2, len(kind)))]


def process():
    return {
        "autograd": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "modes": torch_private.function_modes(),
        "checkpointing": [vars(o).get(name) for o, name in torch_private.checkpoint_entries()],
        "filters": list(warnings.filters),
        "generators": (torch.get_rng_state().tolist(), random.getstate()),
        "next number": next_number(),
        "modules": dict(vars(nn.Module)),
        "debugger": sys.gettrace(),
    }


def next_number():
    with torch.random.fork_rng([]):
        return torch.rand(1).item()


def picture(model):
    modules = [(type(m), m.training, sorted(vars(m))) for m in model.modules()]
    return modules, {key: value.tolist() for key, value in model.state_dict().items()}


def assert_harmless(make, call, count, outcomes):
    """``outcomes`` are the pictures that the model may show afterwards."""
    spare = iter([make(), make()])
    hits = 0
    for moment in moments(lambda: call(next(spare)), count):
        model = make()
        before = process()
        interrupt = interrupted(lambda model=model: call(model), moment)
        hits += interrupt is not None
        assert process() == before and picture(model) in outcomes, moment
        yield model
        del interrupt
        assert process() == before, moment
    assert hits > count // 3


@pytest.fixture(params=["alone", "beside a thread"])
def company(request, monkeypatch):
    with ThreadPoolExecutor(1) as pool:
        if request.param == "alone":
            monkeypatch.setattr(threading, "active_count", lambda: 1)
        else:
            pool.submit(int).result()
        yield


@pytest.fixture(scope="module")
def ready():
    return calibrated(network(), X, config=fxquant.Config(learn_ranges=True))


def test_in_auto_prepare(company, count=10):
    list(
        assert_harmless(network, lambda m: fxquant.auto_prepare(m, X), count, [picture(network())])
    )


def test_in_place_the_model_is_prepared_wholly_or_not_at_all(count=16):
    def prepare(model):
        return fxquant.auto_prepare(model, inplace=True)

    list(
        assert_harmless(network, prepare, count, [picture(network()), picture(prepare(network()))])
    )


def test_in_calibrate(ready, count=20):
    def make():
        model = copy.deepcopy(ready).train()
        model[2].norm.eval()
        return model

    def calibrate(model):
        fxquant.calibrate(model, [2 * X], method="minmax")

    calibrate(done := make())
    answers = [each.eval()(X).tolist() for each in (make(), copy.deepcopy(done))]
    for model in assert_harmless(make, calibrate, count, [picture(make()), picture(done)]):
        assert model.eval()(X).tolist() in answers


def test_in_refine(ready, count=30):
    def make():
        return copy.deepcopy(ready)

    def refine(model):
        fxquant.refine(model, [X, X / 2])

    refine(done := make())
    for _ in assert_harmless(make, refine, count, [picture(make()), picture(done)]):
        # An interrupt inside Thread.start leaves one that nothing could join, but that soon ends.
        for thread in (t for t in threading.enumerate() if t.name == "fxquant" and t.is_alive()):
            thread.join(5)
            assert not thread.is_alive()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_has_no_thread_that_an_interrupt_could_strand(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(Console, "is_terminal", is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    before = set(threading.enumerate())
    assert [set(threading.enumerate()) - before for _ in with_progress("ab", "Work")] == [set()] * 2
    assert ("Work" in capsys.readouterr().err) == is_terminal


def test_in_convert(ready, count=20):
    list(assert_harmless(lambda: ready, fxquant.convert, count, [picture(ready)]))


@pytest.mark.parametrize("finish", [lambda model: model, fxquant.convert])
def test_in_a_call(ready, finish, count=60):
    model = finish(ready)
    wanted = model(x := X.clone().requires_grad_())
    for _ in assert_harmless(lambda: model, lambda m: m(x), count, [picture(model)]):
        assert model(x).equal(wanted)


def test_in_a_call_that_needs_a_new_graph(ready, count=12):
    def make():
        model = copy.deepcopy(ready)
        model[1].p = 0.2
        return model

    x = X.clone().requires_grad_()
    for model in assert_harmless(make, lambda m: m(x), count, [picture(ready)]):
        assert model(x).equal(ready(x))


def test_a_debugger_or_coverage_tool_sees_the_run_and_changes_nothing():
    def watch(frame, event, _):
        seen[frame.f_code] = list(frame.f_locals)
        return watch if frame.f_code is in_python.__code__ else None

    seen, earlier = {}, sys.gettrace()
    plain = calibrated(network(), X, example=True)
    sys.settrace(watch)
    try:
        watched = calibrated(network(), X, example=True)
        assert sys.gettrace() is watch
    finally:
        sys.settrace(earlier)
    assert in_python.__code__ in seen
    assert watched.print_readable(False) == plain.print_readable(False)
    assert watched(X).equal(plain(X))
