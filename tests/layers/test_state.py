"""State is tensors: whatever copies, averages or broadcasts them carries the whole model."""

import copy

import pytest
import torch
from support.checks import gradients, sqnr, step
from support.stored_models import CASES
from torch import nn
from torch.optim.swa_utils import AveragedModel

import fxquant
from fxquant.layers import integer, quantizer, state
from fxquant.prepared import training_step

each_case = pytest.mark.parametrize("name", CASES)


def fitted(name):
    """A calibrated model, a copy of it from before calibration, and an input."""
    case = CASES[name]
    x = torch.randn(case.shape)
    prepared = case.prepare(x).eval()
    blank = copy.deepcopy(prepared)
    fxquant.calibrate(prepared, [x])
    if case.refines:
        fxquant.refine(prepared, [x])
    return prepared, blank, x


def tensors(model):
    return [*model.parameters(), *model.buffers()]


@pytest.fixture
def as_on_a_device(monkeypatch):
    """Returns a function that sends CPU tensors down the path of a GPU or a compiler."""

    def switch():
        for module in (state, quantizer, integer, training_step):
            monkeypatch.setattr(module, "is_on_host", lambda _: False)

    return switch


@each_case
def test_it_is_floats_of_a_fixed_shape_that_are_written_in_place(name):
    x = torch.randn(CASES[name].shape)
    prepared = CASES[name].prepare(x)
    before = [(tensor, tensor.shape) for tensor in tensors(prepared)]
    fxquant.calibrate(prepared, [x])
    step(prepared, (x,))
    own = prepared.fxquant.state_dict()
    assert all(tensor.is_floating_point() for tensor in own.values())
    assert set(own) <= {
        *dict(prepared.fxquant.named_buffers()),
        *dict(prepared.fxquant.named_parameters()),
    }
    fxquant.refine(prepared, [x])
    fxquant.freeze(prepared)
    prepared.load_state_dict(copy.deepcopy(prepared.state_dict()))
    for (earlier, shape), tensor in zip(before, tensors(prepared), strict=True):
        assert tensor is earlier and tensor.shape == shape


@each_case
def test_copying_the_tensors_copies_the_model(name):
    prepared, twin, x = fitted(name)
    for destination, source in zip(tensors(twin), tensors(prepared), strict=True):
        destination.data.copy_(source)  # behind even the version counter's back
    assert sqnr(fxquant.convert(prepared)(x), fxquant.convert(twin)(x)) == float("inf")
    assert sqnr(prepared(x), twin(x)) == float("inf")


@pytest.mark.parametrize("name", ["python", "sequence", "smoothed", "patterns"])
@pytest.mark.parametrize("share", [1e-3, 0.5])
def test_a_mean_with_the_unset_state_is_the_set_state(name, share):
    prepared, mean, x = fitted(name)
    for own, live in zip(mean.state_dict().values(), prepared.state_dict().values(), strict=True):
        own.copy_(own.lerp(live, share) if own.is_floating_point() else live)
    assert sqnr(fxquant.convert(prepared)(x), fxquant.convert(mean)(x)) > 60
    assert sqnr(step(prepared.train(), (x,)), step(mean.train(), (x,))) > 60


@pytest.mark.parametrize("name", ["refined", "asymmetric"])
def test_an_averaged_model_follows_refinement(name):
    prepared, blank, x = fitted(name)
    average = AveragedModel(blank)
    average.update_parameters(prepared)
    assert torch.equal(fxquant.convert(prepared)(x), fxquant.convert(average)(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_mean_of_checkpoints_loads_in_any_precision(dtype):
    prepared, fresh, x = fitted("sequence")
    states = []
    for _ in range(3):
        step(prepared.train(), (x * 1.01,))
        states.append(copy.deepcopy(prepared.state_dict()))
    fresh.load_state_dict({k: (sum(s[k] for s in states) / 3).to(dtype) for k in states[0]})
    assert sqnr(prepared.eval()(x), fxquant.convert(fresh)(x)) > 30


def test_the_switches_travel_with_the_tensors():
    prepared, twin, x = fitted("refined")
    fxquant.freeze(prepared.apply(fxquant.disable_fake_quant))
    twin.train()
    for destination, source in zip(tensors(twin), tensors(prepared), strict=True):
        destination.data.copy_(source)
    before = copy.deepcopy(twin.state_dict())
    with fxquant.disabled(prepared):
        assert torch.equal(prepared(3 * x), twin(3 * x))
    assert sqnr(before, twin.state_dict()) == float("inf")


def test_a_converted_model_follows_its_tensors():
    first, second = (fxquant.convert(fitted("smoothed")[0]) for _ in range(2))
    for destination, source in zip(tensors(first), tensors(second), strict=True):
        destination.data.copy_(source)
    x = torch.randn(CASES["smoothed"].shape)
    assert torch.equal(first(x), second(x))
    assert torch.equal(torch.export.export(first, (x,)).module()(x), second(x))


@each_case
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("toggle", ["enable_observer", "disable_observer", "disable_fake_quant"])
def test_a_device_computes_what_the_host_does(name, training, toggle, as_on_a_device):
    host, _, x = fitted(name)
    device = copy.deepcopy(host.train(training).apply(getattr(fxquant, toggle)))
    wanted = step(host, (1.5 * x,))
    as_on_a_device()
    assert sqnr(wanted, step(device, (1.5 * x,))) > 45
    assert sqnr(*(gradients(next(model.children())) for model in (host, device))) > 30
    assert sqnr(host.state_dict(), device.state_dict()) > 45


def test_on_a_device_an_overflow_leaves_the_range_and_disabled_is_exact(as_on_a_device):
    prepared, _, x = fitted("refined")
    with fxquant.disabled(prepared):
        exact = prepared(x)
        as_on_a_device()
        assert torch.equal(exact, prepared(x))
    before = prepared.fxquant.quantize_stem_0_input.range.clone()
    prepared.train()(x * torch.inf)
    assert torch.equal(before, prepared.fxquant.quantize_stem_0_input.range)


def test_a_compiled_correction_reaches_the_running_mean_on_each_call():
    model = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), nn.BatchNorm2d(4))
    eager, x = fxquant.auto_prepare(model), torch.randn(4, 3, 4, 4)
    eager.fxquant.weight_quantizer("0").set_correction(torch.arange(4.0))
    compiled = torch.compile(prepared := copy.deepcopy(eager), backend="aot_eager", fullgraph=True)
    for each in (eager, compiled):
        (each(x) + each(x)).sin().sum().backward()
    assert sqnr(eager[1].running_mean, prepared[1].running_mean) > 80
    assert sqnr(eager[0].weight.grad, prepared[0].weight.grad) > 40


def test_a_compiled_model_follows_its_switches_without_compiling_again():
    prepared, _, x = fitted("refined")
    graphs, rounded = [], prepared(x)
    compiled = torch.compile(
        prepared, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    assert sqnr(rounded, compiled(x)) > 60
    exact = prepared.apply(fxquant.disable_fake_quant)(x)
    assert sqnr(exact, compiled(x)) > 90 > 50 > sqnr(exact, rounded) and len(graphs) == 1


def test_models_that_differ_in_their_layers_options_compile_one_after_another():
    torch.compiler.reset()
    x = torch.randn(2, 3, 12, 12)
    for size in (2, 3, 4):
        model = nn.Sequential(nn.Conv2d(3, 4, size, size, size, bias=False), nn.BatchNorm2d(4))
        eager = fxquant.auto_prepare(model)
        compiled = torch.compile(copy.deepcopy(eager), backend="eager", fullgraph=True)
        assert sqnr(eager(x), compiled(x)) > 40
    torch.compiler.reset()  # or later tests would reach its limit on recompiling
