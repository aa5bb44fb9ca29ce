"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import functools
import re
from pathlib import Path

import fxquant

PACKAGE = Path(fxquant.__file__).parent
FILES = {file.relative_to(PACKAGE).as_posix(): file.read_text() for file in PACKAGE.rglob("*.py")}
PYTHONS = {"_asdict", "_make", "_fields", "_getframe", "_replace"}


def private_names(source):
    """The attributes and imports with a leading underscore that a source uses."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
            yield from (part for path in paths for part in path.split("."))


@functools.cache
def own_names():
    sources = [text for name, text in FILES.items() if name != "util/torch_private.py"]
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    assigned = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store)]
    defined = [n for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef)]
    return {getattr(n, key, None) for n in (*assigned, *defined) for key in ("attr", "id", "name")}


def foreign_private_names(source):
    names = {name for name in private_names(source) if re.fullmatch(r"_[^_].*", name)}
    return names - PYTHONS - own_names()


def test_few_modules_lie_loose():
    assert len([name for name in FILES if "/" not in name]) <= 6


def test_private_names_of_torch_go_through_one_module():
    planted = "import torch._dynamo\nmodule._modules, self._buffers, torch._C"
    assert foreign_private_names(planted) == {"_dynamo", "_modules", "_buffers", "_C"}
    used = {name: foreign_private_names(source) for name, source in FILES.items()}
    assert {name for name in used if used[name]} == {"util/torch_private.py"}


def test_one_module_touches_node_meta():
    """Back ends also read what torch.export has put there."""
    users = {name for name, source in FILES.items() if "meta" in private_names(source)}
    assert {name for name in users if not name.startswith("backends/")} == {"ir/facts.py"}
