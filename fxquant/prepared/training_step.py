"""What happens once for each forward of a prepared model in training."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fxquant.errors import FallbackWarning
from fxquant.layers.state import is_on_host
from fxquant.layers.switches import Switch
from fxquant.prepared import distributed
from fxquant.prepared.norm_modes import NormModes
from fxquant.prepared.store import Store
from fxquant.prepared.weights import WeightIndex
from fxquant.stored import Stored
from fxquant.util.copying import Owned
from fxquant.util.torch_private import hidden_from_compiler, is_in_backward

_UPDATES_TO_WAIT = 3


@dataclass(eq=False)
class OptimizerWatch(Owned, Stored):
    """Warns if the weights are being trained and the learned ranges are not."""

    weights: WeightIndex
    last: list[float] | None = None
    updates: int = 0

    @hidden_from_compiler
    def is_settled(self, store: Store) -> bool:
        tensors = (weight.tensor() for weight in self.weights.all())
        trained = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
        now = [_checksum(list(store.parameters())), _checksum(trained[-2:])]
        before, self.last = self.last or now, now
        if now[0] != before[0]:
            return True
        self.updates += now[1] != before[1] and store.switches.is_on(Switch.QUANTIZING)
        if self.updates >= _UPDATES_TO_WAIT:
            warnings.warn(
                "The weights are being trained, but the learned ranges are in no optimizer. Add "
                "them: "
                "optimizer.add_param_group({'params': fxquant.range_parameters(prepared)}).",
                FallbackWarning,
                stacklevel=2,
            )
        return self.updates >= _UPDATES_TO_WAIT


@dataclass(eq=False)
class TrainingStep(Owned, Stored):
    store: Store
    norm_modes: NormModes
    optimizer_watch: OptimizerWatch | None = None
    is_running: bool = False

    def run(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self.is_running:
            return forward(args, kwargs)
        switches = self.store.switches
        if is_on_host(switches.values):  # elsewhere it follows at the next train() or load
            self.norm_modes.follow_switch()
        if not ((self.optimizer_watch or distributed.is_running()) and switches.is_active):
            return forward(args, kwargs)
        self.is_running = True
        try:
            result = forward(args, kwargs)
        finally:
            self.is_running = False
        if self.optimizer_watch and self.optimizer_watch.is_settled(self.store):
            self.optimizer_watch = None
        if switches.read()[1] is not False and not is_in_backward():
            distributed.merge_ranges(self.store)
        return result


def _checksum(tensors: Sequence[Tensor]) -> float:
    return sum(float(tensor.detach().double().abs().sum()) for tensor in tensors)
