"""Fair timing, and its result."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rich.console import Group, RenderableType

from fxquant.util import terminal


def race(
    contenders: Mapping[str, Callable[[], Any]], seconds: float = 2.0, least_rounds: int = 5
) -> dict[str, float]:
    """The median milliseconds of each. They take turns, so that a busy machine slows them alike."""
    for run in (*contenders.values(), *contenders.values()):
        run()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or min(map(len, times.values())) < least_rounds:
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(each) for name, each in times.items()}


@dataclass
class Timing:
    key: str
    verdict: str
    figures: dict[str, float]
    rows: list[dict[str, Any]]

    def to_dict(self) -> dict[str, Any]:
        return {"verdict": self.verdict, **self.figures, "rows": self.rows}

    def renderable(self) -> RenderableType:
        if not self.rows:
            return terminal.plain(self.verdict, "bold")
        return Group(terminal.plain(self.verdict, "bold"), terminal.table(*self.table()))

    def table(self) -> tuple[list[str], list[list[str]]]:
        header = [key.replace("_", " ") for key in next(iter(self.rows), ())]
        return header, [list(map(_cell, row.values())) for row in self.rows]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2f}"
    return f"{value:,}" if isinstance(value, int) else str(value or "")
