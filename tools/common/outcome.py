"""What the demo and the examples share: their options, and the table that they end with."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table

from fxquant.report.timing.clock import race


class Outcome(NamedTuple):
    score: float
    size: int  # in bytes
    run: Callable[[], Any]  # one inference, to be timed


def options_of(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for its files")
    parser.add_argument("--short", action="store_true", help="train briefly, and download nothing")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    return options


def size_of(file: Path) -> int:
    return file.stat().st_size


@torch.no_grad()
def show(metric: str, outcomes: dict[str, Outcome]) -> None:
    times = race({name: outcome.run for name, outcome in outcomes.items()}, 1, 3)
    table = Table("model", metric, "size", "latency")
    for name, (score, size, _) in outcomes.items():
        table.add_row(name, f"{score:.4g}", f"{size / 1e6:.2f} MB", f"{times[name]:.2f} ms")
    Console().print(table)
