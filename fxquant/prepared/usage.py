"""What runs have shown of a model's Python code. Conversion goes by it."""

import enum

from torch import Tensor

from fxquant.layers import state
from fxquant.layers.state import State
from fxquant.spec.layout import Layout

# Checkpoints hold indices into this, so it may only grow at its end.
KINDS = (
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("embedding", "linear"),
)
_PER_WEIGHT = 4


class Run(enum.IntEnum):
    AS_GRAPH = 0
    AS_PYTHON = 1


_PER_REGION = len(Run)


class Usage(State):
    """Regions and weights go by their index. A mark counts if it is above zero.

    For each region there is a mark for each way to run. For each weight there is a mark that
    Python code has read it, and then, weighted, the layout in which it did: the weight, twice the
    kind plus whether it is transposed, and the groups.
    """

    values: Tensor

    def __init__(self, regions: int, weights: int) -> None:
        super().__init__()
        self.weights_start = _PER_REGION * regions
        self.register_buffer("values", state.zeros(self.weights_start + _PER_WEIGHT * weights))
        self.layouts_on_device: dict[int, Layout] = {}  # as first seen where `values` is unread

    def note_run(self, region: int, how: Run) -> None:
        self._mark(_PER_REGION * region + how)

    def has_run(self, region: int, *ways: Run) -> bool:
        return any(self.values[_PER_REGION * region + how].item() > 0 for how in ways or Run)

    def note_read(self, weight: int) -> None:
        self._mark(self._start(weight))

    def is_read(self, weight: int) -> bool:
        return self.values[self._start(weight)].item() > 0

    def note_layout(self, weight: int, layout: Layout) -> Layout:
        """Note a use of a weight as an op's weight. Returns the layout of its first such use."""
        if state.is_on_host(self.values):
            if (first := self.layout(weight)) is not None:
                return first
        else:
            layout = self.layouts_on_device.setdefault(weight, layout)
        kind = 2 * KINDS.index(layout.kind) + layout.transposed
        state.write(self.values, self._start(weight), (1, 1, kind, layout.groups))
        return layout

    def layout(self, weight: int) -> Layout | None:
        if not state.is_on_host(self.values):
            return self.layouts_on_device.get(weight)
        start = self._start(weight)
        share, kind, groups = self.values[start + 1 : start + _PER_WEIGHT].tolist()
        if not share > 0:
            return None
        index, transposed = divmod(round(kind / share), 2)
        return Layout(KINDS[index], round(groups / share), bool(transposed))

    def take_use(self, weight: int, source: "Usage", index: int) -> None:
        """Take over what ``source`` has noted of its weight ``index``."""
        ours, theirs = self._start(weight), source._start(index)
        self.values[ours : ours + _PER_WEIGHT] = source.values[theirs : theirs + _PER_WEIGHT]
        if index in source.layouts_on_device:
            self.layouts_on_device[weight] = source.layouts_on_device[index]

    def _start(self, weight: int) -> int:
        return self.weights_start + _PER_WEIGHT * weight

    def _mark(self, index: int) -> None:
        values = self.values
        if not (state.is_on_host(values) and values[index].item() > 0):
            state.write(values, index, [1])
