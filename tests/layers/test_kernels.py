"""The kernels give what torch's ops give on the CPU: on a GPU, or else in Triton's interpreter."""

import contextlib
import copy
import dataclasses
import math
import os
import random
import subprocess
import sys

import pytest
import torch
import torchvision
from support.checks import gradients, sqnr
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fxquant
from fxquant.layers.affine import MARGIN, smoothed
from fxquant.layers.fake_quantize import clamped
from fxquant.layers.kernels import activations, launch, sizes
from fxquant.layers.ops import GATES, Gated
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.switches import Switch, Switches
from fxquant.layers.weight_quantizer import WeightQuantizer
from fxquant.layers.weighted import Layer
from fxquant.spec.config import Precision
from fxquant.spec.formats import ActivationFormat, WeightFormat
from fxquant.spec.layout import Layout

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Quantizers that have")

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
TARGET = fxquant.Target.named("reference")
# The interpreter rounds to bfloat16 by cutting off.
DTYPES = [torch.float32, torch.float32, torch.float16, *[torch.bfloat16] * HAS_GPU]
# Even draws: Hypothesis' own favour the first choices, and so miss the rarer combinations.
SEEDS = range(160 if HAS_GPU else 16)
LAYOUTS = ["contiguous", "channels last", "gaps", "offset"]


def mostly():
    return random.random() < 0.75


def either():
    return random.random() < 0.5


class Launches(TorchDispatchMode):
    """The ops that would each start a kernel on a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not (op.is_view or "empty" in op.__name__ or "unsafe_view" in op.__name__):
            self.names.append(op.__name__.partition(".")[0])
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def in_kernels(*wanted):
    """Fails unless these have run."""
    with pytest.MonkeyPatch.context() as patch:
        ran, call = set(), launch.Kernel.__call__
        patch.setattr(launch, "interprets_on_cpu", not HAS_GPU)
        patch.setattr(launch.Kernel, "__call__", lambda k, *a: (ran.add(k.name), call(k, *a)))
        yield
    assert ran >= set(wanted)


def assert_same(got, wanted, unless=False):
    """To the last bit or two."""
    assert got.dtype == wanted.dtype and got.shape == wanted.shape
    tolerance = max(2e-6, torch.finfo(got.dtype).eps)
    got, wanted = got.detach().cpu().double(), wanted.detach().double()
    assert (got.isclose(wanted, tolerance, tolerance / 100, equal_nan=True) | unless).all()


def is_near(x, edges):
    """Where a scale that is off in its last bit can turn the decision."""
    return (x - edges).abs() <= 1e-6 * x.abs()


def undecided(quantizer, x, clamp, channel_axis=None):
    """The values that lie on a tie, or on the end of a learned range's gradient."""
    if (qparams := quantizer.qparams()) is None:
        return torch.tensor(False)
    x = smoothed(x.detach(), quantizer.smoothing_factors(), channel_axis)
    exact = clamped(x, clamp).double() / qparams.scale
    ends = is_near(exact, qparams.lowest - MARGIN) | is_near(exact, qparams.highest + MARGIN)
    return is_near(exact, exact.floor() + 0.5) | ends


def laid_out(x, layout):
    if layout == "channels last":
        return x.contiguous(memory_format=torch.channels_last)
    if layout == "gaps":
        return x.repeat_interleave(2, -1)[..., ::2]
    if layout == "offset":
        return torch.cat((x.flatten()[:1], x.flatten()))[1:].view(x.shape)
    return x


@pytest.mark.parametrize("seed", SEEDS)
def test_an_activation_gets_the_same_range_codes_and_gradients(seed):
    torch.manual_seed(seed), random.seed(seed)
    precision = Precision(
        activation_bits=random.choice([8, 8, 2, 4, 16]),
        symmetric_activations=either(),
        learn_ranges=either(),
    )
    target = dataclasses.replace(TARGET, signed_activations=either())
    plain = Quantizer("q", ActivationFormat.of(precision, target), Switches()).train(mostly())
    plain.switches.set(Switch.QUANTIZING, mostly())
    plain.switches.set(Switch.OBSERVING, mostly())
    if mostly():
        plain.set_range(*(torch.rand(2) * torch.tensor([-3, 3])).tolist())
        plain.range.mul_(random.choice([1, 0.3]))  # as in an average with an unset state
    for gain in plain.parameters():
        gain.data.normal_(0, 0.2)
    large = [(9, 64, 64, 64)] * HAS_GPU  # more tiles than programs
    shape = random.choice([(1, 1, 1, 1), (2, 3, 5, 7), (3, 8, 16, 16), (2, 5, 61, 59), *large])
    options = {"clamp": random.choice([None, (0.0, None), (0, 1.7), (-1.0, 1.0), (None, 2.0)])}
    if axis := random.choice([None, None, -1, -3]):
        plain.reserve_smoothing(shape[axis] + 1)
        plain.set_smoothing(torch.rand(shape[axis]) + 0.5 if mostly() else None)
        options["channel_axis"] = axis
    fused = copy.deepcopy(plain).to(DEVICE)
    fused.switches.to(DEVICE)
    dtype, layout, grad_layout = (
        random.choice(DTYPES),
        random.choice(LAYOUTS),
        random.choice(LAYOUTS),
    )
    for spread in (1, 3):
        x, grad = (spread * torch.randn(shape)).to(dtype), torch.randn(shape).to(dtype)
        a, b = (
            laid_out(x.to(where), layout).detach().requires_grad_() for where in ("cpu", DEVICE)
        )
        (wanted := plain(a, escapes=True, **options)).backward(grad)
        with in_kernels("quantize_activation", "activation_gradient"):
            (got := fused(b, **options)).backward(laid_out(grad.to(DEVICE), grad_layout))
        assert_same(fused.range / fused.range[2], plain.range / plain.range[2])
        assert_same(got, wanted, unless=(ties := undecided(plain, x, **options)))
        # Where the range stands in for a clamp, the CPU's gradient ends half a step too late.
        smooth = smoothed(x, plain.smoothing_factors(), axis)
        is_clamped = clamped(smooth, options["clamp"]) != smooth
        if plain.switches.is_on(Switch.QUANTIZING):
            a.grad[is_clamped] = 0
        assert_same(b.grad, a.grad, unless=ties)
        if plain.log_gain is not None:
            # The sum's terms are signed, so its error goes by their size.
            noise = (
                1e-2 * plain.range.abs().max() * math.sqrt(x.numel()) / 2**precision.activation_bits
            )
            theirs = 0 if plain.log_gain.grad is None else plain.log_gain.grad.item()
            assert fused.log_gain.grad.item() == pytest.approx(theirs, rel=2e-3, abs=noise.item())
            plain.zero_grad(), fused.zero_grad()


def byte_quantizer():
    result = Quantizer("q", ActivationFormat.of(Precision(), TARGET), Switches().to(DEVICE))
    return result.to(DEVICE)


def test_ties_round_to_even_and_the_gradient_stops_at_clipping():
    each = byte_quantizer().eval()
    each.set_range(0, 255)
    x = torch.tensor([-9, 0, 0.1, 0.5, 1.5, 2.5, 255.2, 256, math.inf], device=DEVICE)
    with in_kernels("activation_gradient"):
        (y := each(x.requires_grad_(), clamp=(0.0, None))).sum().backward()
        assert each(torch.tensor([math.nan], device=DEVICE), clamp=(0.0, 6.0)).isnan()
    assert y.tolist() == [0, 0, 0, 0, 2, 2, 255, 255, 255]
    assert x.grad.tolist() == [0, 0, 1, 1, 1, 1, 1, 0, 0]


def test_a_range_around_zero_has_the_zero_point_that_convert_gives_it():
    each, ends = byte_quantizer().eval(), torch.tensor([-99.0, 99.0], device=DEVICE)
    for reach in torch.linspace(1, 7, 20).tolist():
        each.set_range(-reach, reach)
        scale, *wanted = each.qparams()
        with in_kernels("quantize_activation"):
            assert (each(ends) / scale).round().tolist() == wanted


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_an_overflow_in_any_program_leaves_the_range(bad, monkeypatch):
    monkeypatch.setattr(activations, "MOST_PROGRAMS", 4)  # so that each takes several tiles
    each, x = byte_quantizer(), torch.zeros(40000, device=DEVICE)
    x[17000], x[-1] = -1, 3
    with in_kernels("quantize_activation"):
        assert each(x)[-1].item() == pytest.approx(3, abs=0.01)
        x[30000] = bad
        each(2 * x)
    assert each.range.tolist() == [-1, 3, 1]


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("is_on", [True, False])
@pytest.mark.parametrize("kind", ["hardswish", "silu"])
def test_a_gate_is_rounded_alike(kind, is_on, dtype):
    x = laid_out(3 * torch.randn(2, 3, 31, 31).to(dtype), "gaps")
    (gate := byte_quantizer()).switches.set(Switch.QUANTIZING, is_on)
    with in_kernels("apply_rounded_gate"):
        got = Gated(kind)(x.to(DEVICE), gate)
    gate.switches.cpu()
    steps = 255 * GATES[kind](x.double())
    assert_same(got, Gated(kind)(x, gate), unless=is_on & is_near(steps, steps.floor() + 0.5))


SHAPES = {
    Layout("linear"): [(5, 7), (3, 1100)],
    Layout("linear", transposed=True): [(7, 5)],
    Layout("embedding"): [(6, 4)],
    Layout("conv2d"): [(4, 3, 3, 2), (2, 8, 1, 1)],
    Layout("conv2d", groups=4): [(4, 1, 3, 3)],
}


class Site(nn.Module):
    """A layer with all that a graph may pass to it."""

    def __init__(self):
        super().__init__()
        layout = random.choice([*SHAPES, Layout("conv2d"), Layout("linear")])
        shape = random.choice(SHAPES[layout])
        precision = Precision(
            weight_bits=random.choice([8, 8, 6, 4, 2]),
            symmetric_weights=mostly(),
            symmetric_activations=either(),
            learn_ranges=either(),
        )
        target = dataclasses.replace(TARGET, weight_limit=63)
        number_format = WeightFormat.of(precision, target)
        number_format = dataclasses.replace(number_format, bias_bits=32 if mostly() else None)
        self.switches = Switches()
        self.switches.set(Switch.QUANTIZING, mostly())
        self.quantizer = WeightQuantizer("w", number_format, shape, layout.groups)
        self.layer = Layer(layout, self.quantizer, self.switches)
        weight = torch.randn(shape) / 10
        rows, self.inputs = layout.to_rows(weight).shape[:2]
        layout.to_rows(weight)[0] *= random.choice([1, 0, 1e-9])
        if len(shape) == 4 and either():
            weight = laid_out(weight, "channels last")
        self.weight = nn.Parameter(weight, mostly())
        self.bias = self.norm = self.before = None
        if either():
            self.quantizer.set_log_clip(torch.randn(rows) / 5)
        if either():
            self.quantizer.set_correction(torch.randn(rows) / 10)
            self.quantizer.set_offsets(torch.randint(-2, 3, shape).half(), layout)
            self.quantizer.fitted.mul_(0.5), self.quantizer.offsets.mul_(0.5)
        if layout.kind == "embedding":
            return
        if either():
            self.bias = nn.Parameter(torch.randn(rows))
        if mostly():
            self.before = Quantizer("x", ActivationFormat.of(precision, target), self.switches)
            if mostly():
                self.before.set_range(-2.1, 3.3)
            for gain in self.before.parameters():
                gain.data.fill_(0.3), gain.requires_grad_(False)
            if layout.kind == "linear" and either():
                self.before.reserve_smoothing(self.inputs + 2)
                self.before.set_smoothing(torch.rand(self.inputs) + 0.5 if mostly() else None)
        if mostly():
            kind = nn.BatchNorm1d if layout.kind == "linear" else nn.BatchNorm2d
            momentum = random.choice([0.1, 0.1, 1.0, None])
            self.norm = kind(rows, 1e-3, momentum, mostly()).train(either())
            for tensor in (*self.norm.parameters(), self.norm.running_mean):
                tensor.data.normal_()
            self.norm.running_var.uniform_(0.5, 2)

    def example(self):
        layout = self.layer.layout
        if layout.kind == "embedding":
            return torch.arange(6)
        return torch.randn(16, self.inputs * layout.groups, *[4] * (layout.rank - 2))

    def forward(self, x):
        is_smoothed = self.before is not None and self.before.smoothing is not None
        return self.layer(x, self.weight, self.bias, self.norm, self.before, is_smoothed)


@pytest.mark.parametrize("seed", range(3 * len(SEEDS)))
def test_a_layer_gets_the_same_outputs_statistics_and_gradients(seed, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(seed), random.seed(seed)
    plain, is_recorded = Site(), not mostly()
    fused, x = copy.deepcopy(plain).to(DEVICE), plain.example()
    wanted = plain(x)
    grad = torch.randn_like(wanted)

    def slopes(site, y):
        trained = [p for p in site.parameters() if p.requires_grad]
        if not (trained and y.requires_grad):
            return [torch.zeros_like(p) for p in trained]
        options = {"create_graph": is_recorded, "materialize_grads": True}
        return torch.autograd.grad(y, trained, grad.to(y.device), **options)

    with in_kernels("quantize_weight"):
        found = slopes(fused, got := fused(x.to(DEVICE)))
    assert sqnr(wanted, got.cpu()) > 80
    if plain.norm is not None:
        assert sqnr(plain.norm.state_dict(), fused.norm.cpu().state_dict()) > 80
    for ours, theirs in zip(found, slopes(plain, wanted), strict=True):
        torch.testing.assert_close(
            ours.cpu(), theirs, rtol=1e-3, atol=1e-4 * (1 + theirs.abs().max().item())
        )


def test_a_correction_stays_out_of_a_batch_norm_over_another_axis():
    switches, layout = Switches(), Layout("linear")
    quantizer = WeightQuantizer("w", WeightFormat.of(Precision(), TARGET), (4, 4))
    quantizer.set_correction(torch.arange(4.0))
    plain = nn.ModuleList(
        [Layer(layout, quantizer, switches), nn.BatchNorm1d(4), quantizer, switches]
    )
    fused, x, weight = copy.deepcopy(plain).to(DEVICE), torch.randn(2, 4, 4), torch.randn(4, 4)
    with in_kernels("quantize_weight"):
        got = fused[0](x.to(DEVICE), weight.to(DEVICE), None, fused[1])
    assert sqnr(plain[0](x, weight, None, plain[1]), got) > 80


def prepared_pair(config=None):
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Hardswish(), nn.Flatten()),
        *(nn.LayerNorm(16), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 2)),
    )
    plain, x = fxquant.auto_prepare(model, config=config), torch.randn(16, 3, 4, 4)
    fxquant.calibrate(plain, [x])
    for quantizer in plain.fxquant.all_of(Quantizer):
        if quantizer.smoothing is not None:
            quantizer.set_smoothing(torch.rand(len(quantizer.smoothing) - 1) + 0.5)
    return plain, copy.deepcopy(plain).to(DEVICE), x


@pytest.mark.parametrize("learns", [False, True])
def test_gradients_can_be_differentiated_and_batched(learns):
    def derivatives(model, x):
        y = model.eval()(x.requires_grad_()).sin()
        seeds = torch.eye(2, device=x.device)
        batched = torch.autograd.grad(y.sum(0), x, seeds, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(y.sum(), [x, *model.parameters()], None, True, True, True, True)
        sum(each.square().sum() for each in first if each is not None).backward()
        return batched[0].cpu(), gradients(model).cpu()

    plain, fused, x = prepared_pair(fxquant.Config(learn_ranges=learns))
    with in_kernels("quantize_activation", "quantize_weight"):
        got = derivatives(fused, x.clone().to(DEVICE))
    assert sqnr(derivatives(plain, x), got) > 50


def test_autocast_and_offloading_change_nothing():
    def run(model, x):
        contiguous = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda t: t)
        with torch.autocast(x.device.type, torch.float16), contiguous:
            y = model.to(memory_format=torch.channels_last).eval()(x)
        y.float().sin().sum().backward()
        assert y.dtype is torch.float16
        return y.cpu(), gradients(model).cpu()

    plain, fused, x = prepared_pair(fxquant.Config(learn_ranges=True))
    with in_kernels("activation_gradient", "weight_gradients"):
        got = run(fused, laid_out(x.to(DEVICE), "channels last"))
    assert sqnr(run(plain, x), got) > 30


@pytest.mark.parametrize(("name", "most"), [("resnet18", 300), ("mobilenet_v3_small", 800)])
def test_a_step_takes_few_launches(name, most):
    prepared = fxquant.auto_prepare(torchvision.models.get_model(name)).to("meta")
    with Launches() as seen:
        prepared(torch.empty(8, 3, 224, 224, device="meta")).sum().backward()
    assert "quantize_activation" in seen.names and len(seen.names) <= most


COMPILE = """
import inspect, torch
from triton.backends.compiler import GPUTarget
from fxquant.layers.kernels import activations, weights
from fxquant.layers.kernels.gpu.compiling import compiled
from fxquant.layers.kernels.launch import Kernel

for kernel in (*vars(activations).values(), *vars(weights).values()):
    if isinstance(kernel, Kernel):
        each = inspect.signature(kernel.function.fn).parameters.values()
        tensors = [p.name for p in each if isinstance(p.annotation, type)]
        dtypes = [torch.uint8 if name == "scratch" else torch.float32 for name in tensors]
        target = GPUTarget("cuda", 80, 32)
        binary = compiled(kernel.function, dtypes, kernel.vectorizes, kernel.warps, target)
        print(kernel.name, len(binary.asm["cubin"]))
"""


def test_each_kernel_compiles_for_a_gpu():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output([sys.executable, "-c", COMPILE], env=environment, text=True)
    assert len(output.splitlines()) == 5


def test_a_device_passes_its_trial_under_any_mode_of_the_caller():
    names = "quantize_activation", "activation_gradient", "apply_rounded_gate", "weight_gradients"
    with in_kernels(*names), torch.inference_mode(), torch.autocast(DEVICE):
        assert launch.fault_on(DEVICE) is None


def test_a_wrong_or_broken_kernel_fails_its_trial(monkeypatch):
    with in_kernels():
        monkeypatch.setattr(sizes, "step_limits", lambda codes: (0.0, 254.0))
        assert launch.fault_on(DEVICE) == "give wrong activations here"
        monkeypatch.setattr(launch.Kernel, "launch", lambda *_: 1 / 0)
        assert launch.fault_on(DEVICE).startswith("cannot run here (")
