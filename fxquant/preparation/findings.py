"""What the run of an example has shown, for the report."""

from collections import Counter
from dataclasses import dataclass, field

from fxquant.ir.reasons import Break
from fxquant.spec.layout import Layout
from fxquant.stored import Stored


@dataclass
class ExampleRun(Stored):
    called: list[str] = field(default_factory=list)  # the regions that ran
    ran_python: set[str] = field(default_factory=set)
    direct_weights: dict[str, Layout | None] = field(default_factory=dict)  # read by Python code
    weight_macs: Counter[str] = field(default_factory=Counter)  # in Python code, by weight
    other_macs: Counter[str] = field(default_factory=Counter)  # by op or Python forward
    met_breaks: tuple[Break, ...] = ()
