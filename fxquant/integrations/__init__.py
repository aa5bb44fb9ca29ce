"""QAT inside other people's trainers. Each module imports its trainer, so each is opened on use."""

import importlib
from types import ModuleType

__all__ = ["lightning", "transformers", "ultralytics"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
