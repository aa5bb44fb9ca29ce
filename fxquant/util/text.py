"""Text as people save it."""

import re

from bs4.dammit import UnicodeDammit


def decoded(raw: bytes) -> str:
    """A byte order mark decides first. Windows-1252 is what Windows editors save as "ANSI"."""
    text = UnicodeDammit(raw, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    return re.sub("\r\n?", "\n", text)
