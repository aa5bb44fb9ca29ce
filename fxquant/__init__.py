"""Automatic int8 quantization of unedited PyTorch models."""

import importlib
from typing import TYPE_CHECKING, Any

from fxquant import stored as _stored
from fxquant.errors import (
    AccuracyWarning,
    CalibrationError,
    CheckpointError,
    ConfigError,
    Error,
    ExportError,
    FallbackWarning,
    MissingExtraError,
    ModelError,
    NotCalibratedError,
    OverflowWarning,
    PatternError,
    PatternWarning,
)

if TYPE_CHECKING:
    from fxquant.analysis.comparison import Comparison, compare
    from fxquant.calibration import calibrate
    from fxquant.calibration.refinement import refine
    from fxquant.conversion import convert
    from fxquant.conversion.from_pretrained import from_pretrained
    from fxquant.conversion.loading import load
    from fxquant.deployment import export, lower
    from fxquant.deployment.protocol import Backend, BackendJob
    from fxquant.match.patterns import fusion, rewrite, rule
    from fxquant.match.registry import load_patterns, register, unregister
    from fxquant.preparation.prepare import auto_prepare
    from fxquant.prepared.control import Schedule, disabled, freeze, range_parameters
    from fxquant.prepared.toggles import (
        disable_fake_quant,
        disable_observer,
        enable_fake_quant,
        enable_observer,
    )
    from fxquant.report import Report, inspect
    from fxquant.spec.config import Config
    from fxquant.spec.targets import Target
    from fxquant.testing import check_pattern
    from fxquant.training.guided import GuidedTraining
    from fxquant.tuning.one_call import quantize
    from fxquant.tuning.outcome import Outcome
    from fxquant.tuning.search import search_precision

# Imported on first use, so that `fxquant-inspect --help` does not wait for torch.
_HOMES = {
    "calibration": ["calibrate"],
    "calibration.refinement": ["refine"],
    "spec.config": ["Config"],
    "prepared.control": ["Schedule", "disabled", "freeze", "range_parameters"],
    "conversion": ["convert"],
    "analysis.comparison": ["Comparison", "compare"],
    "tuning.one_call": ["quantize"],
    "tuning.outcome": ["Outcome"],
    "tuning.search": ["search_precision"],
    "deployment.protocol": ["Backend", "BackendJob"],
    "deployment": ["export", "lower"],
    "training.guided": ["GuidedTraining"],
    "conversion.loading": ["load"],
    "conversion.from_pretrained": ["from_pretrained"],
    "match.patterns": ["fusion", "rewrite", "rule"],
    "match.registry": ["load_patterns", "register", "unregister"],
    "preparation.prepare": ["auto_prepare"],
    "report": ["Report", "inspect"],
    "prepared.toggles": [
        "disable_fake_quant",
        "disable_observer",
        "enable_fake_quant",
        "enable_observer",
    ],
    "spec.targets": ["Target"],
    "testing": ["check_pattern"],
}

__all__ = [
    "AccuracyWarning",
    "Backend",
    "BackendJob",
    "CalibrationError",
    "CheckpointError",
    "Comparison",
    "Config",
    "ConfigError",
    "Error",
    "ExportError",
    "FallbackWarning",
    "GuidedTraining",
    "MissingExtraError",
    "ModelError",
    "NotCalibratedError",
    "Outcome",
    "OverflowWarning",
    "PatternError",
    "PatternWarning",
    "Report",
    "Schedule",
    "Target",
    "auto_prepare",
    "calibrate",
    "check_pattern",
    "compare",
    "convert",
    "disable_fake_quant",
    "disable_observer",
    "disabled",
    "enable_fake_quant",
    "enable_observer",
    "export",
    "freeze",
    "from_pretrained",
    "fusion",
    "inspect",
    "load",
    "load_patterns",
    "lower",
    "quantize",
    "range_parameters",
    "refine",
    "register",
    "rewrite",
    "rule",
    "search_precision",
    "unregister",
]

_stored.find_version_1_modules()


def __dir__() -> list[str]:
    return __all__


__version__: str

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("fxquant")
        if name == "integrations":
            return importlib.import_module("fxquant.integrations")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"fxquant.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'fxquant' has no attribute {name!r}")
