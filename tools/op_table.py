"""Rewrite the support table at the end of docs/targets.md."""

from pathlib import Path

from fxquant.report import catalog
from fxquant.spec import targets

PAGE = Path(__file__).parents[1] / "docs" / "targets.md"


def updated_page() -> str:
    header, rows = catalog.op_table([targets.resolve(name) for name in targets.builtin_names()])
    lines = (f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows))
    return PAGE.read_text().partition("| op |")[0] + "".join(lines)


if __name__ == "__main__":
    PAGE.write_text(updated_page())
