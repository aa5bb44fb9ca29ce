"""What the run of an example has shown, for the report."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from fxquant.ir.reasons import Break
from fxquant.spec.layout import Layout
from fxquant.stored import Stored

StepRole = Literal["op", "layer", "weight"]


@dataclass
class PythonStep(Stored):
    """One thing that Python code has done: an op, a call of a layer, or an op on a weight."""

    caller: str  # the path of the Python forward, or the name of a graph's call of Python
    role: StepRole
    what: str  # the op's kind, or the path of the layer or the weight
    owner: str | None  # the path of the module whose code it is
    source: str | None  # file:line
    inputs: tuple[int, ...]  # the indices of the steps that feed it
    shape: tuple[int, ...] | None
    macs: int = 0  # of an op
    arguments: dict[str, tuple[int, ...]] = field(default_factory=dict)  # a layer's inputs, by name


@dataclass
class ExampleRun(Stored):
    called: list[str] = field(default_factory=list)  # the regions that ran
    ran_python: set[str] = field(default_factory=set)
    direct_weights: dict[str, Layout | None] = field(default_factory=dict)  # read by Python code
    weight_macs: Counter[str] = field(default_factory=Counter)  # in Python code, by weight
    other_macs: Counter[str] = field(default_factory=Counter)  # by op or Python forward
    met_breaks: tuple[Break, ...] = ()
    python_steps: tuple[PythonStep, ...] = ()
