"""Every deliberate error and warning."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of every deliberate fxquant error."""


class ModelError(Error):
    """The model, or its example inputs, cannot be used as given."""


class ConfigError(Error):
    """A config or a target is malformed, or names something that does not exist."""


class PatternError(Error):
    """A pattern is malformed, or a pattern package is broken."""


class CalibrationError(Error):
    """The calibration data cannot give usable ranges."""


class NotCalibratedError(Error):
    """Quantizers that the result depends on have seen no data."""


class CheckpointError(Error):
    """A stored file does not fit this model or this release. Nothing has been loaded."""


class ExportError(Error):
    """The model cannot be written in the requested format."""


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed."""

    @classmethod
    def of(cls, extra: str, purpose: str, cause: ImportError) -> "MissingExtraError":
        return cls(
            f"{purpose} needs the package '{cause.name}', which is not installed. "
            f"Run pip install '.[{extra}]' in the fxquant checkout."
        )


class FallbackWarning(UserWarning):
    """A call ran with less quantization than the report shows."""


class OverflowWarning(UserWarning):
    """Some input could overflow an accumulator of the target."""


class PatternWarning(UserWarning):
    """A pattern that was passed in matched nothing."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence with the valid names nearest to a mistyped one."""
    by_lower = {option.lower(): option for option in valid}
    if near := difflib.get_close_matches(name.lower(), by_lower, n=3, cutoff=0.5):
        return f"Did you mean {' or '.join(repr(by_lower[n]) for n in near)}?"
    shown = ", ".join(list(by_lower.values())[:12])
    return f"Valid names: {shown}{', ...' if len(by_lower) > 12 else ''}."


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__
