"""Each GPU must first show that its kernels give what torch's ops give on the CPU."""

import torch
from torch import Tensor

from fxquant.layers.norm import FunctionalNorm
from fxquant.layers.ops import Gated
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.switches import Switches
from fxquant.layers.weight_quantizer import WeightQuantizer
from fxquant.layers.weighted import Layer
from fxquant.spec.config import Precision
from fxquant.spec.formats import ActivationFormat, WeightFormat
from fxquant.spec.layout import Layout
from fxquant.spec.targets import Target

_MOST_TIES = 0.002  # the share of values that may round the other way


def disagreement(device: str) -> str | None:
    """What differs, if anything. No kernel takes float64, so that gives the reference."""
    wanted, got = _results("cpu", torch.float64), _results(device, torch.float32)
    for name, exact in wanted.items():
        is_close = got[name].double().cpu().isclose(exact.double(), rtol=2e-3, atol=1e-5)
        if is_close.double().mean() < 1 - _MOST_TIES:
            return name
    return None


def _results(device: str, dtype: torch.dtype) -> dict[str, Tensor]:
    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(device, dtype)

    generator, switches = torch.Generator().manual_seed(0), Switches().to(device)
    target, precision = Target.named("reference"), Precision()
    quantizer = Quantizer("trial", ActivationFormat.of(precision, target), switches).to(device)
    weights = WeightQuantizer("trial", WeightFormat.of(precision, target), (24, 100)).to(device)
    quantizer.set_range(0, 1.5)
    x, weight = drawn(8, 5000).requires_grad_(), drawn(24, 100).requires_grad_()
    norm = FunctionalNorm(drawn(24), drawn(24).exp(), drawn(24), drawn(24), False, 0.0, 1e-5)
    identity = torch.eye(100, dtype=dtype, device=device)
    y = quantizer(x, clamp=(0.0, None))
    rows = Layer(Layout("linear"), weights, switches)(identity, weight, None, norm, quantizer)
    torch.autograd.backward((y, rows), (drawn(*y.shape), drawn(*rows.shape).sign()))
    assert x.grad is not None and weight.grad is not None
    return {
        "activations": y.detach(),
        "ranges": quantizer.range,
        "weights": rows.detach(),
        "gates": Gated("silu")(x.detach()[0], quantizer),
        "activations' gradients": x.grad,
        "weights' gradients": weight.grad,
    }
