"""Reads config and target data, with errors that name the key and the nearest valid one."""

import codecs
import dataclasses
import os
import tomllib
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from fxquant.errors import ConfigError, suggest


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        raw = Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Check the path.") from error
    try:
        text = _decode(raw).replace("\r\n", "\n").replace("\r", "\n")
        data = tomllib.loads(text.replace("\N{NO-BREAK SPACE}", " "))  # as pasted from a web page
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.") from error
    if not text.strip():
        raise ConfigError(f"{path} is empty. Was it saved whole?")
    return data


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252")  # what Windows editors save as "ANSI"


def spelled(name: str) -> str:
    """Keys and choices are read without regard to letter case or hyphens."""
    return name.strip().lower().replace("-", "_")


def known_keys(data: Any, valid: typing.Collection[str], where: str) -> dict[str, Any]:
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


def check_fields(instance: Any, where: str) -> None:
    """Bring each field of a frozen dataclass to its annotated type, or raise."""
    for name, hint in typing.get_type_hints(type(instance)).items():
        object.__setattr__(instance, name, _checked(getattr(instance, name), hint, where, name))


def _checked(value: Any, hint: Any, where: str, key: str) -> Any:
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


def _is_word(value: Any, word: str) -> bool:
    return isinstance(value, str) and spelled(value) == word


def in_file(path: str | os.PathLike[str], error: ConfigError) -> ConfigError:
    message = str(error)
    return ConfigError(message if message.startswith(str(path)) else f"{path}: {message}")
