"""What is supported, with no model: the data behind --list-ops and --list-patterns."""

from collections.abc import Sequence

from fxquant.ir.op import MOVEMENT
from fxquant.match.registry import Library
from fxquant.spec.targets import OpSupport, Target


def op_table(targets: Sequence[Target]) -> tuple[list[str], list[list[str]]]:
    kinds = sorted(MOVEMENT.union(*(target.ops for target in targets)))
    rows = [[kind, *(_described(kind, target) for target in targets)] for kind in kinds]
    return ["op", *(t.name for t in targets)], [*rows, ["any other", *["float"] * len(targets)]]


def _described(kind: str, target: Target) -> str:
    entry: OpSupport = target.ops.get(
        kind, OpSupport("passthrough" if kind in MOVEMENT else "float")
    )
    if kind == "embedding" and entry.support == "integer":
        return "weights only"
    parts: list[str] = [entry.support]
    for option, allowed in entry.requires.items():
        parts.append(f"{option}={' or '.join(map(str, allowed))}" if allowed else f"no {option}")
    if fused := (*entry.before, *entry.after):
        parts.append(f"fuses {', '.join(fused)}")
    return "; ".join(parts)


def pattern_table(library: Library) -> tuple[list[str], list[list[str]]]:
    rows = [
        [pattern.name, type(pattern).__name__.lower(), origin, pattern.summary]
        for origin, patterns in library.tiers.items()
        for pattern in patterns
    ]
    return ["pattern", "kind", "from", "what it matches"], rows
