"""Reads which ops of a program are in XNNPACK's delegates, and which of those are in integers."""

import operator
from collections.abc import Iterator

from torch import fx
from torch.export import ExportedProgram

from fxquant.backends.captured import label_of
from fxquant.deployment.protocol import Kernel

_CONVERSIONS = (
    *("quantize_per_tensor", "dequantize_per_tensor", "dequantize_per_channel"),
    *("choose_qparams_per_token_asymmetric", "quantize_per_token", "dequantize_per_token"),
    "dequantize_per_channel_group",
)
_MOVES = (
    *("view_copy", "permute_copy", "t_copy", "squeeze_copy", "unsqueeze_copy", "slice_copy"),
    *("expand_copy", "alias_copy", "clone", "constant_pad_nd"),
)
_LINEAR = ("xnnpack::linear",)
_CLAMPS = ("relu", "hardtanh", "clamp")


def kernels_in(program: ExportedProgram) -> list[Kernel]:
    kernels = []
    for node in _calls(program):
        first = next(iter(node.all_input_nodes), None)
        if first is not None and first.op == "get_attr":
            callee = getattr(program.graph_module, str(first.target))
            if (inside := getattr(callee, "original_module", None)) is not None:
                kernels += [
                    _kernel(n, True) for n in _calls(inside) if _name(n) not in _CONVERSIONS
                ]
                continue
        kernels.append(_kernel(node, False))
    # A dynamic layer multiplies its input by its smoothing factors, which needs no integer kernel.
    done = {op for each in kernels if each.is_integer and each.type in _LINEAR for op in each.ops}
    return [k if k.is_integer or done.isdisjoint(k.ops) else k._replace(ops=()) for k in kernels]


def _calls(program: ExportedProgram) -> Iterator[fx.Node]:
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    return (n for n in calls if n.target is not operator.getitem and _name(n) != "alloc")


def _kernel(node: fx.Node, is_delegated: bool) -> Kernel:
    """The delegate computes an op in integers if it lies between quantizers in one partition."""
    name = _name(node)
    is_dynamic = any(_name(value) == "dequantize_per_token" for value in node.all_input_nodes)
    is_integer = is_delegated and (is_dynamic or (_reads_integers(node) and _writes_integers(node)))
    op = None if name in (*_CONVERSIONS, *_MOVES, *_CLAMPS) else label_of(node)
    return Kernel(f"xnnpack::{name}" if is_delegated else name, is_integer, (op,) if op else ())


def _reads_integers(node: fx.Node) -> bool:
    source = next(iter(node.all_input_nodes), None)
    if source is not None and _name(node) in _CLAMPS and _name(source) not in _CONVERSIONS:
        return _reads_integers(source)
    return source is not None and _name(source) == "dequantize_per_tensor"


def _writes_integers(node: fx.Node) -> bool:
    return all(
        _name(user) == "quantize_per_tensor"
        or (_name(user) in (*_CLAMPS, "getitem") and _writes_integers(user))
        for user in node.users
    )


def _name(node: fx.Node) -> str:
    """Such as "convolution". An edge op's name has a namespace, and an ATen op's has none."""
    parts = getattr(node.target, "__name__", "").split(".")
    return parts[-2] if len(parts) > 1 else parts[0]
