"""What the user wants quantized, and how finely."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from fxquant.errors import ConfigError
from fxquant.spec import settings
from fxquant.spec.toml_files import read_toml
from fxquant.stored import Stored
from fxquant.util import files

Selector = str | type[nn.Module]
Override = Literal["float"] | dict[str, Any]  # some of the fields of a Precision
TYPE_PREFIX = "type:"


@dataclass(frozen=True)
class Precision(Stored):
    """The settings that can differ from layer to layer."""

    weight_bits: int = 8
    activation_bits: int | None = 8
    bias_bits: int | None = None  # the target's own
    per_channel: bool = True  # where the target allows
    symmetric_weights: bool | None = None  # symmetric, except in guided training
    symmetric_activations: bool = False
    learn_ranges: bool = False
    group_size: int | None = field(default=None, kw_only=True)
    dynamic_activations: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        settings.check_fields(self, "config")

    @property
    def has_static_activations(self) -> bool:
        """Whether activations have quantizers, whose ranges come from calibration or training."""
        return self.activation_bits is not None and not self.dynamic_activations


@dataclass(frozen=True)
class Config(Precision):
    """What to quantize, and how finely.

    A selector is a module's path, a glob on such paths, an op's name from the report, or a module
    type. It covers all that is inside the modules it matches.

    Args:
        weight_bits: From 1 to 8, as far as the target allows.
        activation_bits: From 2 to 16, as far as the target allows. None quantizes weights only.
        bias_bits: From 4 to 32. By default, the target's.
        per_channel: One weight scale for each output channel, if the target has that.
        symmetric_weights: By default they are, except in guided training.
        symmetric_activations: Fix each zero point at the middle code.
        learn_ranges: Learn the ranges, as in LSQ, in place of a moving average.
        group_size: A scale for each so many inputs of a row, in linear layers and embeddings.
            docs/formats.md has the sizes that each target takes.
        dynamic_activations: Range each token at run time, before a linear layer. That needs no
            calibration, and all else stays in float.
        overrides: From a selector to any of the settings above, or to "float". Later ones win.
        keep_float: Selectors of layers to leave in float.
        keep_python: Selectors of modules whose forward is not to be traced.
        range_method: The ``method`` with which ``quantize`` calibrates.
        refine: Whether ``quantize`` also runs ``refine``.
        file: Where it was read from, for messages.

    Raises:
        ConfigError: A value has the wrong type, two contradict each other, or an override has an
            unknown key.

    Example:
        >>> import torch, fxquant
        >>> config = fxquant.Config(overrides={torch.nn.Linear: {"weight_bits": 4}})
        >>> fxquant.inspect(torch.nn.Linear(4, 2), config=config).ops[0].weight_bits
        4
    """

    overrides: Mapping[Any, Any] = field(default_factory=dict)
    keep_float: Sequence[Any] = ()
    keep_python: Sequence[Any] = ()
    file: str | None = field(default=None, compare=False, repr=False)
    range_method: Literal["mse", "percentile", "minmax"] = field(default="mse", kw_only=True)
    refine: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_together(vars(self), "config")
        overrides = {key: _override(key, value) for key, value in self.overrides.items()}
        object.__setattr__(self, "overrides", overrides)
        for selector in (*overrides, *self.keep_float, *self.keep_python):
            if not isinstance(selector, str | type):
                raise ConfigError(
                    f"config: {selector!r} is neither a layer name nor a module type."
                )

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> "Config":
        """Read a config.

        Args:
            path: A TOML file whose keys are the arguments of ``Config``.

        Raises:
            ConfigError: The file is missing, malformed or past the limits in docs/files.md.
        """
        keys = [name for name in settings.field_names(cls) if name != "file"]
        data = read_toml(path)
        with settings.in_file(path):
            return cls(**settings.known_keys(data, keys, "config"), file=str(path))

    def to_dict(self) -> dict[str, Any]:
        """Plain data, from which ``Config(**data)`` makes an equal config. Types go by name."""

        def named(selector: Selector) -> str:
            return selector if isinstance(selector, str) else TYPE_PREFIX + selector.__name__

        return {name: getattr(self, name) for name in settings.field_names(Precision)} | {
            "range_method": self.range_method,
            "refine": self.refine,
            "keep_float": [*map(named, self.keep_float)],
            "keep_python": [*map(named, self.keep_python)],
            "overrides": {named(key): value for key, value in self.overrides.items()},
        }

    def to_toml(self, path: str | os.PathLike[str]) -> None:
        """Write a file that ``from_toml`` reads.

        Args:
            path: The file.

        Raises:
            OSError: It cannot be written. An earlier one is then as it was.
        """

        def text(value: object) -> str:
            if isinstance(value, dict):
                return "{ " + ", ".join(f"{k} = {text(v)}" for k, v in value.items()) + " }"
            return json.dumps("none" if value is None else value, ensure_ascii=False)

        data = self.to_dict()
        overrides = [f"{text(key)} = {text(value)}" for key, value in data.pop("overrides").items()]
        lines = [*(f"{key} = {text(value)}" for key, value in data.items()), "", "[overrides]"]
        files.write_text(path, "\n".join([*lines, *overrides, ""]))


def _override(selector: Selector, value: object) -> Override:
    if isinstance(value, str) and settings.spelled(value) == "float":
        return "float"
    where = f"overrides.{getattr(selector, '__name__', selector)}"
    if isinstance(value, Mapping) and any(isinstance(item, Mapping) for item in value.values()):
        raise ConfigError(f'{where} is nested. Put a name with dots in quotes: "a.b" = {{...}}.')
    changes = settings.known_keys(value, settings.field_names(Precision), where)
    _check_together(changes := settings.checked_values(Precision, changes, where), where)
    return changes


def _check_together(given: Mapping[str, Any], where: str) -> None:
    """Of the settings of one table. An override may still turn off what the config turns on."""
    if (size := given.get("group_size")) is not None:
        if size < 2:
            raise ConfigError(
                f"{where}: group_size is {size}. Give 2 or more, such as 32, or None."
            )
        if given.get("per_channel") is False:
            raise ConfigError(
                f"{where}: group_size splits each output channel's scale, and per_channel=False "
                "shares one among them all. Remove one of the two."
            )
    if given.get("dynamic_activations") and given.get("activation_bits", 8) is None:
        raise ConfigError(
            f"{where}: dynamic_activations rounds activations, and activation_bits=None leaves "
            "them in float. Remove one of the two."
        )
