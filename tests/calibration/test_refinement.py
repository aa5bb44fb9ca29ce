import copy
import gc
import itertools
import threading
import weakref

import pytest
import torch
from support.checks import Net, calibrated, sqnr
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxquant
from fxquant.calibration import lockstep, replay, schedule
from fxquant.layers.weighted import Layer

WIDTH = 16
NARROW = fxquant.Config(weight_bits=3, activation_bits=None)
_generator = torch.Generator().manual_seed(0)
# Inputs near a subspace, so that columns can make up for each other.
_MIXING = torch.randn(4, WIDTH, generator=_generator)
X = torch.randn(384, 4, generator=_generator) @ _MIXING
BATCHES, HELD_OUT = list(X[:256].split(128)), X[256:]


def plain(self, x):
    for layer in self.layers:
        x = x + layer(x).tanh()
    return x


def with_breaks(self, x):
    for layer in self.layers:
        x = x + torch.from_numpy(layer(x).detach().numpy().copy()).tanh()
    return x


def twice(self, x):
    return plain(self, x) + plain(self, x.flip(0)).flip(0)


def stack(function=plain, depth=3):
    torch.manual_seed(0)
    return Net(function, layers=nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))).eval()


def prepare(model, in_python=False):
    config = fxquant.Config(3, None, keep_python=[Net]) if in_python else NARROW
    return calibrated(model, *BATCHES, config=config)


def state_of(prepared):
    return copy.deepcopy(prepared.state_dict())


def assert_same(one, other):
    assert one.keys() == other.keys()
    assert [key for key in one if not torch.allclose(one[key], other[key], atol=1e-5)] == []


def refined_state(model, in_python=False, **options):
    fxquant.refine(prepared := prepare(model, in_python), BATCHES, **options)
    return state_of(prepared)


@torch.no_grad()
def gain_of_refining(model, **options):
    prepared = prepare(model)
    before = sqnr(model(HELD_OUT), prepared(HELD_OUT))
    fxquant.refine(prepared, BATCHES, **options)
    return sqnr(model(HELD_OUT), prepared(HELD_OUT)) - before


@pytest.fixture
def layer_calls(monkeypatch):
    calls, run = [], Layer.run
    monkeypatch.setattr(Layer, "run", lambda *args: calls.append(None) or run(*args))
    return calls


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert [thread for thread in threading.enumerate() if thread.name == "fxquant"] == []


@pytest.mark.parametrize("depth", [2, 12])
@pytest.mark.parametrize(
    ("function", "in_python"), [(plain, False), (plain, True), (with_breaks, False)]
)
def test_each_layer_runs_three_times_for_each_batch(function, in_python, depth, layer_calls):
    prepared = prepare(stack(function, depth), in_python)
    layer_calls.clear()
    fxquant.refine(prepared, BATCHES)
    assert len(layer_calls) == 3 * len(BATCHES) * depth
    assert sum(key.endswith("offsets") for key in prepared.state_dict()) == depth


@pytest.mark.parametrize(("function", "options"), [(plain, {"max_memory": 0}), (twice, {})])
def test_whole_forwards_are_linear_in_the_depth_too(function, options, layer_calls, monkeypatch):
    monkeypatch.setattr(replay, "_PASSES", 2)
    counts = []
    for depth in (2, 8):
        prepared = prepare(stack(function, depth))
        layer_calls.clear()
        fxquant.refine(prepared, BATCHES, **options)
        counts.append(len(layer_calls))
    assert counts[1] == 4 * counts[0]
    assert gain_of_refining(stack(function, 8), **options) > 3


@pytest.mark.parametrize("in_python", [False, True])
def test_cached_activations_give_what_whole_forwards_give(in_python):
    cached = refined_state(stack(), in_python)
    assert_same(cached, refined_state(stack(), in_python, max_memory=0))
    assert gain_of_refining(stack()) > 3


def test_a_group_does_not_make_up_for_errors_that_are_yet_to_change(monkeypatch):
    monkeypatch.setattr(replay, "_PASSES", 1)
    prepared = prepare(stack())
    spoilt = copy.deepcopy(prepared)
    for name in ("layers.0", "layers.1"):
        spoilt.fxquant.weight_quantizer(name).set_correction(torch.ones(WIDTH))
    for each in (prepared, spoilt):
        fxquant.refine(each, BATCHES, max_memory=0)
    assert_same(state_of(prepared), state_of(spoilt))


def test_a_group_ends_at_the_memory_limit():
    sizes = dict.fromkeys(range(48), 1 << 30)
    assert {len(group) for group in replay.grouped(list(sizes), sizes, 2 << 30)} == {2}
    assert {len(group) for group in replay.grouped(list(sizes), sizes, 9 << 30)} == {4}


@pytest.mark.parametrize(("megabytes", "most_alive"), [(5, 4), (3, 1)])
def test_activations_are_cached_only_within_max_memory(megabytes, most_alive):
    alive, counts = weakref.WeakSet(), []

    def forward(model, x):
        skipped = torch.zeros(1 << 18)  # a megabyte that no layer reads, in each of four forwards
        alive.add(skipped)
        counts.append(len(alive))
        model(x)

    fxquant.refine(prepare(stack()), BATCHES, forward, max_memory=megabytes << 20)
    assert max(counts) == most_alive


def test_many_batches_take_no_threads_and_all_count(monkeypatch):
    wanted = refined_state(stack())
    monkeypatch.setattr(schedule, "_MOST_BATCHES", 1)
    threads, prepared = set(), prepare(stack())
    fxquant.refine(prepared, BATCHES, lambda m, x: (threads.add(threading.get_ident()), m(x)))
    assert threads == {threading.get_ident()}
    assert_same(wanted, state_of(prepared))


@pytest.mark.parametrize("max_memory", [0, 1 << 30])
def test_max_batches(max_memory):
    more = [*BATCHES, torch.full_like(X, torch.nan)]
    fxquant.refine(prepared := prepare(stack()), more, max_batches=2, max_memory=max_memory)
    assert_same(refined_state(stack()), state_of(prepared))


def test_a_loader_may_fill_one_tensor_and_a_forward_may_write_to_it():
    class Loader:
        def __iter__(self):
            buffer = torch.empty_like(BATCHES[0])
            return (buffer.copy_(2 * batch) for batch in BATCHES)

    fxquant.refine(prepared := prepare(stack()), Loader(), lambda model, x: model(x.div_(2)))
    assert_same(refined_state(stack()), state_of(prepared))


def test_layers_that_batches_skip_get_all_that_reach_them():
    def forward(model, batch):
        x, chosen = batch
        for index in chosen:
            x = model.layers[index](x)

    batches = [(BATCHES[0], (0, 3)), (BATCHES[1], (0, 2, 3)), (HELD_OUT, (0, 1, 2, 3))]
    cached, replayed = prepare(stack(depth=4)), prepare(stack(depth=4))
    fxquant.refine(cached, batches, forward)
    fxquant.refine(replayed, batches, forward, max_memory=0)
    assert_same(state_of(cached), state_of(replayed))
    assert sum(key.endswith("offsets") for key in cached.state_dict()) == 4


def test_noise_is_the_same_in_float_and_quantized_and_no_generator_moves():
    prepared, before = prepare(stack()), torch.get_rng_state()
    fxquant.refine(prepared, BATCHES, lambda model, x: model(x + torch.randn(128, 4) @ _MIXING))
    assert torch.get_rng_state().equal(before)
    assert sqnr(stack()(HELD_OUT), prepared(HELD_OUT)) > sqnr(
        stack()(HELD_OUT), prepare(stack())(HELD_OUT)
    )


@pytest.mark.parametrize("block", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes_hold_in_each_forward(block):
    def modes():
        return torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")

    seen, prepared = set(), prepare(model := stack())
    before = sqnr(model(HELD_OUT), prepared(HELD_OUT))
    with block():
        fxquant.refine(prepared, BATCHES, lambda model, x: (seen.add(modes()), model(x)))
        assert seen == {modes()}
    assert sqnr(model(HELD_OUT), prepared(HELD_OUT)) > before + 3


def stashing(self, x):
    self.kept = x
    return self.layers[2](self.layers[1](self.layers[0](x)) + self.kept)


_LOCK = threading.Lock()


def locking(self, x):
    with _LOCK:
        return plain(self, x)


@pytest.mark.parametrize(
    ("function", "cause"), [(stashing, "layers.2 gets another input"), (locking, "stood still")]
)
def test_forwards_that_disturb_each_other_run_whole(function, cause, monkeypatch):
    if function is locking:
        monkeypatch.setattr(lockstep, "_LEAST_PATIENCE", 1.0)
    with pytest.warns(fxquant.FallbackWarning, match=cause):
        found = refined_state(stack(function), in_python=True)
    assert_same(found, refined_state(stack(function), in_python=True, max_memory=0))


def test_a_forward_that_refuses_to_be_entered_again_runs_whole():
    open_calls = []

    def forward(model, x):
        if open_calls:
            raise RuntimeError("busy")
        open_calls.append(x)
        model(x)
        open_calls.pop()

    with pytest.warns(fxquant.FallbackWarning, match="batch 0 fails .*busy"):
        fxquant.refine(prepared := prepare(stack()), BATCHES, forward)
    assert_same(refined_state(stack()), state_of(prepared))


def test_a_forward_with_threads_of_its_own_runs_whole():
    def forward(model, x):
        (thread := threading.Thread(target=model, args=(x,))).start()
        thread.join()

    fxquant.refine(prepared := prepare(stack()), BATCHES, forward)
    assert_same(refined_state(stack()), state_of(prepared))


def test_what_a_forward_sets_for_a_block_is_put_back():
    def forward(model, x):
        earlier, model.stage = model.stage, "inside"
        with sdpa_kernel(SDPBackend.MATH):
            x = model.layers[0](x)
        model.stage = earlier
        model.layers[1](x)

    prepared = prepare(stack())
    prepared.stage = "outside"
    fxquant.refine(prepared, BATCHES, forward)
    assert prepared.stage == "outside" and torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize("was_refined", [False, True])
@pytest.mark.parametrize("where", ["forward", "fit"])
def test_an_interrupt_leaves_the_model_as_it_was(where, was_refined, monkeypatch):
    prepared = prepare(stack(), in_python=True).train()
    if was_refined:
        fxquant.refine(prepared, [HELD_OUT])
    before, calls = state_of(prepared), itertools.count()

    def interrupting(function, when):
        def call(*args):
            if next(calls) == when:
                raise KeyboardInterrupt
            return function(*args)

        return call

    if where == "fit":
        monkeypatch.setattr(
            lockstep.Lockstep, "moments", interrupting(lockstep.Lockstep.moments, 2)
        )
    else:
        monkeypatch.setattr(Layer, "run", interrupting(Layer.run, 11))
    with pytest.raises(KeyboardInterrupt):
        fxquant.refine(prepared, BATCHES)
    assert_same(before, state_of(prepared))
    assert prepared.training and prepared.fxquant.switches.on_layer is None


def test_nan_names_the_layer_and_leaves_the_model_as_it_was():
    def forward(model, x):
        model.layers[1](model.layers[0](x) * torch.nan)

    before = state_of(prepared := prepare(stack()))
    with pytest.raises(fxquant.CalibrationError, match=r"layers\.1 saw NaN"):
        fxquant.refine(prepared, BATCHES, forward)
    assert_same(before, state_of(prepared))


def test_no_activation_outlives_the_call():
    alive, prepared = weakref.WeakSet(), prepare(stack())
    gc.disable()
    try:
        fxquant.refine(prepared, BATCHES, lambda model, x: (alive.add(x), model(x)))
        assert not alive
    finally:
        gc.enable()


def test_a_terminal_shows_progress(monkeypatch, capsys):
    prepared = prepare(stack())
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    fxquant.refine(prepared, BATCHES)
    assert "100%" in capsys.readouterr().err.rpartition("Refining")[2]


@pytest.mark.parametrize("max_memory", [-1, None, "4 GB", float("nan")])
def test_max_memory_is_a_number_of_bytes(max_memory):
    with pytest.raises(fxquant.CalibrationError, match=r"max_memory is .* number of bytes"):
        fxquant.refine(prepare(stack()), BATCHES, max_memory=max_memory)
