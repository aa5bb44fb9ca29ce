"""Applies a config's selectors to the layers and ops of one model."""

import dataclasses
import fnmatch
from collections.abc import Callable, Collection

from torch import nn

from fxquant.errors import ConfigError, suggest
from fxquant.spec import settings
from fxquant.spec.config import TYPE_PREFIX, Config, Override, Precision, Selector
from fxquant.stored import Stored


class Selection(Stored):
    """A config applied to the layers of one model."""

    def __init__(self, config: Config, model: nn.Module) -> None:
        self.config = config
        self.base = Precision(**{n: getattr(config, n) for n in settings.field_names(Precision)})
        self.rules: list[tuple[Selector, Override]] = [
            *config.overrides.items(),
            *((s, "float") for s in config.keep_float),
        ]
        self.types = {path: type(m) for path, m in model.named_modules(remove_duplicate=False)}
        self.matched = {s: self._select(s) for s in (*dict(self.rules), *config.keep_python)}

    def _select(self, selector: Selector) -> set[str]:
        if isinstance(selector, type):
            return {path for path, cls in self.types.items() if issubclass(cls, selector)}
        if selector in self.types:  # whatever a glob would make of its brackets and stars
            return {selector}
        if selector.lower().startswith(TYPE_PREFIX):
            wanted = selector[len(TYPE_PREFIX) :].strip().lower().removeprefix("nn.")
            names = {
                path: [c.__name__.lower() for c in t.__mro__] for path, t in self.types.items()
            }
            return {path for path in names if wanted in names[path]}
        exact = {path for path in self.types if fnmatch.fnmatchcase(path, selector)}
        return exact or {path for path in self.types if _fits(path, selector)}

    def precision(self, layer: str, op_name: str = "") -> Precision | None:
        """The settings for an op of a layer, or None if it is kept in float."""
        parts = layer.split(".")
        lineage = {".".join(parts[:length]) for length in range(len(parts) + 1)}
        result, is_float = self.base, False
        for selector, changes in self.rules:
            names_op = not self.matched[selector] and _fits(op_name, selector)
            if names_op or lineage & self.matched[selector]:
                is_float = changes == "float"
                result = result if changes == "float" else dataclasses.replace(result, **changes)
        return None if is_float else result

    def precisions(self) -> list[Precision]:
        changes = [change for _, change in self.rules if change != "float"]
        return [self.base, *(dataclasses.replace(self.base, **change) for change in changes)]

    def python_paths(self) -> set[str]:
        return {path for selector in self.config.keep_python for path in self.matched[selector]}

    def config_for(self, model: nn.Module, renamed: Callable[[str], str | None]) -> Config:
        """The config that selects the same in ``model``, where our layers have other paths."""
        there = Selection(self.config, model)
        home = next((path for path in self.types if renamed(path) == ""), "")

        def moved(selector: Selector, covers_inner: bool = True) -> list[Selector]:
            found = self.matched[selector]
            if not found:  # it names ops
                new = renamed(selector) if isinstance(selector, str) else None
                return [new or selector] if new or str(selector).startswith("*") else []
            if covers_inner and any(f"{home}.".startswith(f"{p}.".lstrip(".")) for p in found):
                return [""]
            paths = {new for path in found if (new := renamed(path)) is not None}
            return [selector] if paths and paths == there.matched[selector] else [*sorted(paths)]

        config = self.config
        return dataclasses.replace(
            config,
            overrides={new: value for old, value in config.overrides.items() for new in moved(old)},
            keep_float=[new for old in config.keep_float for new in moved(old)],
            keep_python=[new for old in config.keep_python for new in moved(old, False)],
        )

    def check_names(self, op_names: Collection[str]) -> None:
        for selector, modules in self.matched.items():
            is_rule = selector not in self.config.keep_python
            if modules or (is_rule and any(_fits(name, selector) for name in op_names)):
                continue
            name = TYPE_PREFIX + selector.__name__ if isinstance(selector, type) else selector
            types = sorted({TYPE_PREFIX + cls.__name__ for cls in self.types.values()})
            valid = [*filter(None, self.types), *op_names, *types]
            where = self.config.file or "config"
            raise ConfigError(f"{where}: '{name}' matches no layer or op. {suggest(name, valid)}")


def _fits(name: str, selector: Selector) -> bool:
    if not isinstance(selector, str):
        return False
    name, selector = name.lower(), selector.strip().lower()
    return name == selector or fnmatch.fnmatchcase(name, selector)
