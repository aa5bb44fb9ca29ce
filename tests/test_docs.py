"""The docs' code runs, and their tables are current."""

import re
from pathlib import Path

import op_table
import pytest
import torch
from support.checks import Small, images

import fxquant

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "Tensor": torch.Tensor}
    scope |= {"fxquant": fxquant, "model": Small(), "example": images(), "__name__": "page"}
    scope["loader"] = [(images(), torch.arange(4)) for _ in range(2)]
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), scope)
    assert isinstance(scope["prepared"], torch.fx.GraphModule)
    for block in blocks(page, "toml"):
        (path := tmp_path / "page.toml").write_text(block)
        assert fxquant.inspect(Small(), **{"target" if "extends" in block else "config": path}).ops


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


def test_the_support_table_is_current():
    assert op_table.PAGE.read_text() == op_table.updated_page(), "run tools/op_table.py"


def test_each_public_name_is_documented():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in fxquant.__all__ if not re.search(rf"\b{name}\b", page)] == []
    assert all(getattr(fxquant, name).__name__ == name for name in fxquant.__all__)


def test_the_files_that_the_architecture_names_exist():
    page = (ROOT / "docs" / "architecture.md").read_text()
    paths = re.findall(r"`([\w/]+(?:/|\.py|\.toml|\.txt))`", page)
    homes = ROOT, ROOT / "fxquant", ROOT / "fxquant" / "util"
    assert len(paths) > 40
    assert [path for path in paths if not any((home / path).exists() for home in homes)] == []
