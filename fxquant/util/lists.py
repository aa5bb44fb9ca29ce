"""Shortens a list of names for a message or a summary."""

from collections.abc import Sequence

LISTED = 6  # entries that one shows


def some(names: Sequence[str], most: int = LISTED) -> str:
    """The first few, and how many are left out."""
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest} more" if rest > 0 else "")
