"""What happens once for each forward of a prepared model in training."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from fxquant.errors import FallbackWarning
from fxquant.layers.state import is_on_host
from fxquant.layers.switches import Switch
from fxquant.prepared import distributed
from fxquant.prepared.norm_modes import NormModes
from fxquant.prepared.store import Store
from fxquant.prepared.weights import WeightIndex
from fxquant.stored import Stored
from fxquant.util.ownership import Owned
from fxquant.util.torch_private import hidden_from_compiler, is_in_backward

_UPDATES_TO_WAIT = 3
# Each look waits for a device. If the first ones do not settle it, as in a float phase, few follow.
_FIRST_LOOKS, _CALLS_PER_LOOK = 8, 100


class Keeper(Protocol):
    """Brings the plan up to date with what has been done to the model between calls."""

    def follow_move(self) -> None: ...
    def follow_changes(self) -> None: ...
    def accept_changes(self) -> None: ...


@dataclass(eq=False)
class OptimizerWatch(Owned, Stored):
    """Warns if the weights are being trained and the learned ranges are not."""

    weights: WeightIndex
    last: list[float] | None = None
    updates: int = 0
    calls = 0

    def _to_data(self) -> dict[str, Any]:
        return {name: value for name, value in super()._to_data().items() if name != "calls"}

    @hidden_from_compiler
    def is_settled(self, store: Store) -> bool:
        self.calls += 1
        is_due = self.calls <= _FIRST_LOOKS or not self.calls % _CALLS_PER_LOOK
        if not (is_due or store.switches.values.is_cpu):
            return False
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
    has_facade: bool = False
    keeper: Keeper | None = None  # a converted model has none

    def follow_facade(self) -> None:
        """A root whose ``train()`` is no mode switch sets the modes of its children alone."""
        if self.has_facade:
            is_training = any(child.training for child in self.norm_modes.root.children())
            if is_training != self.store.training:
                self.store.train(is_training)
            if self.norm_modes.applied:
                self.norm_modes.apply(True)

    def run(self, forward: Callable[..., Any], *call: Any) -> Any:
        if self.is_running:
            return forward(*call)
        switches = self.store.switches
        if is_on_host(switches.values):  # elsewhere it follows at the next train() or load
            self.norm_modes.follow_switch()
        self.norm_modes.notice_wiped_statistics()
        watch = None if torch.compiler.is_dynamo_compiling() else self.optimizer_watch
        merges = not self.store.is_under_ddp and distributed.is_running()
        if not ((watch or merges) and switches.is_active):
            return forward(*call)
        self.is_running = True
        try:
            result = forward(*call)
        finally:
            self.is_running = False
        if watch and watch.is_settled(self.store):
            self.optimizer_watch = None
        if merges and switches.read()[1] is not False:
            self._merge_after_backward(result)
        return result

    @hidden_from_compiler
    def _merge_after_backward(self, result: object) -> None:
        """Under FSDP or a loop of the user's own, each backward pass is taken to be shared."""
        if not is_in_backward():  # where a checkpointed forward runs again
            action = functools.partial(distributed.merge_ranges, self.store)
            distributed.AfterBackward(action).watch(result)


def _checksum(tensors: Sequence[Tensor]) -> float:
    """MPS has no float64."""
    dtypes = (torch.float64 if t.is_cpu or t.is_cuda else torch.float32 for t in tensors)
    return sum(float(t.detach().abs().sum(dtype=d)) for t, d in zip(tensors, dtypes, strict=True))
