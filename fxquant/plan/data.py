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
    # The quantizers that may scale each channel, as only layers read them.
    smoothed: dict[str, Channels] = field(default_factory=dict)
    equalized: dict[fx.Node, str] = field(default_factory=dict)  # layers that do it for theirs
    # These two follow from the rest, for the report.
    rows: dict[fx.Node, Row] = field(default_factory=dict)
    used_patterns: set[str] = field(default_factory=set)


keep_version_1_names(globals())
