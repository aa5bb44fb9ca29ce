"""Drives a prepared model and its float twin through what users do, and checks the promises.

It is seeded, and quick. To try other sequences for as long as you like:

    FXQUANT_MACHINE_MINUTES=30 pytest tests/prepared/test_state_machine.py
"""

import contextlib
import copy
import io
import os
import random
import time
import warnings

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import stateful
from hypothesis import strategies as st
from prepared import changing_models as models
from support.checks import sqnr
from torch.overrides import TorchFunctionMode

import fxquant
from fxquant.util.values import tensors_in

CONFIGS = {
    "default": fxquant.Config(),
    "learned": fxquant.Config(learn_ranges=True),
    "weights only": fxquant.Config(activation_bits=None),
}
picks = st.integers(0, 30)  # an index into whatever there is to choose from
values = st.sampled_from(models.VALUES[::-1])


def pick(choices, index):
    return list(choices)[index % len(choices)]


def own_state(model):
    return {k: v for k, v in model.state_dict().items() if not k.startswith("fxquant.")}


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def copied(model, how=copy.deepcopy):
    """Torch copies a pruned weight only without its gradient history."""
    for module in model.modules():
        if "weight" in vars(module):
            module.weight = module.weight.detach()
    return how(model)


def behaviour(model, args, seed):
    """All that a call and its backward show and change."""
    torch.manual_seed(seed)
    models.LOG.clear()
    model.zero_grad()
    outputs = tensors_in(model(*args))
    if losses := [y.sin().mean() for y in outputs if y.requires_grad]:
        sum(losses).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"outputs": outputs, "gradients": gradients, "state": own_state(model)}, list(models.LOG)


@contextlib.contextmanager
def fallbacks():
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", fxquant.FallbackWarning)
        yield told


class FloatWeights(TorchFunctionMode):
    """Finds the parameters that reach a kernel as they are, unrounded."""

    def __init__(self, model):
        super().__init__()
        self.paths, self.found = {p: name for name, p in model.named_parameters()}, set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (F.linear, F.conv2d) and args[1] in self.paths:
            self.found.add(self.paths[args[1]])
        return func(*args, **(kwargs or {}))


class Machine(stateful.RuleBasedStateMachine):
    @stateful.initialize(
        kind=st.sampled_from(list(models.MODELS)),
        reads=st.lists(st.sampled_from(list(models.READS)), min_size=1, max_size=4, unique=True),
        config=st.sampled_from(list(CONFIGS)),
        with_example=st.booleans(),
        inplace=st.booleans(),
    )
    def prepare(self, kind, reads, config, with_example, inplace):
        models.reset_outer_state()
        torch.manual_seed(0)
        build, self.inputs = models.MODELS[kind]
        self.twin, self.reads, self.seed = build(models.Tuner(tuple(reads))), reads, 0
        self.options = {"config": CONFIGS[config], "example_inputs": None}
        if with_example:
            self.options["example_inputs"] = self.inputs(4)
        self.prepared = fxquant.auto_prepare(copied(self.twin), **self.options, inplace=inplace)
        self.converted, self.has_new_layers = None, False

    def teardown(self):
        models.reset_outer_state()

    def batch(self):
        self.seed += 1
        torch.manual_seed(self.seed)
        return self.inputs(4 + self.seed % 3)

    def both(self, path=""):
        return self.twin.get_submodule(path), self.prepared.get_submodule(path)

    def paths(self, *classes):
        return [p for p, m in self.twin.named_modules() if not classes or type(m) in classes]

    @contextlib.contextmanager
    def refusable(self):
        """After a change of layers, a clear error keeps the promises too."""
        try:
            yield
        except fxquant.Error:
            if not self.has_new_layers:
                raise

    @stateful.rule(training=st.booleans())
    def switch_mode(self, training):
        for model in self.both():
            model.train(training)

    @stateful.rule(where=picks, training=st.booleans())
    def switch_mode_of_a_part(self, where, training):
        for module in self.both(pick(self.paths(), where)):
            module.train(training)

    @stateful.precondition(lambda self: models.OUTER.keys() & self.reads)
    @stateful.rule(what=picks, value=values)
    def change_outer_state(self, what, value):
        models.OUTER[pick([name for name in self.reads if name in models.OUTER], what)](value)

    @stateful.precondition(lambda self: models.INNER.keys() & self.reads)
    @stateful.rule(what=picks, value=values)
    def change_attribute(self, what, value):
        name = pick([name for name in self.reads if name in models.INNER], what)
        for tuner in self.both(*self.paths(models.Tuner)):
            models.INNER[name](tuner, value)

    @stateful.rule(where=picks, kind=st.sampled_from(list(models.HOOKS)))
    def add_hook(self, where, kind):
        for module in self.both(pick(self.paths(), where)):
            vars(module).setdefault("handles", []).append(models.HOOKS[kind](module))

    def hooked(self):
        return [path for path, module in self.twin.named_modules() if vars(module).get("handles")]

    @stateful.precondition(hooked)
    @stateful.rule(where=picks)
    def remove_hook(self, where):
        for module in self.both(pick(self.hooked(), where)):
            module.handles.pop().remove()

    @stateful.rule(where=picks, how=picks)
    def edit_or_swap_layer(self, where, how):
        path = pick(self.paths(*models.EDITS), where)
        edits = models.EDITS[type(layer := self.twin.get_submodule(path))]
        if hasattr(layer, "weight_orig"):
            return
        hypothesis.note(f"# {path}: {pick(edits, how)}")
        for model in self.both():
            torch.manual_seed(0)
            if (new := pick(edits.values(), how)(model.get_submodule(path))) is not None:
                model.set_submodule(path, new)
        self.has_new_layers = True

    @stateful.rule(how=st.sampled_from([copy.deepcopy, pickled]))
    def duplicate(self, how):
        self.twin, self.prepared = (copied(model, how) for model in self.both())
        if self.converted is not None:
            self.converted = how(self.converted)

    @stateful.rule()
    def load_float_weights(self):
        torch.manual_seed(self.seed)
        names = dict(self.twin.named_parameters())
        state = {k: v * 0.9 if k in names else v.clone() for k, v in own_state(self.twin).items()}
        for model in self.both():
            model.load_state_dict(state)

    @stateful.rule()
    def resume_from_a_checkpoint(self):
        with self.refusable():
            resumed = fxquant.auto_prepare(copied(self.twin), **self.options, inplace=True)
            try:
                resumed.load_state_dict(self.prepared.state_dict())
            except fxquant.CheckpointError:
                return  # a hook or a flag has changed the graph, and with it the quantizers
            self.prepared = resumed

    @stateful.rule()
    def calibrate(self):
        calls, modes = [self.batch(), self.batch()], [m.training for m in self.twin.modules()]

        def forward(model, args):
            with torch.no_grad():
                self.twin.eval()(*args)  # some models have state
            return model(*args)

        with self.refusable():
            fxquant.calibrate(self.prepared, calls, forward)
        for module, mode in zip(self.twin.modules(), modes, strict=True):
            module.training = mode

    @stateful.rule()
    def train_a_step(self):
        args = self.batch()
        for model in self.both():
            behaviour(model.train(), args, self.seed)
        torch.optim.SGD(self.prepared.parameters(), 0.05).step()
        self.twin.load_state_dict(own_state(self.prepared))

    @stateful.rule(calibrates=st.booleans())
    def convert(self, calibrates):
        if calibrates:
            self.calibrate()
        self.converted = None
        with self.refusable(), contextlib.suppress(fxquant.NotCalibratedError), fallbacks() as told:
            simulated, converted = copied(self.prepared).eval(), fxquant.convert(self.prepared)
            self.simulated, self.converted = simulated, None if told else converted

    @stateful.rule()
    def the_report_lists_what_is_float(self):
        prepared = copied(self.prepared).eval()
        with torch.no_grad(), FloatWeights(prepared) as weights:
            prepared(*self.batch())
        with self.refusable():
            report = fxquant.inspect(prepared)
            floats = [row for row in report.ops if row.status == "float"]
            assert all(row.reason and row.source for row in floats)
            (tuner,) = self.paths(models.Tuner)
            python = {forward["name"] for forward in report.summary["python_forwards"]}
            assert tuner in python or "erf" in {row.op for row in floats}
            listed = {name for row in floats for name in (row.weight, f"{row.name}.weight")}
            assert weights.found <= listed

    @stateful.invariant()
    def without_quantization_it_is_the_float_model(self):
        args = self.batch()
        wanted, wanted_log = behaviour(self.twin, args, self.seed)
        with fxquant.disabled(self.prepared):
            got, log = behaviour(self.prepared, args, self.seed)
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-5)
        assert log == wanted_log

    @stateful.precondition(lambda self: self.converted is not None)
    @stateful.invariant()
    def the_converted_model_is_the_simulated_one(self):
        args = self.batch()
        with torch.no_grad(), fallbacks() as told:
            wanted = self.simulated(*args)
            try:
                got = self.converted(*args)
            except fxquant.Error:  # it cannot trace again, and says so
                self.converted = None
                return
        assert told or sqnr(wanted, got) > 35


@pytest.mark.filterwarnings("ignore::fxquant.FallbackWarning", "ignore::fxquant.AccuracyWarning")
def test_the_promises_hold_whatever_users_do():
    settings = hypothesis.settings(
        max_examples=60,
        stateful_step_count=20,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        phases=[hypothesis.Phase.generate],  # shrinking would take minutes
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    seed, end = 0, time.monotonic() + 60 * float(os.environ.get("FXQUANT_MACHINE_MINUTES", 0))
    while seed == 0 or time.monotonic() < end:
        print(f"Seed {seed}")
        seeded = hypothesis.seed(seed)(type("Machine", (Machine,), {}))
        stateful.run_state_machine_as_test(seeded, settings=settings)
        seed = random.SystemRandom().randrange(1, 2**32)
