"""Every deliberate error and warning."""

import difflib
import inspect
import os
import traceback
import warnings
from collections.abc import Iterable


class Error(Exception):
    """The base of every deliberate fxquant error.

    Example:
        >>> import fxquant
        >>> try:
        ...     fxquant.Target.named("tpu")
        ... except fxquant.Error as error:
        ...     print(error)  # doctest: +ELLIPSIS
        Unknown target 'tpu'. ...
    """


class ModelError(Error):
    """The model, or its example inputs, cannot be used as given.

    Example:
        >>> import torch, fxquant
        >>> fxquant.convert(torch.nn.Linear(4, 2))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        fxquant.errors.ModelError: convert() needs a prepared model, ...
    """


class ConfigError(Error):
    """A config or a target is malformed, or names something that does not exist.

    Example:
        >>> import fxquant
        >>> fxquant.Config(weight_bits="four")
        Traceback (most recent call last):
        fxquant.errors.ConfigError: config: 'weight_bits' must be a whole number, not 'four'.
    """


class PatternError(Error):
    """A pattern is malformed, or a pattern package is broken.

    Example:
        >>> import fxquant
        >>> fxquant.register(print)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        fxquant.errors.PatternError: 'print' is not a pattern. ...
    """


class CalibrationError(Error):
    """The calibration data cannot give usable ranges.

    Example:
        >>> import torch, fxquant
        >>> prepared = fxquant.auto_prepare(torch.nn.Linear(4, 2))
        >>> fxquant.calibrate(prepared, [])  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        fxquant.errors.CalibrationError: The loader gave no batches, ...
    """


class NotCalibratedError(Error):
    """Quantizers that the result depends on have seen no data.

    Example:
        >>> import torch, fxquant
        >>> prepared = fxquant.auto_prepare(torch.nn.Linear(4, 2))
        >>> fxquant.convert(prepared)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        fxquant.errors.NotCalibratedError: 1 of 1 quantizers have seen no data ...
    """


class CheckpointError(Error):
    """A stored file is damaged, or does not fit this model or release. Nothing has been loaded.

    Example:
        >>> import torch, fxquant
        >>> fxquant.load("missing.pt", torch.nn.Linear(4, 2))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        fxquant.errors.CheckpointError: missing.pt cannot be read: ...
    """


class ExportError(Error):
    """The model cannot be written in the requested format, or run on its runtime.

    Example:
        >>> import torch, fxquant
        >>> prepared = fxquant.auto_prepare(torch.nn.Linear(4, 2))
        >>> fxquant.calibrate(prepared, [x := torch.randn(8, 4)])
        >>> fxquant.export(fxquant.convert(prepared), "model.onx", x)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        fxquant.errors.ExportError: model.onx: no format has the suffix '.onx'. ...
    """


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed. The message says how to install it.

    Example:
        >>> import fxquant
        >>> issubclass(fxquant.MissingExtraError, ImportError)
        True
    """

    @classmethod
    def of(
        cls, extra: str, purpose: str, cause: ImportError, package: str = "fxquant"
    ) -> "MissingExtraError":
        return cls(
            f"{purpose} needs the package '{cause.name}', which is not installed. "
            f"Run pip install '{package}[{extra}]'."
        )


class AccuracyWarning(UserWarning):
    """Quantization has ruined the outputs, or an example lies far outside the ranges.

    ``quantize``, ``calibrate``, ``export`` and ``lower`` give it, also if they could not compare
    with float. ``quantize`` gives it too if it cannot meet its goal.

    Example:
        >>> import warnings, fxquant
        >>> with warnings.catch_warnings(action="error", category=fxquant.AccuracyWarning):
        ...     pass  # in this block it is an error
    """


class FallbackWarning(UserWarning):
    """A call ran with less quantization than the report shows.

    Example:
        >>> import warnings, fxquant
        >>> with warnings.catch_warnings(action="error", category=fxquant.FallbackWarning):
        ...     pass  # in this block it is an error
    """


class OverflowWarning(UserWarning):
    """Some input could overflow an accumulator of the target.

    Example:
        >>> import warnings, fxquant
        >>> with warnings.catch_warnings(action="error", category=fxquant.OverflowWarning):
        ...     pass  # in this block it is an error
    """


class PatternWarning(UserWarning):
    """A pattern that was passed in matched nothing.

    Example:
        >>> import warnings, fxquant
        >>> with warnings.catch_warnings(action="error", category=fxquant.PatternWarning):
        ...     pass  # in this block it is an error
    """


def warn(warning: Warning) -> None:
    """Warn at the line that has called into fxquant, however deep this is."""
    own = os.path.dirname(__file__) + os.sep
    frames = enumerate(traceback.walk_stack(inspect.currentframe()), 1)
    outermost = max(level for level, (f, _) in frames if f.f_code.co_filename.startswith(own))
    warnings.warn(warning, stacklevel=outermost + 1)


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
