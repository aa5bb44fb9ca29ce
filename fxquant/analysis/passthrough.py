"""Tests a "passthrough" rule on data: what it covers must stay within its input's range."""

from typing import Any

from torch import Tensor

from fxquant.errors import PatternError
from fxquant.layers.integer import FixedQuantizer
from fxquant.layers.quantizer import Quantizer
from fxquant.prepared.parts import Parts

# The root mean square of what the input's quantizer then changes. Rounding moves half a step.
_MOST_STEPS = 1.0


def has_passthrough_rules(parts: Parts) -> bool:
    variants = (variant for region in parts.regions.values() for variant in region.variants)
    graphs = (variant.program.graph for variant in variants if variant.program)
    return any(node.kwargs.get("kept_by") for graph in graphs for node in graph.nodes)


class PassthroughWatch:
    """A ``Watch``."""

    def __init__(self) -> None:
        self.problem: str | None = None

    def __call__(
        self, attribute: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], y: Any
    ) -> None:
        x = args[0]
        if self.problem or not kwargs.get("kept_by") or not isinstance(x, Tensor):
            return
        assert isinstance(module, Quantizer | FixedQuantizer)
        if not (x.is_floating_point() and x.numel()) or (qparams := module.qparams()) is None:
            return
        scale = float(qparams.scale)
        if (x - y).float().square().mean().sqrt() > _MOST_STEPS * scale:
            self.problem = (
                f"{kwargs['kept_by']} has a 'passthrough' rule, but does not keep its input's "
                f"scale: it gives {x.min():.3g} to {x.max():.3g}, where the input's range is "
                f"{float(qparams.lowest) * scale:.3g} to {float(qparams.highest) * scale:.3g}. "
                "Give the rule the behaviour 'quantized' or 'float'."
            )

    def raise_if_wrong(self) -> None:
        if self.problem:
            raise PatternError(self.problem)
