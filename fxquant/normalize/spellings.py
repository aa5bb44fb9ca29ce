"""Maps modules, functions, methods and their in-place forms onto ops."""

import operator
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from fxquant.ir import blocks
from fxquant.ir.facts import facts, is_metadata
from fxquant.ir.op import CONVOLUTIONS, MOVEMENT, Op
from fxquant.ir.op_names import KIND_BY_NAME
from fxquant.ir.value_type import ValueType
from fxquant.normalize.custom import custom_kind, is_custom, may_write, stock_name
from fxquant.trace import leaves, primitives
from fxquant.util.torch_private import (
    OPERATOR_TYPES,
    STACK_LEVEL,
)

_CONV = {"weight": None, "bias": None, "stride": 1, "padding": 0}
_POOL = {"kernel_size": None, "stride": None, "padding": 0}
# The options that follow the first argument, in order, with their defaults.
_OPTIONS: dict[str, dict[str, Any]] = {
    **{
        kind: _CONV | {"output_padding": 0, "groups": 1, "dilation": 1}
        if "transpose" in kind
        else _CONV | {"dilation": 1, "groups": 1}
        for kind in CONVOLUTIONS
    },
    "linear": {"weight": None, "bias": None},
    "embedding": {"weight": None, "padding_idx": None, "max_norm": None},
    "batch_norm": dict.fromkeys(("running_mean", "running_var", "weight", "bias"))
    | {"training": False, "momentum": 0.1, "eps": 1e-5},
    "cat": {"dim": 0},
    "clamp": {"min": None, "max": None},
    "clamp_min": {"min": None},
    "clamp_max": {"max": None},
    "hardtanh": {"min_val": -1.0, "max_val": 1.0},
    "leaky_relu": {"negative_slope": 0.01},
    "softplus": {"beta": 1.0, "threshold": 20.0},
    "gelu": {"approximate": "none"},
    "softmax": {"dim": None, "dtype": None},
    "pad": {"pad": None, "mode": "constant", "value": None},
    "mean": {"dim": None, "keepdim": False},
    "adaptive_avg_pool": {"output_size": None},
    "avg_pool": _POOL | {"ceil_mode": False, "count_include_pad": True, "divisor_override": None},
    "max_pool": _POOL | {"dilation": 1, "ceil_mode": False},
    "interpolate": {"size": None, "scale_factor": None, "mode": "nearest"},
}
_DATA_KEYWORDS = ("input", "tensors", "other", "mat1", "mat2")
_IGNORED_KEYWORDS = ("inplace", STACK_LEVEL)
_PURE_METHODS = {"relu_", "sigmoid_", "tanh_", "clamp_", "clamp_min_", "clamp_max_", "clip_"}
_SAME_OP = {
    "view": "reshape",
    "view_as": "reshape_as",
    "moveaxis": "movedim",
    **dict.fromkeys(("mT", "swapaxes", "swapdims"), "transpose"),
}
_LAYER_KINDS = {
    r"(Sync)?BatchNorm(\dd)?": "batch_norm",
    r"ReLU6|Hardtanh": "clamp",
    r"Upsampl.*": "interpolate",
    r".*Pad\dd": "pad",
    r"Dropout.*": "dropout",
    r"AdaptiveAvgPool\dd": "global_avg_pool adaptive_avg_pool",
    r"AvgPool\dd": "avg_pool",
    r"MaxPool\dd": "max_pool",
    r"Flatten|Unflatten": "reshape",
}


def describe(node: fx.Node, module: nn.Module) -> Op:
    if node.op in ("placeholder", "output", "get_attr"):
        return Op(node.op, tuple(node.all_input_nodes))
    if node.op == "call_module":
        return _describe_layer(node, module.get_submodule(str(node.target)))
    if blocks.is_one_of(node, (*blocks.MARKERS, primitives.throw)):
        return Op("metadata")
    if blocks.is_one_of(node, blocks.PLUMBING):
        inputs = (*node.args, *blocks.carried_back(node)) if node.target is blocks.merge else ()
        return Op(getattr(node.target, "__name__", ""), inputs or node.args[:1])
    if isinstance(node.target, primitives.Builtin):
        return _describe_builtin(node, node.target)
    if isinstance(node.target, primitives.Whole) or node.target is primitives.call:
        opaque = facts(node).value_type is not ValueType.TENSOR
        return Op(custom_kind(node.target.__name__), tuple(node.all_input_nodes), opaque=opaque)
    name, args = _spelling(node)
    if is_custom(node.target) or (isinstance(node.target, OPERATOR_TYPES) and "." in name):
        return _describe_unknown(node)
    inplace = (
        node.target in (primitives.inplace, operator.setitem)
        or (name.endswith("_") and name not in ("and_", "or_"))
        or node.kwargs.get("inplace") is True
    )
    name = name.rstrip("_")
    kind = re.sub(r"(?<=_pool)\dd$", "", KIND_BY_NAME.get(name, name))
    if kind not in MOVEMENT and any(map(blocks.is_starred, args)):  # which is which is unknown
        is_writer = inplace or "out" in node.kwargs
        return Op(custom_kind(name), tuple(node.all_input_nodes), opaque=is_writer)
    keywords = {k: v for k, v in node.kwargs.items() if k not in _IGNORED_KEYWORDS}
    if keywords.pop("out", None) is not None:
        return Op(kind, tuple(node.all_input_nodes), opaque=True)
    inputs = (*args, *(keywords.pop(key) for key in _DATA_KEYWORDS if key in keywords))
    if kind in _OPTIONS:
        inputs, keywords = inputs[:1], bind_options(kind, inputs[1:], keywords)
    if name in ("T", "mT", "t"):
        inputs += (-2, -1) if name == "mT" else ()
    return _canonical(Op(kind, inputs, keywords, inplace), name, node)


def has_named_options(kind: str) -> bool:
    """Whether ``describe`` gives every argument of such an op by name."""
    return kind in _OPTIONS or kind == "global_avg_pool"


def bind_options(kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return _OPTIONS[kind] | dict(zip(_OPTIONS[kind], args, strict=False)) | kwargs


def _spelling(node: fx.Node) -> tuple[str, tuple[Any, ...]]:
    if node.target in (primitives.inplace, primitives.keeping_dtype):
        return str(node.args[0]), node.args[1:]
    if node.target is getattr:
        return str(node.args[1]), node.args[:1]
    if node.target == "where" and len(node.args) > 1:  # torch.where has the condition first
        return "where", (node.args[1], node.args[0], *node.args[2:])
    return node.target if isinstance(node.target, str) else stock_name(node.target), node.args


def exact_name(node: fx.Node) -> str | None:
    """Which op it is, where its kind covers several, as it does ``split`` and ``chunk``."""
    kind = facts(node).op.kind
    if not (kind in MOVEMENT or kind == "cast" or kind.endswith("_pool")) or is_metadata(node):
        return None
    name = _spelling(node)[0].rstrip("_")
    return _SAME_OP.get(name, name)


def _describe_unknown(node: fx.Node) -> Op:
    """A custom op, or one overload of ATen's. A pattern matches it only by calling the same."""
    function: Any = node.target
    kind = custom_kind(function.__name__)
    if may_write(function):
        return Op(kind, tuple(node.all_input_nodes), opaque=True)
    return Op(kind, node.args, {**node.kwargs, "operator": str(function)})


def _describe_builtin(node: fx.Node, builtin: primitives.Builtin) -> Op:
    owner = node.args[0] if builtin.function is setattr else None
    is_of_tensor = isinstance(owner, fx.Node) and facts(owner).value_type is not ValueType.SOMETHING
    # A flag or a note on a parameter leaves its values alone.
    writes = is_of_tensor and (owner.op != "get_attr" or node.args[1] == "data")  # type: ignore[union-attr]
    return Op(custom_kind(builtin.__name__), tuple(node.all_input_nodes), inplace=bool(writes))


def _describe_layer(node: fx.Node, layer: nn.Module) -> Op:
    inputs, kind = tuple(node.all_input_nodes), custom_kind(type(layer).__name__)
    if facts(node).value_type is not ValueType.TENSOR:
        return Op(kind, inputs, opaque=True)
    return Op("batch_norm" if leaves.is_batch_norm(layer) else kind, inputs)


def _canonical(op: Op, name: str, node: fx.Node) -> Op:
    kind, inputs, options = op.kind, op.inputs, dict(op.options)
    if kind in ("avg_pool", "max_pool"):
        options["rank"] = int(name[-2])
    if kind == "cat":
        inputs = tuple(inputs[0]) if isinstance(inputs[0], list | tuple) else inputs
        options = {"dim": options.get("axis", options["dim"])}
    elif kind == "add" and options.get("alpha") == 1:
        options = {}
    elif kind in ("relu6", "hardtanh"):
        limits = options.get("min_val", 0.0), options.get("max_val", 6.0)
        kind, options = "clamp", dict(zip(("min", "max"), limits, strict=True))
    elif kind.startswith("clamp"):
        kind, options = "clamp", _OPTIONS["clamp"] | options
        if options == {"min": 0, "max": None}:
            kind, options = "relu", {}
    elif kind == "pad":
        options["value"] = options["value"] or 0
    elif kind == "avg_pool":
        options["counts_overhang"] = options["ceil_mode"] and options["count_include_pad"]
    elif _is_global_pool(kind, options):
        kind = "global_avg_pool"
    elif name == "view" and any(isinstance(arg, torch.dtype) for arg in inputs):
        kind = "bitcast"
    elif kind == "reshape":
        options = _reshape_options(name, inputs[1:], options)
    elif kind == "getitem" and name == "getitem" and _indexes_by_tensor(node):
        kind = "index"
    return Op(kind, inputs, options, op.inplace)


def _reshape_options(name: str, sizes: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """Adds the result's ``rank``, where the call shows that it is 2."""
    if name == "flatten":
        is_matrix = (*sizes, *options.values()) in ((1,), (1, -1))
    else:
        listed = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], list | tuple) else sizes
        is_matrix = name in ("view", "reshape") and len(listed) == 2
        is_matrix &= not any(map(blocks.is_starred, listed))
    return options | {"rank": 2} if is_matrix else options


def _is_global_pool(kind: str, options: dict[str, Any]) -> bool:
    if kind == "adaptive_avg_pool":
        size = options["output_size"]
        return all(side == 1 for side in (size if isinstance(size, list | tuple) else [size]))
    dims = options["dim"] if kind == "mean" else None
    return isinstance(dims, list | tuple) and set(dims) in ({2, 3}, {-2, -1})


def _indexes_by_tensor(node: fx.Node) -> bool:
    found: list[fx.Node] = []
    fx.node.map_arg(node.args[1], found.append)
    return any(facts(index).value_type is not ValueType.NUMBER for index in found)


def passes_gradient_at_limits(node: fx.Node) -> bool:
    """``clamp`` does, and ``relu`` and ``hardtanh`` do not."""
    return _spelling(node)[0].startswith(("clamp", "clip"))


def kinds_of_layer(cls: type[nn.Module]) -> frozenset[str]:
    """The kinds of op that a stock layer class stands for; none for any other class."""
    if getattr(nn, cls.__name__, None) is not cls:
        return frozenset()
    for pattern, kinds in _LAYER_KINDS.items():
        if re.fullmatch(pattern, cls.__name__):
            return frozenset(kinds.split())
    functions = {name.replace("_", ""): name for name in dir(F) if not name.endswith("_")}
    name = functions.get(cls.__name__.lower())
    return frozenset([name] if name else [])


def options_of_layer(cls: type[nn.Module]) -> dict[str, Any]:
    return {"min": 0, "max": 6} if cls is nn.ReLU6 else {}


def out_of_place(node: fx.Node) -> bool:
    """Respell an in-place node so that it returns a new tensor, if there is such a spelling."""
    name, args = _spelling(node)
    if node.kwargs.get("inplace") is True:
        node.update_kwarg("inplace", False)
    elif (
        name.strip("i_") in ("add", "mul", "div", "truediv") and len(args) == 2 and not node.kwargs
    ):
        node.op, node.target = "call_function", primitives.keeping_dtype
        node.args = (name.strip("i_").replace("truediv", "div"), *args)
    elif node.op == "call_method" and name in _PURE_METHODS:
        node.target = name[:-1]
    elif node.op == "call_function" and name in ("relu_", "hardtanh_", "leaky_relu_"):
        node.target = getattr(F, name[:-1])
    else:
        return False
    return True
