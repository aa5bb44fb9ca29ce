"""A plan: the rewriter carries it out, and the report shows it."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import fx

from fxquant.ir.reasons import Reason
from fxquant.ir.rows import Row, Status
from fxquant.spec.formats import ActivationFormat, WeightFormat
from fxquant.spec.layout import Layout
from fxquant.stored import Stored, keep_version_1_names

# "reuse": the value has been rounded by that quantizer already.
Action = Literal["quantize", "reuse", "dequantize"]


@dataclass(frozen=True)
class ExampleOutput(Stored):
    """What one op gave on the example."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    macs: int = 0


@dataclass(frozen=True)
class Verdict:
    """What becomes of one op."""

    status: Status
    has_integer_kernel: bool = False
    pattern: str | None = None
    group: fx.Node | None = None  # the first op of its fusion
    reason: Reason | None = field(default=None, compare=False)


@dataclass(frozen=True)
class LayerPlan:
    layout: Layout
    format: WeightFormat
    norm: fx.Node | None  # the BatchNorm that folds into it
    input_quantizer: str | None
    shape: tuple[int, ...]  # of the weight


@dataclass(frozen=True)
class Edge:
    """How one op gets one of its inputs."""

    action: Action
    quantizer: str


class Channels(NamedTuple):
    axis: int  # from the end
    size: int
    # The quantizers that store its factors, end to end. Without any, it stores its own.
    holders: tuple[str, ...] = ()


class Factors(NamedTuple):
    """Those of a quantizer, on an axis of some value."""

    quantizer: str
    axis: int


@dataclass
class Scaling:
    """Where values are divided by smoothing factors, and where they are multiplied again."""

    quantizers: set[str] = field(default_factory=set)  # those that can have factors
    results: dict[fx.Node, Factors] = field(default_factory=dict)  # before any output quantizer
    readers: set[fx.Node] = field(default_factory=set)  # layers that make up for their input's
    # By value and quantizer: the axis on which that divides, and what is undone before it.
    dividing: dict[tuple[fx.Node, str], int] = field(default_factory=dict)
    restored_for_quantizer: dict[tuple[fx.Node, str], Factors] = field(default_factory=dict)
    restored_for_op: dict[tuple[fx.Node, fx.Node], Factors] = field(default_factory=dict)
    restored_at_once: dict[fx.Node, Factors] = field(default_factory=dict)
    # An op's name (or none), a quantizer whose factors take its values off that quantizer's
    # steps, and whether that costs an integer kernel.
    endangered: list[tuple[str, str, bool]] = field(default_factory=list)


@dataclass
class Plan:
    verdicts: dict[fx.Node, Verdict] = field(default_factory=dict)
    quantizers: dict[str, ActivationFormat] = field(default_factory=dict)
    edges: dict[fx.Node, dict[fx.Node, Edge]] = field(default_factory=dict)  # by user, then input
    outputs: dict[fx.Node, str] = field(default_factory=dict)  # the quantizer after a node
    absorbed: set[fx.Node] = field(default_factory=set)  # clamps that their quantizer performs
    layers: dict[fx.Node, LayerPlan] = field(default_factory=dict)
    arithmetic: set[fx.Node] = field(default_factory=set)  # adds, muls and cats to become modules
    gates: dict[fx.Node, str] = field(default_factory=dict)  # the quantizer inside a gated op
    # The quantizers to which this graph gives a factor for each channel.
    smoothed: dict[str, Channels] = field(default_factory=dict)
    equalized: dict[fx.Node, str] = field(default_factory=dict)  # layers that divide by them
    # These follow from the rest.
    scaling: Scaling = field(default_factory=Scaling)
    rows: dict[fx.Node, Row] = field(default_factory=dict)
    used_patterns: set[str] = field(default_factory=set)


keep_version_1_names(globals())
