"""The forwards, functions and layer types that tracing keeps whole."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fxquant.ir.reasons import Refusal
from fxquant.stored import Stored
from fxquant.util.ownership import Owned


@dataclass
class TraceExclusions(Owned, Stored):
    """What is not traced through. Tracing adds to it. Paths are from the root model."""

    python: dict[str, Refusal] = field(default_factory=dict)
    whole_functions: set[str] = field(default_factory=set)
    leaf_types: tuple[type[nn.Module], ...] = ()
    leaf_functions: tuple[Callable[..., Any], ...] = ()

    def count(self) -> int:
        return len(self.python) + len(self.whole_functions)
