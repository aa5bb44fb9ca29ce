"""Where patterns come from: the call, the process, installed packages and files."""

import functools
import os
import runpy
from collections.abc import Iterable
from types import ModuleType
from typing import Any, TypeVar

from torch import fx, nn

from fxquant.errors import PatternError, first_line
from fxquant.match.patterns import Fusion, Pattern, Rewrite, Rule
from fxquant.stored import Stored
from fxquant.trace import primitives
from fxquant.util import files, plug_ins

ENTRY_POINT_GROUP = "fxquant.patterns"
_BUILTIN = "fxquant_patterns"
_registered: list[Pattern] = []
P = TypeVar("P", bound=Pattern)


def register(pattern: P) -> P:
    """Use a pattern in every later call of this process. Returns it.

    Args:
        pattern: A fusion, a rewrite or a rule.

    Raises:
        PatternError: It is not a pattern.

    Example:
        >>> import torch, fxquant
        >>> in_float = fxquant.register(fxquant.rule(torch.nn.SiLU, "float"))
        >>> fxquant.unregister(in_float)
    """
    _checked([pattern])
    if pattern not in _registered:
        _registered.insert(0, pattern)
    return pattern


def unregister(pattern: Pattern) -> None:
    """Stop using a pattern that ``register`` was given.

    Args:
        pattern: A fusion, a rewrite or a rule.

    Raises:
        PatternError: It is not registered.

    Example:
        >>> import torch, fxquant
        >>> in_float = fxquant.register(fxquant.rule(torch.nn.SiLU, "float"))
        >>> fxquant.unregister(in_float)
    """
    if pattern not in _registered:
        raise PatternError(f"{pattern!r} is not registered, so there is nothing to remove.")
    _registered.remove(pattern)


def load_patterns(path: str | os.PathLike[str]) -> list[Pattern]:
    """Run a Python file, and return the patterns that it defines at its top level.

    Args:
        path: The file. Its code runs.

    Raises:
        PatternError: It cannot be run, or it defines no pattern.

    Example:
        >>> import pathlib, tempfile, torch, fxquant
        >>> folder = pathlib.Path(tempfile.mkdtemp())
        >>> code = "import fxquant, torch; silu = fxquant.rule(torch.nn.SiLU, 'float')"
        >>> _ = (folder / "mine.py").write_text(code)
        >>> [pattern.name for pattern in fxquant.load_patterns(folder / "mine.py")]
        ['SiLU']
    """
    try:
        patterns = _collect(runpy.run_path(os.fspath(files.user_path(path))).values())
    except PatternError:
        raise
    except Exception as error:
        raise PatternError(f"The pattern file {path} cannot be run: {first_line(error)}") from error
    if not patterns:
        raise PatternError(
            f"{path} defines no pattern. Decorate a function with @fxquant.fusion or "
            "@fxquant.rewrite(...), or assign a fxquant.rule(...) to a name."
        )
    return patterns


def _collect(values: Iterable[object]) -> list[Pattern]:
    found: list[Pattern] = []
    for value in values:
        items = value if isinstance(value, list | tuple) else [value]
        found += [item for item in items if isinstance(item, Pattern) and item not in found]
    return found


def _checked(patterns: Iterable[Any]) -> list[Pattern]:
    patterns = [patterns] if callable(patterns) or isinstance(patterns, Rule) else list(patterns)
    for pattern in patterns:
        if not isinstance(pattern, Pattern):
            raise PatternError(
                f"{getattr(pattern, '__name__', pattern)!r} is not a pattern. Decorate it with "
                "@fxquant.fusion or @fxquant.rewrite(...), or make one with fxquant.rule(...)."
            )
    return patterns


@functools.cache
def _installed() -> tuple[list[Pattern], list[Pattern]]:
    """The patterns of other packages, and the built-in ones."""
    others: list[Pattern] = []
    builtin: list[Pattern] = []
    for entry in plug_ins.entry_points(ENTRY_POINT_GROUP):
        loaded = plug_ins.load(entry, "pattern plug-in", PatternError)
        values = vars(loaded).values() if isinstance(loaded, ModuleType) else [loaded]
        (builtin if entry.module == _BUILTIN else others).extend(_collect(values))
    if not builtin:
        raise PatternError("The built-in patterns are not found. Install fxquant with pip.")
    return others, builtin


class Library(Stored):
    """The patterns of one preparation, in tiers of falling priority."""

    def __init__(self, given: Iterable[Pattern] = ()) -> None:
        self.given = _checked(given)
        others, builtin = _installed()
        self.tiers = {
            "given": self.given,
            "registered": list(_registered),
            "plug-in": others,
            "built-in": builtin,
        }
        everything = [pattern for tier in self.tiers.values() for pattern in tier]
        self.rules = [pattern for pattern in everything if isinstance(pattern, Rule)]
        captured = [cls for p in everything if not isinstance(p, Rule) for cls in p.leaf_types()]
        subjects = [rule.subject for rule in self.rules]
        self.leaf_types = (*captured, *(s for s in subjects if isinstance(s, type)))
        self.leaf_functions = tuple(s for s in subjects if not isinstance(s, type))

    def _to_data(self) -> dict[str, Any]:
        """The built-in patterns go by name, as their code is ours to change."""
        names = [pattern.name for pattern in self.tiers["built-in"]]
        return vars(self) | {"tiers": self.tiers | {"built-in": names}}

    def _from_data(self, data: dict[str, Any]) -> None:
        vars(self).update(data)
        known = {pattern.name: pattern for pattern in _installed()[1]}
        self.tiers["built-in"] = [known[n] for n in data["tiers"]["built-in"] if n in known]

    def fusions(self) -> list[list[Fusion]]:
        return [[p for p in tier if isinstance(p, Fusion)] for tier in self.tiers.values()]

    def rewrites(self) -> list[list[Rewrite]]:
        return [[p for p in tier if isinstance(p, Rewrite)] for tier in self.tiers.values()]

    def rule_for_layer(self, layer: nn.Module) -> Rule | None:
        rules = (rule for rule in self.rules if isinstance(rule.subject, type))
        return next((rule for rule in rules if isinstance(layer, rule.subject)), None)  # type: ignore[arg-type]

    def rule_for(self, node: fx.Node, module: nn.Module) -> Rule | None:
        if isinstance(node.target, primitives.Whole):
            return next((r for r in self.rules if r.subject is node.target.function), None)
        if node.op == "call_module" and self.rules:
            return self.rule_for_layer(module.get_submodule(str(node.target)))
        return None
