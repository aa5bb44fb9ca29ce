"""Measures a written file against the float model, on its runtime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.table import Table
from torch import Tensor, nn

from fxquant.analysis.fidelity import worst_decibels
from fxquant.cli.quantize.reader import Samples
from fxquant.deployment import registry
from fxquant.errors import ExportError, FallbackWarning, warn
from fxquant.report import wording
from fxquant.report.timing.clock import race
from fxquant.report.timing.inference import in_float
from fxquant.spec.targets import Target
from fxquant.tuning.outcome import Outcome
from fxquant.util import terminal, warning_filters
from fxquant.util.values import Arguments, tensors_in

Deployed = Callable[[Arguments], Sequence[Tensor]]


@dataclass
class Results:
    sqnr: float | None  # None if no output is float
    samples: int
    sizes: tuple[int, int]  # in bytes: of the float weights, and of the files
    times: dict[str, float]  # in ms: "float" and "file", as far as they were measured

    def table(self, name: str, outcome: Outcome) -> Table:
        sqnr = "no float output" if self.sqnr is None else f"{self.sqnr:.1f} dB"
        times = (
            f"{self.times[key]:.3g} ms" if key in self.times else "not measured"
            for key in ("float", "file")
        )
        shares = {
            "Weights in integers": outcome.integer_weight_share,
            "Layers' multiply-accumulates in integers": outcome.integer_mac_share,
        }
        threads = torch.get_num_threads()
        rows = [
            (f"SQNR on {self.samples} held-out samples", "", sqnr),
            ("Size", *(f"{size / 1e6:.3g} MB" for size in self.sizes)),
            (f"Latency, {threads} thread{'s' * (threads > 1)}", *times),
            *((k, "0%", wording.percent(v)) for k, v in shares.items() if v is not None),
        ]
        return terminal.table(("", "float", name), rows)


@torch.no_grad()
def measure(
    model: nn.Module, deployed: Deployed, held_out: Samples, target: Target, files: Sequence[Path]
) -> Results:
    calls, wanted, got = list(held_out.like_the_example()), [], []
    for call in calls:
        pairs = zip(tensors_in(call.feed(model)), deployed(call), strict=False)
        floats = [(x.float(), y.float()) for x, y in pairs if x.is_floating_point()]
        wanted.append([x for x, _ in floats])
        got.append([y for _, y in floats])
    weights = {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}
    sizes = sum(weights.values()), sum(file.stat().st_size for file in files)
    times = {}
    if not registry.by_name(target.runtime).backend.is_emulated:
        times = race({"file": lambda: deployed(calls[0])} | _float_twin(model, calls[0], target))
    return Results(worst_decibels(wanted, got), len(held_out.rows), sizes, times)


def _float_twin(
    model: nn.Module, call: Arguments, target: Target
) -> dict[str, Callable[[], object]]:
    try:
        with warning_filters.ignored():  # the file's export has given the same ones
            exact = in_float(model, call.kwargs or call.args, target)
    except ExportError as error:
        warn(FallbackWarning(f"The float model was not timed, as the runtime refuses it: {error}"))
        return {}
    return {"float": lambda: exact(*call.args, **call.kwargs)}
