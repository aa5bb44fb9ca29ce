"""The modules and functions that a graph calls as one op instead of tracing through them."""

from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from fxquant.util.authors import Author, author
from fxquant.util.copying import structural_copy
from fxquant.util.torch_private import (
    buffer_table,
    child_table,
)

_NORM_FORWARDS = (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward)
_PYTHON_BY_DESIGN = ("MultiheadAttention", "TransformerEncoder", "RNN", "LSTM", "GRU")
# They loop or branch on the number of boxes, so a back end needs them whole, to replace them.
_BOX_FUNCTIONS = {
    "torchvision.ops.boxes.batched_nms",
    "torchvision.ops.poolers.MultiScaleRoIAlign.forward",
    "torchvision.models.detection._utils.BoxCoder.decode",
    "torchvision.models.detection.roi_heads.paste_masks_in_image",
    "torchvision.models.detection.roi_heads.heatmaps_to_keypoints",
}
_NORM_STATE = ("weight", "bias", "running_mean", "running_var")


def forward_of(module: nn.Module) -> Callable[..., Any]:
    """The class's forward. That of a scripted class raises when it is read."""
    return next(vars(cls)["forward"] for cls in type(module).__mro__ if "forward" in vars(cls))


def has_forward(module: nn.Module) -> bool:
    return forward_of(module) is not nn.Module.forward or "forward" in vars(module)


def is_stock(module: nn.Module) -> bool:
    """Whether torch itself wrote the module's forward."""
    return (forward_of(module).__module__ or "").startswith("torch.")


def is_python_by_design(code: CodeType) -> bool:
    """Stock attention and recurrent layers: their weights are quantized as Python uses them."""
    is_stock_code = author(code.co_filename) is Author.TORCH_LAYER
    return is_stock_code and code.co_qualname.startswith(_PYTHON_BY_DESIGN)


def is_box_function(function: Callable[..., Any]) -> bool:
    return f"{function.__module__}.{function.__qualname__}" in _BOX_FUNCTIONS


def is_batch_norm(module: nn.Module) -> bool:
    return forward_of(module) in _NORM_FORWARDS or _is_frozen_batch_norm(module)


def is_tensor_op(module: nn.Module) -> bool:
    """A leaf that is known to return one tensor."""
    is_instance_norm = forward_of(module) is nn.InstanceNorm2d.forward
    return is_instance_norm or isinstance(module, ParametrizationList) or is_batch_norm(module)


def _is_frozen_batch_norm(module: nn.Module) -> bool:
    """Several libraries each define their own, so they are known by what they compute."""
    buffers = buffer_table(module)
    if isinstance(module, torch.jit.ScriptModule) or child_table(module):
        return False
    if not all(isinstance(buffers.get(name), Tensor) for name in _NORM_STATE):
        return False
    probe = structural_copy(module, bare=True)
    generator = torch.Generator().manual_seed(0)
    shape = getattr(module, "weight").shape  # noqa: B009
    state = [torch.rand(shape, generator=generator).double() + 0.1 for _ in _NORM_STATE]
    buffer_table(probe).update(zip(_NORM_STATE, state, strict=True))
    x = torch.randn(2, shape.numel(), 3, 3, generator=generator).double()
    try:
        weight, bias, mean, variance = state
        wanted = F.batch_norm(x, mean, variance, weight, bias, eps=getattr(module, "eps", 1e-5))
        outputs = [type(probe).forward(probe.train(mode), x) for mode in (False, True)]
        return all(torch.allclose(output, wanted, rtol=1e-9, atol=1e-9) for output in outputs)
    except (RuntimeError, TypeError, ValueError):  # it does not take an image
        return False
