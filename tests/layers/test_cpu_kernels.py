"""Numba's kernels give what torch's ops give, and overwrite nothing that anyone can see."""

import contextlib
import copy
import functools
import math
import random

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checks import gradients, sqnr
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxquant
from fxquant.layers import quantizer, state
from fxquant.layers.affine import smoothed
from fxquant.layers.fake_quantize import clamped
from fxquant.layers.kernels import on_cpu, threads
from fxquant.layers.ops import GATES, Gated
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.switches import Switches
from fxquant.layers.weight_quantizer import WeightQuantizer
from fxquant.layers.weighted import Layer
from fxquant.spec.config import Precision
from fxquant.spec.formats import ActivationFormat, WeightFormat
from fxquant.spec.layout import Layout

pytest.importorskip("numba")

TARGET = fxquant.Target.named("onnxruntime")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "gaps": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "offset": lambda x: torch.cat((x.flatten()[:1], x.flatten()))[1:].view(x.shape),
}


@contextlib.contextmanager
def in_kernels(*wanted, count=1):
    """Takes tensors of any size, and fails unless these have run. Gives each run's job."""
    with pytest.MonkeyPatch.context() as patch:
        ran, run = [], threads.run
        patch.setattr(threads, "least_values", 1)
        patch.setattr(threads, "_VALUES_PER_THREAD", 50)
        patch.setattr(threads, "run", lambda *a: (ran.append((a[0], a[2])), run(*a)))
        torch.set_num_threads(count)
        try:
            yield ran
        finally:
            torch.set_num_threads(1)
    assert {name for name, _ in ran} >= set(wanted)


@pytest.fixture(autouse=True)
def in_torch_otherwise(monkeypatch):
    monkeypatch.setattr(threads, "least_values", math.inf)


def quantizer_of(**settings):
    return Quantizer("q", ActivationFormat.of(Precision(**settings), TARGET), Switches())


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(0, 10**6))
def test_an_activation_gets_the_same_range_codes_and_gradients(seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    learns, dtype = pick([False, True]), pick(DTYPES)
    plain = quantizer_of(
        activation_bits=pick([8, 8, 2, 4, 16]),
        symmetric_activations=pick([False, True]),
        learn_ranges=learns,
    ).train(pick([True, True, False]))
    plain.set_range(*(torch.rand(2) * torch.tensor([-3, 3])).tolist())
    shape = pick([(1, 1, 1, 1), (2, 3, 5, 7), (3, 17, 1, 1), (2, 1, 4, 8), (2, 5, 61, 59)])
    options = {"clamp": pick([None, (0.0, None), (0, 1.7), (-1.0, 1.0), (None, 2.0)])}
    if axis := pick([None, -1, -3]):
        plain.reserve_smoothing(shape[axis] + 1)
        plain.set_smoothing(torch.rand(shape[axis]) + 0.5)
        options["channel_axis"] = axis
    fused, layouts = copy.deepcopy(plain), list(LAYOUTS.values())
    x, grad = (3 * torch.randn(shape)).to(dtype), torch.randn(shape).to(dtype)
    a, b = (pick(layouts)(x).detach().requires_grad_() for _ in range(2))
    (wanted := plain(a, escapes=True, **options)).backward(grad)
    with in_kernels("round_activation", "activation_gradient", count=pick([1, 2])):
        (got := fused(b, **options)).backward(pick(layouts)(grad))
    torch.testing.assert_close(fused.range, plain.range, rtol=1e-6, atol=0)
    if dtype is torch.float32:
        assert got.equal(wanted)
    else:  # torch's path then works the scale out in float32, which may differ in its last bit
        assert (got != wanted).sum() <= 0.02 * x.numel()
        torch.testing.assert_close(got, wanted, rtol=2**-7, atol=1.01 * plain.qparams().scale)
    # Where the range stands in for a clamp, torch's gradient ends half a step too late.
    smooth = smoothed(x, plain.smoothing_factors(), axis)
    a.grad[clamped(smooth, options["clamp"]) != smooth] = 0
    torch.testing.assert_close(b.grad, a.grad, rtol=2 * learns * torch.finfo(dtype).eps, atol=0)
    if learns:
        size = (grad.float() * (wanted.float().abs() + smooth.abs())).abs().sum().item()
        assert fused.log_gain.grad.item() == pytest.approx(
            plain.log_gain.grad.item(), abs=1e-4 * size
        )


def test_ties_round_to_even_at_any_scale():
    each = quantizer_of().eval()
    for high in (torch.rand(200) * 10).tolist():
        each.set_range(0, high)
        ties = (torch.arange(256) + 0.5) * each.qparams().scale
        x = torch.stack([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
        wanted = each(x)
        with in_kernels("round_activation"):
            assert each(x).equal(wanted)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_an_overflow_in_any_thread_leaves_the_range(bad):
    each, x = quantizer_of(), torch.zeros(40001)
    x[17000], x[-1] = -1, 3
    with in_kernels("extremes", count=2):
        each(x)
        x[30000] = bad
        got = each(2 * x)[30000]
    assert each.range.tolist() == [-1, 3, 1]
    assert got.item() == pytest.approx(x.clamp(-1, 3)[30000].item(), abs=0.01, nan_ok=True)


@pytest.mark.parametrize("dtype", DTYPES[::2], ids=str)
@pytest.mark.parametrize("kind", ["hardswish", "silu"])
def test_a_gate_is_rounded_alike(kind, dtype):
    x = 4 * torch.randn(2, 3, 31, 31)
    x[0, 0, 0, :4] = torch.tensor([-1e30, 1e30, 0, math.nan])
    x, gate = LAYOUTS["gaps"](x.to(dtype)), quantizer_of()
    with in_kernels(f"rounded_{kind}", count=2):
        got = Gated(kind)(x, gate)
    is_tie = ((255 * GATES[kind](x.double())).frac() - 0.5).abs() < 1e-4
    assert (got.isclose(Gated(kind)(x, gate), 0, 0, equal_nan=True) | is_tie).all()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 10**6))
def test_a_layer_gets_the_same_outputs_and_gradients(seed):
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    layout, shape, size = pick(
        [
            (Layout("linear"), (6, 37), (9, 37)),
            (Layout("linear", transposed=True), (37, 6), (9, 37)),
            (Layout("conv2d"), (6, 4, 3, 2), (2, 4, 5, 5)),
            (Layout("conv2d", groups=6), (6, 1, 3, 3), (2, 6, 5, 5)),
            (Layout("conv_transpose2d"), (4, 6, 2, 2), (2, 4, 5, 5)),
        ]
    )
    number_format = WeightFormat.of(Precision(weight_bits=pick([8, 5])), TARGET)
    before, weight = quantizer_of(), torch.randn(shape)
    quantizer = WeightQuantizer("w", number_format, shape, layout.groups)
    before.set_range(-2, 3)
    uses_batch = pick([False, True])  # whose statistics would magnify an empty row's noise
    layout.to_rows(weight)[0] *= 1 if uses_batch else pick([1, 0, 1e-9])
    if pick([False, True]):
        quantizer.set_log_clip(torch.randn(6) / 5), quantizer.set_correction(torch.randn(6))
    weight = nn.Parameter(LAYOUTS["channels last"](weight) if len(shape) == 4 else weight)
    bias, x = pick([None, nn.Parameter(torch.randn(6))]), torch.randn(size)
    norm = pick([None, (nn.BatchNorm1d if len(size) == 2 else nn.BatchNorm2d)(6)])
    trained = [each for each in (weight, bias, norm and norm.weight) if each is not None]
    arguments = x, weight, bias, norm and norm.train(uses_batch), pick([before, None])

    def results():
        y = Layer(layout, quantizer, before.switches)(*arguments)
        return y, *torch.autograd.grad(y.sin().sum(), trained)

    with in_kernels("round_weight", count=pick([1, 2])):
        got = results()
    torch.testing.assert_close(got, results(), rtol=1e-5, atol=1e-5)


def step(model, x):
    model.zero_grad()
    (y := model(x)).float().sin().sum().backward()
    return y, gradients(model)


@pytest.mark.parametrize("variant", ["plain", "calibrated", "learned", "autocast"])
def test_a_whole_step_is_the_same(variant):
    model = torchvision.models.mobilenet_v3_small().features[:3]
    config, x = fxquant.Config(learn_ranges=variant == "learned"), torch.randn(4, 3, 16, 16)
    plain = fxquant.auto_prepare(model, config=config)
    if variant == "calibrated":
        fxquant.calibrate(plain, [x], check_accuracy=False)
    fused = copy.deepcopy(plain)
    with torch.autocast("cpu", enabled=variant == "autocast"):
        with in_kernels("rounded_hardswish", *["round_weight"] * (variant != "learned")) as ran:
            got = step(fused, x)
        assert sqnr(step(plain, x), got) > 30
    for name in ("round_activation", "activation_gradient"):
        in_place = [job.x == job.y for each, job in ran if each == name]
        assert sum(in_place) > len(in_place) / 2


class Readers(nn.Module):
    """Each value that is rounded has another reader."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(5))

    def forward(self, x, count):
        a, b, c = x.exp(), x.cos() * 2, x.flip(0) / 3
        y = self.layers[0](x) + self.layers[1](a).sin()  # the caller's; saved for backward
        y = y.sin() + self.layers[2](nn.functional.dropout(b, 0.0)).sin() + b
        while count.sum() > 0:  # the next turn's
            y, count = y.sin() + self.layers[3](c).sin(), count - 1
        return y + self.layers[4](c.clone()[:1]).sin()


def test_a_value_with_another_reader_is_not_overwritten():
    plain, x = fxquant.auto_prepare(Readers()), torch.randn(4, 8)
    fused, (a, b) = copy.deepcopy(plain), (x.clone().requires_grad_() for _ in range(2))
    (wanted := plain(a, torch.tensor([2]))).sum().backward()
    with in_kernels("round_activation"), torch.autograd.graph.save_on_cpu():  # keeps each as it is
        (got := fused(b, torch.tensor([2]))).sum().backward()
    assert b.equal(x) and sqnr((wanted, a.grad), (got, b.grad)) > 90


@pytest.mark.parametrize("viewed", [False, True])
@pytest.mark.parametrize("holder", ["hook", "caller", "branch", "result", "later hook"])
def test_a_gradient_with_another_holder_is_not_overwritten(holder, viewed):
    each, ones, kept = quantizer_of().eval(), torch.ones(4), []
    each.set_range(0, 1)
    x, other = (torch.tensor([0.5, 9, 9, 9], requires_grad=True) for _ in range(2))
    with in_kernels("activation_gradient"):
        shifted, y = other + 0, each(x)
        z, shifted = (y.view(4), shifted.view(4)) if viewed else (y, shifted)
        if holder in ("hook", "later hook"):
            (y if holder == "hook" else z).register_hook(kept.append)
            (z * 1).backward(ones)
        elif holder == "caller":
            z.backward(ones), kept.append(ones)
        elif holder == "branch":
            ((z + shifted) * 1).backward(ones), kept.append(other.grad)
        else:
            x.grad, *kept = torch.autograd.grad(z * 1, [x, z], ones)
    assert kept[0].tolist() == [1, 1, 1, 1] and x.grad.tolist() == [1, 0, 0, 0]


def test_gradients_can_be_differentiated_batched_and_recomputed():
    def derivatives(model):
        y = checkpoint(model.eval(), x, use_reentrant=False).sin()
        batched = torch.autograd.grad(y.sum(0), x, torch.eye(2), True, is_grads_batched=True)
        first = torch.autograd.grad(y.sum(), [x, *model.parameters()], create_graph=True)
        sum(each.square().sum() for each in first).backward()
        return batched[0], gradients(model)

    plain = fxquant.auto_prepare(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)))
    fxquant.calibrate(plain, [x := torch.randn(16, 8)])
    fused, _ = copy.deepcopy(plain), x.requires_grad_()
    with in_kernels("activation_gradient"):
        got = derivatives(fused)
    assert sqnr(derivatives(plain), got) > 90


def test_a_numba_that_cannot_run_is_named_once(monkeypatch):
    monkeypatch.setattr(threads, "least_values", 1)
    monkeypatch.setattr(threads, "_compiled", lambda *_: 1 / 0)
    monkeypatch.setattr(threads, "_can_run", functools.cache(threads._can_run.__wrapped__))
    each, x = quantizer_of(), torch.tensor([0.0, 1.0])
    with pytest.warns(fxquant.FallbackWarning, match="Numba cannot run"):
        each(x)
    assert each(x).tolist() == pytest.approx([0, 1])


@pytest.mark.parametrize("seed", range(24))
def test_a_compiled_activation_gets_the_same_range_codes_and_gradients(seed, monkeypatch):
    torch.compiler.reset()
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    plain = quantizer_of(symmetric_activations=pick([False, True])).train(pick([True, True, False]))
    plain.set_range(-1.5, 2.5)
    shape = pick([(2, 3, 5, 7), (3, 17, 1, 1), (2, 1, 4, 8), (2, 40, 2, 33)])
    options = {"clamp": pick([None, (0.0, None), (-1.0, 1.0)]), "escapes": True}
    if axis := pick([None, -1, -3, -3]):
        plain.reserve_smoothing(shape[axis], axis)
        plain.set_smoothing(torch.rand(shape[axis]) + 0.5)
        options["channel_axis"] = pick([axis, axis, None])
    fused, layouts = copy.deepcopy(plain), list(LAYOUTS.values())
    compiled, layout = torch.compile(fused, backend="aot_eager", fullgraph=True), pick(layouts)
    for is_quantizing in (True, False):
        x, grad = 3 * torch.randn(shape), torch.randn(shape)
        a, b = (layout(x).detach().requires_grad_() for _ in range(2))
        for each in (plain, fused):
            each.switches.values[0] = is_quantizing
        with monkeypatch.context() as patch:  # the arithmetic that the compiler has otherwise
            patch.setattr(state, "is_on_host", lambda _: False)
            patch.setattr(quantizer, "is_on_host", lambda _: False)
            (wanted := plain(a, **options)).backward(grad)
        with in_kernels("round_activation", "activation_gradient"):
            (got := compiled(b, **options)).backward(pick(layouts)(grad))
        assert fused.range.equal(plain.range) and got.equal(wanted) and b.grad.equal(a.grad)


def pooled_block():
    first = nn.Conv2d(3, 6, 3, 2, 1, bias=False), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)
    first[1].weight.data[0] = -1
    return nn.Sequential(*first, nn.Conv2d(6, 4, 3))


@pytest.mark.parametrize(
    ("backend", "refines", "folds"),
    [("inductor", False, False), ("aot_eager", True, False), ("aot_eager", True, True)],
)
def test_a_compiled_model_trains_alike_at_any_size(backend, refines, folds):
    torch.compiler.reset()
    eager, x = fxquant.auto_prepare(pooled_block()), torch.randn(8, 3, 24, 20)
    fxquant.calibrate(eager, [x])
    if refines:
        fxquant.refine(eager, [x])
        assert eager.fxquant.weight_quantizer("0").offsets[:27].any()
    fxquant.freeze(eager, ranges=False, batch_norm=folds)
    fused = copy.deepcopy(eager.train())
    compiled = torch.compile(fused, backend=backend, fullgraph=True)
    for axis in (0, 2, 3) if backend == "inductor" else ():
        torch._dynamo.maybe_mark_dynamic(x, axis)
    with in_kernels():
        (wanted := eager(x)).sin().sum().backward()
    with in_kernels("extremes", "round_activation", "activation_gradient") as ran:
        (got := compiled(x)).sin().sum().backward()
    assert ("round_weight" in dict(ran)) != refines and sqnr(wanted, got) > 55
    assert sqnr([p.grad for p in eager.parameters()], [p.grad for p in fused.parameters()]) > 55


def test_an_exported_program_holds_no_kernel_of_ours():
    each, x = quantizer_of().eval(), torch.randn(4, 4)
    each.set_range(-1, 1)
    with in_kernels():
        program = torch.export.export(each, (x,), strict=True)
    assert "fxquant" not in program.graph_module.code and program.module()(x).equal(each(x))


def test_a_layout_with_short_runs_does_not_outgrow_its_mask():
    x, divisors = torch.randn(9, 2, 64).mT.contiguous().mT, torch.rand(64) + 0.5
    numbers = torch.tensor([0.1, -9, 9, 1])
    with in_kernels("round_activation") as ran:
        y, mask, _ = torch.ops.fxquant.round_activation(x, numbers, divisors, -1, None, None)
    assert len(mask) >= on_cpu.mask_words(x.numel(), ran[0][1].run) and y.stride() == x.stride()
    assert y.equal((smoothed(x, divisors, -1) / numbers[0]).round().clamp(-9, 9) * numbers[0])
