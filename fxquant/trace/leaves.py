"""The modules that a graph calls as one op instead of tracing through them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from fxquant.copying import structural_copy

_NORM_FORWARDS = (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward)
_NORM_STATE = ("weight", "bias", "running_mean", "running_var")


def is_stock(module: nn.Module) -> bool:
    """Whether torch itself wrote the module's forward."""
    return (type(module).forward.__module__ or "").startswith("torch.")


def is_batch_norm(module: nn.Module) -> bool:
    return type(module).forward in _NORM_FORWARDS or _is_frozen_batch_norm(module)


def is_tensor_op(module: nn.Module) -> bool:
    """A leaf that is known to return one tensor."""
    is_instance_norm = type(module).forward is nn.InstanceNorm2d.forward
    return is_instance_norm or isinstance(module, ParametrizationList) or is_batch_norm(module)


def _is_frozen_batch_norm(module: nn.Module) -> bool:
    """Several libraries each define their own, so they are known by what they compute."""
    buffers = module._buffers
    if module._modules or not all(isinstance(buffers.get(n), Tensor) for n in _NORM_STATE):
        return False
    probe = structural_copy(module, bare=True)
    generator = torch.Generator().manual_seed(0)
    shape = getattr(module, "weight").shape  # noqa: B009
    state = [torch.rand(shape, generator=generator).double() + 0.1 for _ in _NORM_STATE]
    probe._buffers.update(zip(_NORM_STATE, state, strict=True))
    x = torch.randn(2, shape.numel(), 3, 3, generator=generator).double()
    try:
        weight, bias, mean, variance = state
        wanted = F.batch_norm(x, mean, variance, weight, bias, eps=getattr(module, "eps", 1e-5))
        outputs = [type(probe).forward(probe.train(mode), x) for mode in (False, True)]
        return all(torch.allclose(output, wanted, rtol=1e-9, atol=1e-9) for output in outputs)
    except (RuntimeError, TypeError, ValueError):  # it does not take an image
        return False
