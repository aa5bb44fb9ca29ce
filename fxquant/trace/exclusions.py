"""The forwards, functions and layer types that tracing keeps whole."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from fxquant.ir.reasons import Refusal
from fxquant.stored import Stored
from fxquant.trace.lessons import Lessons
from fxquant.util.ownership import Owned


@dataclass
class TraceExclusions(Owned, Stored):
    """What is not traced through. Tracing adds to it. Paths are from the root model."""

    python: dict[str, Refusal] = field(default_factory=dict)
    whole_functions: set[str] = field(default_factory=set)
    leaf_types: tuple[type[nn.Module], ...] = ()
    leaf_functions: tuple[Callable[..., Any], ...] = ()
    lessons: Lessons = field(default_factory=Lessons)

    def count(self) -> int:
        return len(self.python) + len(self.whole_functions) + self.lessons.count()

    def copy(self) -> "TraceExclusions":
        python, whole = dict(self.python), set(self.whole_functions)
        return replace(self, python=python, whole_functions=whole, lessons=self.lessons.copy())

    def _to_data(self) -> dict[str, Any]:
        """The lessons hold code, and tracing finds them again."""
        return {name: value for name, value in vars(self).items() if name != "lessons"}

    def _from_data(self, data: dict[str, Any]) -> None:
        vars(self).update(data, lessons=Lessons())
