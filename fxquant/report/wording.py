"""Numbers, lists and source lines, as the terminal and the page both write them."""

import math
import re
from collections import Counter
from collections.abc import Mapping

from fxquant.util.lists import some


def percent(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    if 0 < share < 0.001:
        return "<0.1%"
    return (
        f"{math.floor(share * 1000 + 1e-9) / 10:.1f}%" if share < 0.999 or share >= 1 else "99.9%"
    )


def count(number: int) -> str:
    for limit, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= limit * 0.99995:  # or 999,990 would be 1000.0 k
            return f"{number / limit:.1f} {unit}"
    return str(number)


def size(byte_count: int) -> str:
    units = (1e9, "GB"), (1e6, "MB"), (1e3, "kB")
    limit, unit = next((each for each in units if byte_count >= each[0] * 0.9995), (1, "B"))
    return f"{byte_count / limit:.3g} {unit}"


def tally(counts: Mapping[str, int]) -> str:
    return some([f"{number} {name}" for name, number in Counter(counts).most_common()])


def file_and_line(source: str | None) -> str:
    return re.split(r"[\\/]", source or "")[-1]
