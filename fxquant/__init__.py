"""Automatic int8 quantization of unedited PyTorch models."""

import importlib
from typing import TYPE_CHECKING, Any

from fxquant.errors import (
    CalibrationError,
    ConfigError,
    Error,
    ExportError,
    FallbackWarning,
    MissingExtraError,
    ModelError,
    NotCalibratedError,
    PatternError,
    PatternWarning,
)

if TYPE_CHECKING:
    from fxquant.calibration import calibrate
    from fxquant.config import Config
    from fxquant.control import disabled, freeze
    from fxquant.conversion import convert
    from fxquant.deployment import export
    from fxquant.match.patterns import fusion, rewrite, rule
    from fxquant.match.registry import load_patterns, register, unregister
    from fxquant.prepare import auto_prepare
    from fxquant.report import Report, inspect
    from fxquant.targets import Target
    from fxquant.testing import check_pattern

# Imported on first use, so that `fxquant-inspect --help` does not wait for torch.
_HOMES = {
    "calibration": ["calibrate"],
    "config": ["Config"],
    "control": ["disabled", "freeze"],
    "conversion": ["convert"],
    "deployment": ["export"],
    "match.patterns": ["fusion", "rewrite", "rule"],
    "match.registry": ["load_patterns", "register", "unregister"],
    "prepare": ["auto_prepare"],
    "report": ["Report", "inspect"],
    "targets": ["Target"],
    "testing": ["check_pattern"],
}

__all__ = [
    "CalibrationError",
    "Config",
    "ConfigError",
    "Error",
    "ExportError",
    "FallbackWarning",
    "MissingExtraError",
    "ModelError",
    "NotCalibratedError",
    "PatternError",
    "PatternWarning",
    "Report",
    "Target",
    "auto_prepare",
    "calibrate",
    "check_pattern",
    "convert",
    "disabled",
    "export",
    "freeze",
    "fusion",
    "inspect",
    "load_patterns",
    "register",
    "rewrite",
    "rule",
    "unregister",
]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"fxquant.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'fxquant' has no attribute {name!r}")
