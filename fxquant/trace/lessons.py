"""What failed attempts at a trace have shown must be left to run time."""

from dataclasses import dataclass, field
from types import CodeType

from fxquant.ir.reasons import Refusal

Site = tuple[CodeType, int]  # with an instruction's index
StateName = tuple[str, str]  # the class or module that has a variable, and its name


@dataclass
class Lessons:
    """They go by the code, so they hold for every mode and every layer of a class."""

    breaks: dict[tuple[Site, str], Refusal] = field(default_factory=dict)  # also by the callee
    state: set[StateName] = field(default_factory=set)  # what changes while the forward runs
    handlers: set[Site] = field(default_factory=set)  # that guard some op
    unrolled: set[Site] = field(default_factory=set)  # loops whose passes differ
    endless: set[Site] = field(default_factory=set)  # and those that nothing bounds

    def count(self) -> int:
        return sum(map(len, vars(self).values()))

    def copy(self) -> "Lessons":
        return Lessons(**{name: table.copy() for name, table in vars(self).items()})


class Restart(BaseException):
    """There is a new lesson, so the trace starts again."""
