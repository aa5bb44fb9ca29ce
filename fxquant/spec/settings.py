"""Checks config and target data, with errors that name the key and the nearest valid one."""

import contextlib
import dataclasses
import os
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from fxquant.errors import ConfigError, suggest


def spelled(name: str) -> str:
    """Keys and choices are read without regard to letter case or hyphens."""
    return name.strip().lower().replace("-", "_")


def known_keys(data: object, valid: typing.Collection[str], where: str) -> dict[str, Any]:
    if not isinstance(data, Mapping):
        raise ConfigError(f"{where} must be a table of settings, not {data!r}.")
    result: dict[str, Any] = {}
    for key, value in data.items():
        name = spelled(str(key))
        if name not in valid:
            raise ConfigError(f"{where}: unknown key '{key}'. {suggest(name, valid)}")
        if name in result:
            raise ConfigError(f"{where}: the key '{name}' is given twice. Remove one.")
        result[name] = value
    return result


def field_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


def check_fields(instance: object, where: str) -> None:
    """Bring each field of a frozen dataclass to its annotated type, or raise."""
    vars(instance).update(checked_values(type(instance), vars(instance), where))


def checked_values(cls: type, values: Mapping[str, object], where: str) -> dict[str, Any]:
    """Values for some fields of a dataclass, each as its annotated type."""
    hints = typing.get_type_hints(cls)
    return {
        name: _checked(value, hints.get(name, Any), where, name) for name, value in values.items()
    }


def _checked(value: object, hint: Any, where: str, key: str) -> Any:
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        # TOML has no null.
        if type(None) in members and (value is None or _is_word(value, "none")):
            return None
        return _checked(value, members[0], where, key)
    if origin is Literal:
        if isinstance(value, str) and spelled(value) in members:
            return spelled(value)
        raise ConfigError(f"{where}: '{key}' cannot be {value!r}. {suggest(str(value), members)}")
    if origin in (tuple, Sequence):
        items = list(value) if isinstance(value, list | tuple) else [value]
        if origin is tuple and ... not in members and len(items) != len(members):
            raise ConfigError(f"{where}: '{key}' must be {len(members)} values, not {value!r}.")
        return tuple(_checked(item, members[0], where, key) for item in items)
    if hint is float and type(value) is int:
        return float(value)
    expected = origin or hint
    if hint is Any or (isinstance(value, expected) and isinstance(value, bool) == (hint is bool)):
        return value
    wanted = _TYPE_WORDS.get(expected, "a table")
    raise ConfigError(f"{where}: '{key}' must be {wanted}, not {value!r}.")


_TYPE_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "a string"}


def _is_word(value: object, word: str) -> bool:
    return isinstance(value, str) and spelled(value) == word


@contextlib.contextmanager
def in_file(path: str | os.PathLike[str]) -> Iterator[None]:
    """Put the file's name before each complaint about its contents."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
