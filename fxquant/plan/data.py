"""A plan: the rewriter carries it out, and the report shows it."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import fx

from fxquant.spec.formats import ActivationFormat, Layout, WeightFormat

Status = Literal["quantized", "passthrough", "float"]


@dataclass(frozen=True)
class ExampleOutput:
    """What one op gave on the example."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    macs: int = 0


@dataclass
class Row:
    """One op, as the user sees it."""

    name: str
    op: str
    status: Status
    pattern: str | None = None
    reason: str | None = None
    source: str | None = None
    inputs: list[str] = field(default_factory=list)  # the rows that feed it
    group: str | None = None  # the first row of its fusion
    island: str | None = None  # the first row of its float island
    quantizers: list[str] = field(default_factory=list)  # on its inputs and its output
    integer_kernel: bool = False
    weight: str | None = None  # the parameter's path
    passed_weights: list[str] = field(default_factory=list)  # to a function that runs as Python
    weight_count: int = 0
    weight_bits: int | None = None
    macs: int | None = None
    shape: tuple[int, ...] | None = None
    boundary_elements: int = 0  # that are quantized or dequantized for its island's sake


@dataclass(frozen=True)
class LayerPlan:
    layout: Layout
    format: WeightFormat
    norm: fx.Node | None  # the BatchNorm that folds into it
    grid: str | None  # the quantizer that its input lies on
    shape: tuple[int, ...]  # of the weight


@dataclass(frozen=True)
class Edge:
    """How one op gets one of its inputs."""

    action: Literal["quantize", "on_grid", "dequantize"]
    quantizer: str


@dataclass
class Plan:
    rows: dict[fx.Node, Row] = field(default_factory=dict)
    quantizers: dict[str, ActivationFormat] = field(default_factory=dict)
    edges: dict[fx.Node, dict[fx.Node, Edge]] = field(default_factory=dict)  # by user, then input
    outputs: dict[fx.Node, str] = field(default_factory=dict)  # the quantizer after a node
    absorbed: set[fx.Node] = field(default_factory=set)  # clamps that their quantizer performs
    layers: dict[fx.Node, LayerPlan] = field(default_factory=dict)
    arithmetic: set[fx.Node] = field(default_factory=set)  # adds, muls and cats to become modules
    gates: dict[fx.Node, str] = field(default_factory=dict)  # the quantizer inside a gated op
    # The quantizers that may scale channels, as only layers read them: the channel axis and count.
    balances: dict[str, tuple[int, int]] = field(default_factory=dict)
    equalized: dict[fx.Node, str] = field(default_factory=dict)  # layers that do it for theirs
    used_patterns: set[str] = field(default_factory=set)
