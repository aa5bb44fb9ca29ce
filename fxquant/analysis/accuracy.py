"""Tells the user when quantization has ruined a model's outputs, and which layers are to blame."""

import contextlib
import glob
from collections.abc import Iterator, Sequence

from torch import nn

from fxquant.analysis.blame import culprits
from fxquant.analysis.fidelity import Fidelity
from fxquant.analysis.sites import Census, Site
from fxquant.analysis.trials import Call, Incomparable, Trials
from fxquant.errors import AccuracyWarning, warn
from fxquant.prepared.parts import parts_of
from fxquant.util.values import Arguments

_FAR_SHARE = 0.05
_LOW_BITS = 6
_FEWEST_STEPS = 16  # of 256
_REPEATS_DB = 20.0
_RECALIBRATE = "fxquant.calibrate(prepared, loader) on inputs preprocessed as in deployment"


def warn_if_ruined(converted: nn.Module, example: Arguments) -> None:
    """Warn if rounding ruins the outputs on the example, or it lies far outside the ranges.

    The float weights are gone, so the reference has the integer weights and float activations.
    ``calibrate`` has judged the weights.
    """
    with _saying_if_incomparable("on the example"):
        trials = Trials(parts_of(converted, "export").root, [example.feed])
        fidelity = trials.fidelity(watch=(census := Census(trials.store)))
        far = [site for site in census.sites.values() if site.far_share > _FAR_SHARE]
        if far:
            warn(AccuracyWarning(_outside(far, fidelity)))
        elif fidelity.is_ruined:
            _require_repeats(trials)
            blamed = culprits(trials, list(census.sites.values()), fidelity)
            warn(AccuracyWarning(_ruin(fidelity, "the example", blamed, census)))


def warn_if_ruined_by_calibration(
    root: nn.Module, glance: Sequence[Call], whole: Sequence[Call]
) -> None:
    """``glance`` is a few rows of the data. Only if they look ruined is ``whole`` run."""
    with _saying_if_incomparable("on the calibration data"):
        quick = None
        # Rows that were cut out of a batch may be no valid input.
        with contextlib.suppress(Incomparable):
            if not (first := (trials := Trials(root, glance)).fidelity()).is_ruined:
                return
            quick = trials, first
        trials = quick[0] if quick and glance is whole else Trials(root, whole)
        fidelity = trials.fidelity(watch=(census := Census(trials.store)))
        if fidelity.is_ruined:
            cheapest, figure = quick or (trials, fidelity)
            _require_repeats(cheapest)
            blamed = culprits(cheapest, list(census.sites.values()), figure)
            warn(AccuracyWarning(_ruin(fidelity, "the calibration data", blamed, census)))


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


def _require_repeats(trials: Trials) -> None:
    if trials.fidelity(()).decibels < _REPEATS_DB:
        raise Incomparable("it gives other outputs each time, even without rounding")


def _outside(far: list[Site], fidelity: Fidelity) -> str:
    first, others = far[0], len(far) - 1
    return (
        f"The example lies far outside the calibrated ranges: {first.what} spans "
        f"{_span(first.values)}, and its range is {_span(first.range)}"
        f"{f' (and {others} more after it)' if others else ''}. The outputs have an SQNR of "
        f"{fidelity.decibels:.1f} dB on it. Give a real input as the example. If it is one, run "
        f"{_RECALIBRATE}, and convert again."
    )


def _ruin(
    fidelity: Fidelity, data: str, blamed: list[tuple[Site, Fidelity]], census: Census
) -> str:
    outcome = "a constant" if fidelity.is_constant else "noise"
    text = (
        f"On {data}, quantization turns the outputs into {outcome}: their SQNR is "
        f"{fidelity.decibels:.1f} dB."
    )
    if blamed:
        each = (f"{site.what} ({alone.decibels:.1f} dB alone)" for site, alone in blamed)
        text += f" Most to blame: {', '.join(each)}."
    steps = _remedies([site for site, _ in blamed], census)
    return f"{text} {' '.join(steps)} fxquant.compare(prepared, loader) shows each layer's noise."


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
            f"At {bits} bits, run fxquant.refine(prepared, loader) next; if that is not enough, "
            "the prepared model needs training."
        )
    if layers := dict.fromkeys(glob.escape(name) for site in blamed for name in site.layers):
        yield (
            "To keep those layers in float, prepare with "
            f"config=fxquant.Config(keep_float={list(layers)!r})."
        )


def _span(ends: tuple[float, float] | None) -> str:
    assert ends is not None
    return f"{ends[0]:.3g} to {ends[1]:.3g}"
