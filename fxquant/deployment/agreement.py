"""Checks promise 2: the runtime computes what was simulated. docs/export-check.md says how."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.deployment import notes, sizes, tolerance
from fxquant.deployment.call import Call, Capture, Condition, Result
from fxquant.deployment.expectation import Expectation
from fxquant.deployment.protocol import KnownRunner, Runner
from fxquant.deployment.tolerance import WHOLE, Verdict
from fxquant.errors import ExportError, first_line

Deployed = Callable[[Call], Sequence[Tensor]]
_NUDGED_RUNS, _FAR_RUNS = 8, 12
_HOPELESS = 4  # times the noise, which more such runs will not explain
_NEIGHBOURS, _CONFIRMATIONS = 3, 2
_BLIND = 0.5  # an error of this share that rounding explains would hide any fault
_MOST_VALUES = 5e7  # rounded in one run at another size, unless the example itself has more
_LONGEST_AXIS = 8192  # attention grows with its square
_ADVICE = (
    "Nothing was kept. If the target is your own, it may claim what the runtime does not do; if "
    "not, please report this."
)


class _Occasion(NamedTuple):
    """How an error speaks of an input."""

    name: str
    advice: str = _ADVICE
    is_resized: bool = False


def on_tensors(run: Runner) -> Deployed:
    return lambda call: run([tensor.clone() for tensor in call.tensors])


def check_agreement(
    expected: Expectation, deployed: Deployed, runtime: str, runner: object
) -> list[str]:
    """Raise ``ExportError`` unless the two agree. Return a sentence for each thing not compared.

    ``runner`` is what the back end has returned, and ``deployed`` calls it.
    """
    notes.warn_of_lost_quantizers(runtime, expected.lost_quantizers())  # it may explain a fault
    check = _Check(expected, deployed, runtime, runner)
    with torch.no_grad():
        check.same_size()
        for capture in expected.example.captures[-1:]:
            check.other_sizes(capture)
    return check.gaps()


class _Check:
    def __init__(
        self, expected: Expectation, deployed: Deployed, runtime: str, runner: object
    ) -> None:
        self.known = runner if isinstance(runner, KnownRunner) else None
        self.float_error = 0.0  # the runtime's own, once a difference has needed it
        self.expected, self.simulation = expected, expected.simulation
        self.deployed, self.runtime = deployed, runtime
        self.compared: set[int] = set()  # the outputs on which a fault would have shown
        self.notes: list[str] = []

    def same_size(self) -> None:
        seen: list[tuple[list[Tensor], list[Tensor]]] = []
        lent: list[tuple[Tensor, Tensor]] = []
        for index, (call, wanted) in enumerate(self.expected.calls):
            occasion = _Occasion("an input from the calibrated ranges" if index else "the example")
            try:
                given = self._run(call, occasion)
            except _DeclinedError as declined:
                if not index:
                    raise declined.error from None
                self.notes.append(f"it was not compared on {occasion.name}: {declined.error}")
                continue
            got = [tensor.clone() for tensor in given]
            self._compare(call, wanted, got, occasion)
            seen.append((wanted, got))
            lent += zip(given, got, strict=True) if not index else ()
        if len(self.expected.calls) == 1 and self.expected.example.tensors:
            self.notes.append("the model rejects each input that was drawn for it, so only the "
                              "example was compared")  # fmt: skip
        if not all(tolerance.is_close(copy, tensor) for tensor, copy in lent):
            raise ExportError(f"{self.runtime} overwrites the outputs of earlier calls. {_ADVICE}")
        self._refuse_constant_outputs(seen)

    def other_sizes(self, capture: Capture) -> None:
        example = self.expected.example
        axes, tried = sizes.free_axes(example, capture), list[sizes.Sizes]()
        values = max(self.expected.values, sum(tensor.numel() for tensor in example.tensors), 1)

        def try_out(chosen: sizes.Sizes, condition: Condition | None = None) -> bool:
            if chosen in tried:
                return True
            call = self.expected.inputs.drawn(resized := sizes.resized(example, chosen))
            if (result := self.simulation.attempt(call)) is None:
                result = self.simulation.attempt(call := resized)
            if result is None:
                return False
            broken = [c for c in capture.conditions if not sizes.holds(c, chosen, axes, capture)]
            lines = [c.source for c in (condition, *broken) if c] + [c.cause for c in broken]
            source = next(filter(None, lines), None)
            advice = (
                f"The code {f'at {source}' if source else 'of the model'} may branch on a size, or "
                "turn one into a Python number, and a file holds only what it did on the example. "
                "Rewrite that with tensor ops, or export without freeing this axis."
            )
            occasion = _Occasion(f"an input of {sizes.describe(chosen)}", advice, is_resized=True)
            self._compare(call, result.outputs, self._run(call, occasion), occasion)
            tried.append(chosen)
            return True

        for axis in axes:
            found = [
                any(try_out({axis: size}) for size in candidates)
                for candidates in sizes.larger_and_smaller(axis.size, self.expected.is_large)
            ]
            # A model may need two axes to be equal, as for a square image.
            twins = [each for each in axes if each.size == axis.size]
            if not any(found) and not try_out(dict.fromkeys(twins, 2 * axis.size)):
                self.notes.append(
                    f"the model rejects each other {axis.name} that was tried, so only "
                    f"{axis.size} was compared"
                )
        for condition, chosen in sizes.beyond_conditions(axes, capture):
            if any(not sizes.holds(condition, each, axes, capture) for each in tried):
                continue
            if _is_affordable(chosen, values):
                try_out(chosen, condition)
            else:
                self.notes.append(
                    f"the code{f' at {condition.source}' if condition.source else ''} takes "
                    f"another path from {sizes.describe(chosen)} on, which is too large to compare"
                )
        if len(axes) > 1:
            far = (p for p in sizes.far_beyond(axes, capture) if _is_affordable(p[1], values))
            for condition, chosen in itertools.islice(far, _FAR_RUNS):
                try_out(chosen, condition)

    def gaps(self) -> list[str]:
        count = len(self.expected.calls[0][1])
        if blind := sorted(set(range(count)) - self.compared):
            self.notes.append(
                f"output {', '.join(map(str, blind))} was empty, not a number, or so noisy that "
                "it would hide a fault, on each input"
            )
        if self.expected.state.is_random:
            self.notes.append("the model draws random numbers, so it was compared only roughly")
        return list(dict.fromkeys(self.notes))

    def _run(self, call: Call, occasion: _Occasion) -> list[Tensor]:
        try:
            return [tolerance.as_real(tensor) for tensor in self.deployed(call)]
        except Exception as error:  # runtimes' errors share no other base
            if isinstance(error, ExportError) and not occasion.is_resized:
                raise _DeclinedError(error) from None
            raise ExportError(
                f"{self.runtime} fails on {occasion.name}, which the converted model takes "
                f"({first_line(error)}). {occasion.advice}"
            ) from error

    def _compare(
        self, call: Call, wanted: list[Tensor], got: list[Tensor], occasion: _Occasion
    ) -> None:
        """A tie breaks by chance, and a fault persists. So one counts if near inputs show it."""
        verdicts = self._verdicts(call, wanted, got, occasion)
        votes = {(i, place): 0 for i, verdict in enumerate(verdicts) for place in verdict.faults}
        for left in reversed(range(_NEIGHBOURS if votes else 0)):
            again = self._near(call, occasion)
            for index, place in votes:
                is_known = again is not None and index < len(again)
                votes[index, place] += not is_known or bool({place, WHOLE} & again[index].faults)  # type: ignore[index]
            for (index, place), count in sorted(votes.items()):
                if count >= _CONFIRMATIONS:
                    problem = _difference(wanted[index], got[index], verdicts[index], place)
                    self._refuse_unless_rough(call, index, problem, occasion)
                    return self._compare(call, wanted, got, occasion)
            if max(votes.values()) + left < _CONFIRMATIONS:
                break
        for index, (verdict, output) in enumerate(zip(verdicts, wanted, strict=True)):
            if verdict.error < _BLIND and not verdict.faults and not output.isnan().all():
                self.compared.add(index)
        return None

    def _refuse_unless_rough(
        self, call: Call, index: int, problem: str, occasion: _Occasion
    ) -> None:
        """A runtime with rough float ops gets a second try, with their error allowed for."""
        known = self.known
        if known is None or known.float_error <= self.float_error:
            advice = known and known.advice and known.advice(call.tensors)
            raise ExportError(
                f"Output {index} of {self.runtime} differs from the converted model's on "
                f"{occasion.name}: {problem}. {advice or occasion.advice}"
            )
        self.float_error = known.float_error
        self.notes.append(
            f"output {index} differs ({problem}), and so {self.float_error:.0%} was allowed for "
            "the runtime's rough float ops"
        )

    def _near(self, call: Call, occasion: _Occasion) -> list[Verdict] | None:
        near = self.expected.inputs.near(call)
        if (result := self.simulation.attempt(near)) is None:
            return None
        try:
            return self._verdicts(near, result.outputs, self._run(near, occasion), occasion)
        except _DeclinedError:
            return None

    def _verdicts(
        self, call: Call, wanted: list[Tensor], got: list[Tensor], occasion: _Occasion
    ) -> list[Verdict]:
        """It makes only as many other runs as it takes to explain the differences."""
        if len(got) != len(wanted):
            raise ExportError(
                f"{self.runtime} gives {len(got)} outputs on {occasion.name}, and the converted "
                f"model {len(wanted)}. {occasion.advice}"
            )
        wanted = list(map(tolerance.as_real, wanted))
        # squeeze() drops a batch of one, where the file keeps it.
        pairs = zip(wanted, got, strict=True)
        if occasion.is_resized and any(x.dim() != y.dim() for x, y in pairs):
            self.notes.append(
                f"on {occasion.name} the model squeezes an axis that the file keeps, so only the "
                "values were compared"
            )
        got = [
            y.reshape(x.shape)
            if (occasion.is_resized or x.numel() == 1) and x.squeeze().shape == y.squeeze().shape
            else y
            for x, y in zip(wanted, got, strict=True)
        ]
        for index, scale in enumerate(self.known.output_steps if self.known else ()):
            got[index] = tolerance.without_rounding(wanted[index], got[index], scale)
        judge = functools.partial(tolerance.judge, float_error=self.float_error)
        verdicts = [judge(x, y, x, [x], True) for x, y in zip(wanted, got, strict=True)]

        def outputs(result: Result | None) -> list[Tensor]:
            if result is None or len(result.outputs) != len(wanted):
                return wanted
            return list(map(tolerance.as_real, result.outputs))

        centre, runs = wanted, list[list[Tensor]]()
        for step in range(-self.simulation.has_fine_quantizers, _NUDGED_RUNS):
            pending = [i for i, verdict in enumerate(verdicts) if verdict.faults]
            if step >= 2:  # the first two have broken each near tie both ways
                pending = [i for i in pending if not _is_hopeless(verdicts[i], wanted[i])]
            if not pending:
                break
            if step < 0:
                centre, runs = outputs(self.simulation.unrounded(call)), [wanted]
            else:
                runs.append(outputs(self.simulation.nudged(call, step)))
            for i in pending:
                others, is_early = [run[i] for run in runs], step < _NUDGED_RUNS - 1
                verdicts[i] = judge(wanted[i], got[i], centre[i], others, is_early)
        return verdicts

    def _refuse_constant_outputs(self, seen: list[tuple[list[Tensor], list[Tensor]]]) -> None:
        """However noisy a model is, a correct runtime's outputs move when its own do."""
        if len(seen) < 2 or self.expected.state.is_random:
            return
        (wanted, got), *others = seen
        for index, first in enumerate(map(tolerance.as_real, wanted)):
            later = [tolerance.as_real(each[index]) for each, _ in others if index < len(each)]
            moves = any(
                each.shape == first.shape
                and each.ne(first).sum() > max(8, first.numel() / 2)
                and not tolerance.is_close(first, each)
                for each in later
            )
            results = (each[index] for _, each in others if index < len(each))
            if moves and all(map(got[index].equal, results)):
                raise ExportError(
                    f"Output {index} of {self.runtime} is the same for every input, and so differs "
                    f"from the converted model's. {_ADVICE}"
                )


class _DeclinedError(Exception):
    """A back end has refused one input on purpose, as for an accumulator that overflows."""

    def __init__(self, error: ExportError) -> None:
        self.error = error


def _is_affordable(chosen: sizes.Sizes, values: int) -> bool:
    growth = math.prod(size / max(axis.size, 1) for axis, size in chosen.items())
    are_short = all(size <= max(_LONGEST_AXIS, 2 * axis.size) for axis, size in chosen.items())
    return bool(chosen) and are_short and growth <= max(4, _MOST_VALUES / values)


def _is_hopeless(verdict: Verdict, wanted: Tensor) -> bool:
    is_gross = verdict.error > _HOPELESS * verdict.explained and WHOLE in verdict.faults
    return is_gross and wanted.is_floating_point() and wanted.numel() >= _HOPELESS**2


def _difference(wanted: Tensor, got: Tensor, verdict: Verdict, place: tolerance.Place) -> str:
    if math.isinf(verdict.error):
        return f"its shape is {tuple(got.shape)}, not {tuple(wanted.shape)}"
    if place != WHOLE:
        return f"most values at index {place[1]} of axis {place[0]} are wrong"
    error = f"{verdict.error:.1%}" if verdict.error < 1e3 else "far more than its size"
    return f"by {error}, where rounding explains {verdict.explained:.1%}"
