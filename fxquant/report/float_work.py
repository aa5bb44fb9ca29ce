"""Groups the ops that compute in float by their reason, and says what each group costs."""

import math
from collections import Counter, defaultdict
from typing import TypedDict

from fxquant.ir import advice
from fxquant.ir.rows import Row


class FloatReason(TypedDict):
    reason: str
    advice: str | None
    ops: dict[str, int]  # by kind
    macs: int | None
    elements: int | None  # that its ops write
    boundary_elements: int | None


def advise(rows: list[Row]) -> None:
    for row in rows:
        if row.code and not row.advice:
            row.advice = advice.for_op(row.code)


def computes_in_float(row: Row) -> bool:
    return row.status != "passthrough" and not row.integer_kernel


def by_reason(rows: list[Row], is_measured: bool) -> list[FloatReason]:
    """The costliest first: a product, a value written and a value converted each count as one."""
    groups = defaultdict[str, list[Row]](list)
    for row in filter(computes_in_float, rows):
        if row.reason and row.ran is not False:
            groups[row.reason].append(row)
    found = [_group(reason, members, is_measured) for reason, members in groups.items()]
    return sorted(found, key=lambda each: (-_cost(each), -sum(each["ops"].values())))


def _group(reason: str, rows: list[Row], is_measured: bool) -> FloatReason:
    macs = sum(row.macs or 0 for row in rows)
    elements = sum(math.prod(row.shape) for row in rows if row.shape is not None)
    return {
        "reason": reason,
        "advice": rows[0].advice,
        "ops": dict(Counter(row.op for row in rows).most_common()),
        "macs": macs if is_measured else None,
        "elements": elements if is_measured else None,
        "boundary_elements": sum(row.boundary_elements for row in rows) if is_measured else None,
    }


def _cost(group: FloatReason) -> int:
    return (group["macs"] or 0) + (group["elements"] or 0) + (group["boundary_elements"] or 0)
