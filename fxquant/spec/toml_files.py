"""Reads a config or target file, however it was saved, within stated limits."""

import itertools
import re
import tomllib
from typing import Any

from fxquant.errors import ConfigError
from fxquant.util.files import FilePath, user_path
from fxquant.util.text import decoded

MOST_BYTES = 4 << 20
MOST_LEVELS = 16  # of brackets, and of the parts of a dotted key
LONGEST_WORD = 1000  # a number or a key without quotes

# Each also matches when it is left open, which keeps the search linear.
_STRINGS_AND_COMMENTS = re.compile(
    r'"""(?:[^"\\]|\\.?|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+"
)


def read_toml(path: FilePath) -> dict[str, Any]:
    try:
        with user_path(path).open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Check the path.") from error
    if len(raw) > MOST_BYTES:
        raise ConfigError(
            f"{path} is larger than {MOST_BYTES >> 20} MiB, the limit for settings. Check the path."
        )
    text = decoded(raw).replace("\N{NO-BREAK SPACE}", " ")  # as a web page has it
    if not text.strip():
        raise ConfigError(f"{path} is empty. Was it saved whole?")
    _check_limits(_STRINGS_AND_COMMENTS.sub(" x ", text), path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.") from error


def _check_limits(syntax: str, path: FilePath) -> None:
    """The parser recurses on brackets, and takes quadratic time on dots and digits."""
    if any(len(word) > LONGEST_WORD for word in re.findall(r"[\w-]+", syntax)):
        raise ConfigError(
            f"{path} has a number or a key of over {LONGEST_WORD} characters. Shorten it."
        )
    depths = itertools.accumulate(1 if c in "[{" else -1 for c in re.findall(r"[][{}]", syntax))
    dots = (part.count(".") + 1 for part in re.split(r"[=,\n]", syntax))
    if any(level > MOST_LEVELS for level in itertools.chain(depths, dots)):
        raise ConfigError(
            f"{path} is nested more than {MOST_LEVELS} levels deep, and no setting needs more "
            "than four. Check its brackets and dots."
        )
