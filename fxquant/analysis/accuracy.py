"""Tells the user when quantization has ruined a model's outputs, and which layers are to blame."""

import contextlib
import glob
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from fxquant.analysis.blame import culprits
from fxquant.analysis.fidelity import Fidelity
from fxquant.analysis.passthrough import PassthroughWatch, has_passthrough_rules
from fxquant.analysis.sites import Census, Site
from fxquant.analysis.trials import Call, Incomparable, Trials, row_norms
from fxquant.errors import AccuracyWarning, warn
from fxquant.prepared.parts import parts_of
from fxquant.util.values import Arguments

_FAR_SHARE = 0.05
_LOW_BITS = 6
_FEWEST_STEPS = 8  # of 256
_RECALIBRATE = "fxquant.calibrate(prepared, loader) on inputs preprocessed as in deployment"


class Excerpt(NamedTuple):
    """A few rows of the data."""

    calls: Sequence[Call]
    norms: Sequence[Tensor] = ()  # the `row_norms` that they had within their batch, if known

    def stands_for_batch(self, outputs: list[Tensor]) -> bool:
        """Not if rows affect each other, or the model keeps state or draws numbers."""
        alone = row_norms(outputs)
        return 0 < len(alone) == len(self.norms) and all(
            a.shape == b.shape and a.allclose(b, rtol=1e-3, atol=0)
            for a, b in zip(alone, self.norms, strict=True)
        )


def warn_if_ruined(converted: nn.Module, example: Arguments, is_stateless: bool = False) -> None:
    """Warn if rounding ruins the outputs on the example, or it lies far outside the ranges.

    The float weights are gone, so the reference has the integer weights and float activations.
    ``calibrate`` has judged the weights. A false passthrough rule raises ``PatternError``.
    ``is_stateless`` is for a model that is known to repeat itself, and spares copies and a run.
    """
    root = parts_of(converted, "export").root
    check_passthrough_rules(root, [example.feed])
    with _saying_if_incomparable("on the example"):
        fidelity, census = _with_census(trials := Trials(root, [example.feed], is_stateless))
        far = [site for site in census.sites.values() if site.far_share > _FAR_SHARE]
        if far:
            warn(AccuracyWarning(_outside(far, fidelity)))
        elif fidelity.is_ruined(leniency := _leniency(census)):
            where = "the example"
            if trials.guesses_weights:
                where += ", going by the size of the weights' steps"
            quick = (trials, fidelity) if is_stateless else _repeatable(trials, fidelity)
            _warn_of_ruin(where, fidelity, census, quick, leniency)


def _leniency(census: Census) -> float:
    """An example is often a dummy. And training at few bits makes a model rely on its rounding."""
    is_low_bit = any(s.bits <= _LOW_BITS for s in census.sites.values() if s.range is not None)
    return 9.0 if is_low_bit else 3.0


def warn_if_ruined_by_calibration(
    root: nn.Module, excerpts: Sequence[Excerpt], whole: Sequence[Call], budget: float
) -> None:
    """The excerpts get ever smaller. The first can clear the model, and any can condemn it.

    ``whole`` is run only if they leave a doubt. ``budget`` counts trials.
    """
    where = "the calibration data"
    with _saying_if_incomparable(f"on {where}"):
        ruined: list[tuple[Trials, Fidelity]] = []
        # Rows that were cut out of a batch may be no valid input.
        with contextlib.suppress(Incomparable):
            for excerpt in excerpts:
                trials = Trials(root, excerpt.calls, shares_copy=True)
                census = Census(trials.store, trials.guesses_weights)
                fidelity = trials.fidelity(watch=census if excerpt.norms else None)
                if fidelity.is_ruined():
                    ruined.append((trials, fidelity))
                elif not ruined:
                    return
                is_plain = fidelity.is_plainly_ruined and all(
                    f.is_plainly_ruined for _, f in ruined
                )
                if is_plain and excerpt.stands_for_batch(trials.reference[0]):
                    _warn_of_ruin(where, ruined[0][1], census, (trials, fidelity), 0, budget)
                    return
        fidelity, census = _with_census(trials := Trials(root, whole))
        if fidelity.is_ruined():
            quick = _repeatable(*ruined[-1] if ruined else (trials, fidelity))
            _warn_of_ruin(where, fidelity, census, quick, 0, budget)


def warn_if_trials_show_ruin(trials: Trials, where: str) -> None:
    with _saying_if_incomparable(f"on {where}"):
        fidelity, census = _with_census(trials)
        if fidelity.is_ruined():
            _warn_of_ruin(where, fidelity, census, _repeatable(trials, fidelity), 0)


def _with_census(trials: Trials) -> tuple[Fidelity, Census]:
    census = Census(trials.store, trials.guesses_weights)
    return trials.fidelity(watch=census), census


def _repeatable(trials: Trials, fidelity: Fidelity) -> tuple[Trials, Fidelity]:
    """These trials; or, for a model that keeps state, ones that each start from a new copy."""
    if trials.repeats_itself():
        return trials, fidelity
    trials = Trials(trials.root, trials.calls)
    if not trials.repeats_itself():
        raise Incomparable("it gives other outputs each time, even without rounding")
    return trials, trials.fidelity()


def check_passthrough_rules(root: nn.Module, calls: Sequence[Call]) -> None:
    if has_passthrough_rules(parts_of(root, "calibrate")):
        watch = PassthroughWatch()
        with _saying_if_incomparable("to test its passthrough rules"):
            Trials(root, calls).fidelity(watch=watch)
        watch.raise_if_wrong()


def warn_unchecked(where: str, reason: str) -> None:
    warn(
        AccuracyWarning(
            f"The quantized model could not be compared with float {where}, because {reason}. Its "
            "accuracy is unchecked: score it with your own metric before you deploy it."
        )
    )


@contextlib.contextmanager
def _saying_if_incomparable(where: str) -> Iterator[None]:
    try:
        yield
    except Incomparable as error:
        warn_unchecked(where, str(error))


def _outside(far: list[Site], fidelity: Fidelity) -> str:
    first, others = far[0], len(far) - 1
    return (
        f"The example lies far outside the calibrated ranges: {first.what} spans "
        f"{_span(first.values)}, and its range is {_span(first.range)}"
        f"{f' (and {others} more after it)' if others else ''}. On it the outputs' SQNR is "
        f"{fidelity}. Give a real input as the example. If it is one, run "
        f"{_RECALIBRATE}, and convert again."
    )


def _warn_of_ruin(
    where: str,
    fidelity: Fidelity,
    census: Census,
    quick: tuple[Trials, Fidelity],
    leniency: float,
    budget: float = math.inf,
) -> None:
    """``quick`` is the least data that has shown it, on which the culprits are sought."""
    trials, on_quick = quick
    blamed = culprits(trials, list(census.sites.values()), on_quick, leniency, budget)
    outcome = "makes the outputs a constant" if fidelity.is_constant else "ruins the outputs"
    text = [f"On {where}, quantization {outcome}: their SQNR is {fidelity}."]
    sites = [site for site, _ in blamed]
    each = ", ".join(f"{site.what} ({alone.decibels:.1f} dB alone)" for site, alone in blamed)
    if is_spread := not any(alone.is_ruined(leniency) for _, alone in blamed):
        text.append(f"The noise comes from many layers{f', such as {each}' if each else ''}.")
    else:
        text.append(f"To blame: {each}.")
    text += _remedies(sites, census)
    text.append("fxquant.quantize(model, loader, min_sqnr=...) repairs a model by itself.")
    if not is_spread:
        layers = list(dict.fromkeys(glob.escape(name) for site in sites for name in site.layers))
        text.append(f"To keep those layers in float, use fxquant.Config(keep_float={layers!r}).")
    warn(AccuracyWarning(" ".join(text)))


def _remedies(blamed: list[Site], census: Census) -> Iterator[str]:
    for site in blamed:
        if site.steps_used is not None and site.steps_used < _FEWEST_STEPS * 2 ** (site.bits - 8):
            yield (
                f"A typical sample spans {site.steps_used:.2g} steps of the range of {site.what}, "
                f"{_span(site.range)}: look for outliers or another scale in the data, and run "
                f"{_RECALIBRATE}."
            )
            break
    bits = min((*census.weight_bits, *(site.bits for site in census.sites.values())), default=8)
    if bits <= _LOW_BITS:
        yield (
            f"At {bits} bits, run fxquant.refine(prepared, loader) after calibrating; if that is "
            "not enough, the prepared model needs training."
        )


def _span(ends: tuple[float, float] | None) -> str:
    assert ends is not None
    return f"{ends[0]:.3g} to {ends[1]:.3g}"
