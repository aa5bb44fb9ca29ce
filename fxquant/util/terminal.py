"""Tables for terminals. What comes from the user is ``Text``, never markup."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text


def plain(value: object, style: str = "") -> Text:
    """Control characters are spelled out, so that a name cannot drive the terminal."""
    text = "" if value is None else str(value)
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text), style)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(box=None, pad_edge=False, show_header=any(header))
    for title in header:
        result.add_column(plain(title), overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return result


def as_text(content: RenderableType) -> str:
    console = Console(
        file=(buffer := io.StringIO()), width=240, color_system=None, force_jupyter=False
    )
    console.print(content)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
