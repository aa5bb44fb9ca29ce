"""Which ops let a positive factor for each channel pass from their operands to their result."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from torch import fx

from fxquant.ir.facts import data_users, facts, op_of
from fxquant.plan.data import LayerPlan, Plan

_POINTWISE = ("relu", "leaky_relu", "identity", "dropout", "clone")


class Part(NamedTuple):
    """Channels whose factors are chosen together, such as those of one residual stream."""

    key: Hashable
    size: int


class Space(NamedTuple):
    """Says of a value that each channel is divided by a factor."""

    parts: tuple[Part, ...]  # several, after a cat
    axis: int  # from the end
    is_pooled: bool = False  # each axis after that has one element

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


def read_by(layer: LayerPlan) -> tuple[int, int]:
    """The axis and the number of a layer's input channels."""
    layout, shape = layer.layout, layer.shape
    is_turned = layout.transposed or layout.kind.startswith("conv_transpose")
    return layout.channel_axis, shape[0] if is_turned else shape[1] * layout.groups


def written_by(layer: LayerPlan) -> tuple[int, int]:
    """The same of its output channels."""
    layout, shape = layer.layout, layer.shape
    is_turned = layout.transposed or layout.kind.startswith("conv_transpose")
    return layout.channel_axis, shape[1] * layout.groups if is_turned else shape[0]


def takes(layer: LayerPlan, space: Space | None) -> bool:
    """Whether the layer can make up for the factors in its weights."""
    return space is not None and has_channels(layer) and read_by(layer) == (space.axis, space.size)


def has_channels(layer: LayerPlan) -> bool:
    return layer.layout.kind != "embedding" and len(layer.shape) == layer.layout.rank


def carried(
    node: fx.Node,
    operands: Mapping[fx.Node, Space],
    plan: Plan,
    can_add: Callable[[Space, Space], bool],
) -> Space | None:
    """The space of an op's result, if it passes on the factors of all these operands."""
    op = op_of(node)
    if not operands or op.inplace or op.opaque or node.op == "call_module" or not op.inputs:
        return None
    spaces = [operands.get(value) if isinstance(value, fx.Node) else None for value in op.inputs]
    found, first = [space for space in spaces if space], spaces[0]
    if not set(operands) <= {value for value in op.inputs if isinstance(value, fx.Node)}:
        return None
    if op.kind == "cat":
        return _joined(found, op.options["dim"]) if len(found) == len(spaces) else None
    if op.kind in ("add", "mul", "div") and (op.options or len(spaces) != 2):
        return None
    if op.kind == "add":
        is_sum = len(found) == 2 and found[0].axis == found[1].axis and can_add(*found)
        return found[0]._replace(is_pooled=False) if is_sum else None
    if op.kind == "mul" and len(found) == 1:
        return found[0]._replace(is_pooled=False)
    return _unary(node, first, plan) if first and len(found) == 1 else None


def _joined(spaces: list[Space], dim: object) -> Space | None:
    axis = spaces[0].axis
    is_channel_axis = dim == axis or (dim == 1 and axis < -1)
    if not is_channel_axis or any(space.axis != axis for space in spaces):
        return None
    parts = tuple(part for space in spaces for part in space.parts)
    return Space(parts, axis, all(space.is_pooled for space in spaces))


def _unary(node: fx.Node, space: Space, plan: Plan) -> Space | None:
    kind, options, spatial = op_of(node).kind, op_of(node).options, -1 - space.axis
    if kind in _POINTWISE:
        return space
    if kind == "global_avg_pool":
        return _pooled(node, space)
    if kind == "reshape":
        is_flat = space.is_pooled and options.get("rank") == 2 and _feeds_only(node, space, plan)
        return Space(space.parts, -1) if is_flat else None
    if kind == "pad":
        is_fixed = isinstance(options["pad"], list | tuple) and type(options["value"]) is int
        keeps = is_fixed and not options["value"] and len(options["pad"]) <= 2 * spatial
    elif kind in ("max_pool", "avg_pool"):
        keeps = options["rank"] <= spatial and not options.get("return_indices")
    else:
        keeps = kind == "div" or (kind == "interpolate" and spatial > 0)
    return space._replace(is_pooled=False) if keeps else None


def _pooled(node: fx.Node, space: Space) -> Space | None:
    options = op_of(node).options
    if "dim" not in options:  # adaptive pooling, whose name ends in its rank
        rank = getattr(node.target, "__name__", "")[-2:]
        return space._replace(is_pooled=True) if rank == f"{-1 - space.axis}d" else None
    if space.axis != -3 or type(options["keepdim"]) is not bool:
        return None
    return space._replace(is_pooled=True) if options["keepdim"] else Space(space.parts, -1)


def _feeds_only(node: fx.Node, space: Space, plan: Plan) -> bool:
    """Linear layers of that width show that a reshape has put the channels last."""
    flat = Space(space.parts, -1)
    return all(
        takes(plan.layers[user], flat)
        if user in plan.layers
        else op_of(user).kind in _POINTWISE
        and not facts(user).escapes
        and _feeds_only(user, space, plan)
        for user in data_users(node)
    )
