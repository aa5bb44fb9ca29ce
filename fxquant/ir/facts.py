"""What the stages know of each node. Only this module touches ``node.meta``."""

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from torch import fx

from fxquant.ir.op import Op
from fxquant.ir.reasons import Refusal
from fxquant.ir.value_type import ValueType

_NODE_FACTS, _CALL_FACTS = "fxquant", "fxquant_call"
_UNDESCRIBED = Op("unknown")


@dataclass(frozen=True)
class Origin:
    """Where a node comes from."""

    owner: str  # the path, from the traced module, of the module whose forward made it
    position: tuple[str, int] | None  # the user's function and bytecode offset
    source: str | None  # file:line


@dataclass(slots=True)
class NodeFacts:
    """Of a node in a traced graph. Each stage fills in its own fields."""

    # trace
    value_type: ValueType
    origin: Origin
    fallback: Refusal | None = None  # why it is a break
    # normalize
    op: Op = _UNDESCRIBED
    is_constant: bool = False  # the same on every call, as long as the parameters are
    memory: Hashable = None  # equal for nodes whose tensors may overlap
    is_written: bool = False  # some op writes to its memory
    escapes: bool = False  # it is written to, or code outside the graph can see it
    # match
    rewritten_by: str | None = None  # the rewrite pattern that made it
    # naming
    name: str = ""  # the same in every mode
    number: int = 0  # at the end of its name, to tell it from its namesakes
    layer: str = ""  # the path of the module whose settings apply to it
    path: str = ""  # of what a get_attr reads, from the root
    weight_path: str | None = None
    weight_shape: tuple[int, ...] | None = None
    holds_weights: bool = False  # it is a call of Python code that has weights


@dataclass(frozen=True)
class CallFacts:
    """Of a node in a rewritten graph, for conversion and back ends."""

    name: str = ""
    kind: str | None = None  # None unless the op only computes a result
    # The inputs that an earlier quantizer has rounded: each one's index, and that module's path.
    quantized_inputs: tuple[tuple[int, str], ...] = ()
    source: str | None = None  # file:line
    # If its result is divided by smoothing factors: the path of their quantizer, and the axis.
    factors: tuple[str, int] | None = None
    # On the output node, the graph's `Scaling.endangered`, with each quantizer's path.
    endangered: tuple[tuple[str, str, bool], ...] = ()


def facts(node: fx.Node) -> NodeFacts:
    return node.meta[_NODE_FACTS]


def set_facts(node: fx.Node, new: NodeFacts) -> None:
    node.meta[_NODE_FACTS] = new


def call_facts(node: fx.Node) -> CallFacts:
    return node.meta.get(_CALL_FACTS) or CallFacts()


def set_call_facts(node: fx.Node, new: CallFacts) -> None:
    node.meta = {_CALL_FACTS: new}


def copy_node(graph: fx.Graph, node: fx.Node, inputs: Callable[[fx.Node], fx.Node]) -> fx.Node:
    """A copy with facts of its own, which ``graph.node_copy`` would share."""
    new = graph.node_copy(node, inputs)
    set_facts(new, dataclasses.replace(facts(node)))
    return new


def op_of(node: fx.Node) -> Op:
    return facts(node).op


def is_metadata(node: fx.Node) -> bool:
    """Whether the node is a size, a dtype or a check, and so holds no tensor."""
    known = facts(node)
    return known.value_type in (ValueType.NUMBER, ValueType.SHAPE) or known.op.kind == "metadata"


def is_constant(value: object) -> bool:
    return not isinstance(value, fx.Node) or facts(value).is_constant


def data_users(node: fx.Node) -> list[fx.Node]:
    """The users that look at the values, and not merely at the shape."""
    return [user for user in node.users if not is_metadata(user)]
