"""A call's arguments by name, with defaults filled in, so that two spellings can be compared."""

from typing import Any

import torch
from torch import fx
from torch.fx.operator_schemas import normalize_function

from fxquant.ir.facts import op_of
from fxquant.normalize.custom import is_custom
from fxquant.normalize.spellings import has_named_options
from fxquant.util.torch_private import STACK_LEVEL

# One number stands for each axis in these.
_PER_AXIS = ("kernel_size", "stride", "padding", "dilation", "output_size", "size", "scale_factor")


def named_arguments(node: fx.Node) -> dict[str, Any] | None:
    """Those that are None or False are left out. None if torch's signatures do not tell."""
    op = op_of(node)
    if is_custom(node.target):
        return None
    if has_named_options(op.kind):
        arguments = {"inputs": op.inputs, **op.options}
    elif (bound := _bound(node)) is not None:
        arguments = bound
    else:
        return None
    for name in _PER_AXIS:
        if isinstance(sides := arguments.get(name), list | tuple) and len(set(sides)) <= 1:
            arguments[name] = next(iter(sides), None)
    if "_pool" in op.kind and "kernel_size" in arguments and arguments.get("stride") is None:
        arguments["stride"] = arguments["kernel_size"]
    return {
        name: value
        for name, value in arguments.items()
        if value is not None and value is not False and name not in ("inplace", STACK_LEVEL)
    }


def _bound(node: fx.Node) -> dict[str, Any] | None:
    if node.target == "where":  # the method has other arguments than the function
        return None
    function = getattr(torch, node.target, None) if isinstance(node.target, str) else node.target
    home = getattr(function, "__module__", None) or ""
    if node.op == "call_module" or not callable(function) or not home.startswith("torch"):
        return None
    try:
        bound = normalize_function(
            function,
            node.args,
            dict(node.kwargs),
            tuple(map(_type_of, node.args)),  # type: ignore[arg-type]
            {name: _type_of(value) for name, value in node.kwargs.items()},
            normalize_to_only_use_kwargs=True,
        )
    except (RuntimeError, TypeError):  # several overloads fit, or none
        return None
    return None if bound is None else {"function": function.__name__, **bound.kwargs}


def _type_of(argument: object) -> type:
    """It decides between overloads, such as those for named axes in torch 2.9."""
    return torch.Tensor if isinstance(argument, fx.Node) else type(argument)
