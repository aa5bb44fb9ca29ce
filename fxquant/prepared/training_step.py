"""What happens once for each forward of a prepared model in training."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxquant.errors import FallbackWarning
from fxquant.prepared import distributed
from fxquant.prepared.store import Store
from fxquant.util.copying import Owned

_UPDATES_TO_WAIT = 3


def run(store: Store, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if store.is_stepping or not (store.optimizer_watch or distributed.is_running()):
        return forward(args, kwargs)
    store.is_stepping = True
    try:
        result = forward(args, kwargs)
    finally:
        store.is_stepping = False
    if store.optimizer_watch and store.optimizer_watch.is_settled(store):
        store.optimizer_watch = None
    if store.switches.observing and torch._C._current_graph_task_id() == -1:
        distributed.merge_ranges(store)
    return result


class OptimizerWatch(Owned):
    """Warns if the weights are being trained and the learned ranges are not."""

    def __init__(self) -> None:
        self.last: list[float] | None = None
        self.updates = 0

    @torch._disable_dynamo
    def is_settled(self, store: Store) -> bool:
        ours = list(store.parameters())
        theirs = [w.tensor() for w in store.weights.values()]
        now = [
            _checksum(ours),
            _checksum([t for t in theirs if t is not None and t.requires_grad][-2:]),
        ]
        before, self.last = self.last or now, now
        if now[0] != before[0]:
            return True
        self.updates += now[1] != before[1] and store.switches.quantizing
        if self.updates >= _UPDATES_TO_WAIT:
            warnings.warn(
                "The weights are being trained, but the learned ranges are in no optimizer. Add "
                "them: "
                "optimizer.add_param_group({'params': fxquant.range_parameters(prepared)}).",
                FallbackWarning,
                stacklevel=2,
            )
        return self.updates >= _UPDATES_TO_WAIT


def _checksum(tensors: list[Any] | list[Tensor]) -> float:
    return sum(float(tensor.detach().double().abs().sum()) for tensor in tensors)
