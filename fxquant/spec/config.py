"""What the user wants quantized, and how finely."""

import dataclasses
import fnmatch
import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from fxquant.errors import ConfigError, suggest
from fxquant.spec import settings

Selector = str | type[nn.Module]
_TYPE_PREFIX = "type:"


@dataclass(frozen=True)
class Precision:
    """The settings that can differ from layer to layer."""

    weight_bits: int = 8
    activation_bits: int | None = 8
    bias_bits: int | None = None  # the target's own
    per_channel: bool = True  # where the target allows
    symmetric_weights: bool | None = None  # symmetric, except in guided training
    symmetric_activations: bool = False
    learn_ranges: bool = False

    def __post_init__(self) -> None:
        settings.check_fields(self, "config")


@dataclass(frozen=True)
class Config(Precision):
    """``overrides``, ``keep_float`` and ``keep_python`` select by glob or by module type.

    A selector covers all that is inside the modules it matches. Later overrides win.
    """

    overrides: Mapping[Any, Any] = field(default_factory=dict)
    keep_float: Sequence[Any] = ()
    keep_python: Sequence[Any] = ()
    file: str | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        overrides = {key: _override(key, value) for key, value in self.overrides.items()}
        object.__setattr__(self, "overrides", overrides)
        for selector in (*overrides, *self.keep_float, *self.keep_python):
            if not isinstance(selector, str | type):
                raise ConfigError(
                    f"config: {selector!r} is neither a layer name nor a module type."
                )

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> "Config":
        keys = [name for name in settings.field_names(cls) if name != "file"]
        try:
            return cls(
                **settings.known_keys(settings.read_toml(path), keys, "config"), file=str(path)
            )
        except ConfigError as error:
            raise settings.in_file(path, error) from None

    def to_dict(self) -> dict[str, Any]:
        """Plain data, from which ``Config(**data)`` makes an equal config. Types go by name."""

        def named(selector: Selector) -> str:
            return selector if isinstance(selector, str) else _TYPE_PREFIX + selector.__name__

        return {name: getattr(self, name) for name in settings.field_names(Precision)} | {
            "keep_float": [*map(named, self.keep_float)],
            "keep_python": [*map(named, self.keep_python)],
            "overrides": {named(key): value for key, value in self.overrides.items()},
        }

    def to_toml(self, path: str | os.PathLike[str]) -> None:
        def text(value: Any) -> str:
            if isinstance(value, dict):
                return "{ " + ", ".join(f"{k} = {text(v)}" for k, v in value.items()) + " }"
            return json.dumps("none" if value is None else value, ensure_ascii=False)

        data = self.to_dict()
        overrides = [f"{text(key)} = {text(value)}" for key, value in data.pop("overrides").items()]
        lines = [*(f"{key} = {text(value)}" for key, value in data.items()), "", "[overrides]"]
        Path(path).write_text("\n".join([*lines, *overrides, ""]), encoding="utf-8")


def _override(selector: Any, value: Any) -> Any:
    if isinstance(value, str) and settings.spelled(value) == "float":
        return "float"
    where = f"overrides.{getattr(selector, '__name__', selector)}"
    if isinstance(value, Mapping) and any(isinstance(item, Mapping) for item in value.values()):
        raise ConfigError(f'{where} is nested. Put a name with dots in quotes: "a.b" = {{...}}.')
    changes = settings.known_keys(value, settings.field_names(Precision), where)
    try:
        checked = Precision(**changes)
    except ConfigError as error:
        raise ConfigError(where + str(error).removeprefix("config")) from None
    return {key: getattr(checked, key) for key in changes}


class Selection:
    """A config applied to the layers of one model."""

    def __init__(self, config: Config, model: nn.Module) -> None:
        self.config = config
        self._base = Precision(**{n: getattr(config, n) for n in settings.field_names(Precision)})
        self._rules: list[tuple[Selector, Any]] = [
            *config.overrides.items(),
            *((s, "float") for s in config.keep_float),
        ]
        self._paths = {path: type(m) for path, m in model.named_modules(remove_duplicate=False)}
        self._matched = {s: self._modules(s) for s in (*dict(self._rules), *config.keep_python)}

    def _modules(self, selector: Selector) -> set[str]:
        if isinstance(selector, type):
            return {path for path, cls in self._paths.items() if issubclass(cls, selector)}
        if selector.lower().startswith(_TYPE_PREFIX):
            wanted = selector[len(_TYPE_PREFIX) :].strip().lower().removeprefix("nn.")
            names = {
                path: [c.__name__.lower() for c in t.__mro__] for path, t in self._paths.items()
            }
            return {path for path in names if wanted in names[path]}
        exact = {path for path in self._paths if fnmatch.fnmatchcase(path, selector)}
        return exact or {path for path in self._paths if _fits(path, selector)}

    def precision(self, layer: str, op_name: str = "") -> Precision | None:
        """The settings for an op of a layer, or None if it is kept in float."""
        parts = layer.split(".")
        lineage = {".".join(parts[:length]) for length in range(len(parts) + 1)}
        result, is_float = self._base, False
        for selector, changes in self._rules:
            names_op = not self._matched[selector] and _fits(op_name, selector)
            if names_op or lineage & self._matched[selector]:
                is_float = changes == "float"
                result = result if is_float else dataclasses.replace(result, **changes)
        return None if is_float else result

    def precisions(self) -> list[Precision]:
        changes = [change for _, change in self._rules if change != "float"]
        return [self._base, *(dataclasses.replace(self._base, **change) for change in changes)]

    def python_paths(self) -> set[str]:
        return {path for selector in self.config.keep_python for path in self._matched[selector]}

    def check_names(self, op_names: Collection[str]) -> None:
        for selector, modules in self._matched.items():
            is_rule = selector not in self.config.keep_python
            if modules or (is_rule and any(_fits(name, selector) for name in op_names)):
                continue
            name = _TYPE_PREFIX + selector.__name__ if isinstance(selector, type) else selector
            types = sorted({_TYPE_PREFIX + cls.__name__ for cls in self._paths.values()})
            valid = [*filter(None, self._paths), *op_names, *types]
            where = self.config.file or "config"
            raise ConfigError(f"{where}: '{name}' matches no layer or op. {suggest(name, valid)}")


def _fits(name: str, selector: Selector) -> bool:
    return isinstance(selector, str) and fnmatch.fnmatchcase(name.lower(), selector.strip().lower())
