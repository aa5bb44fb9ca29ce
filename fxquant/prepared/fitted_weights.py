"""Roundings, clips and bias corrections suit one set of weights, and go when others are loaded."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fxquant.prepared.store import STORE, Store
from fxquant.prepared.weights import Weight, WeightIndex
from fxquant.stored import Stored
from fxquant.util.copying import Attachment
from fxquant.util.torch_private import load_pre_hooks, parameter_table


@dataclass(eq=False)
class DropsFits(Attachment, Stored):
    """A hook on each layer, so that it also sees a load into a part of the model.

    The store loads last, so a checkpoint that has fits of its own then brings them.
    """

    own: list[Weight]
    weights: WeightIndex
    store: Store

    def __call__(self, state: dict[str, Any], prefix: str, *_: object) -> None:
        for weight in self.own:
            names = weight.attribute, f"{weight.attribute}_orig"  # the second, once it is pruned
            for name in names:
                tensor = parameter_table(weight.owner).get(name)
                if _is_other(state.get(prefix + name), tensor):
                    self._drop(weight, tensor)

    def _drop(self, weight: Weight, tensor: Tensor | None) -> None:
        for each in self.weights.all():
            is_tied = each is weight or each.tensor() is tensor
            if is_tied and (quantizer := self.store.find_weight_quantizer(each.name)):
                quantizer.reset()


def watch_loads(weights: WeightIndex, store: Store) -> None:
    hooks: dict[int, DropsFits] = {}
    for weight in weights.all():
        hook = hooks.setdefault(id(weight.owner), DropsFits([], weights, store))
        hook.own.append(weight)
        if vars(weight.owner):  # or it is yet to be unpickled
            load_pre_hooks(weight.owner)[STORE] = hook


def _is_other(new: object, old: Tensor | None) -> bool:
    if not isinstance(new, Tensor) or old is None or new.shape != old.shape:
        return False
    if type(old.data) is not Tensor or type(new.data) is not Tensor or old.is_meta or new.is_meta:
        return True  # sharded or without values, so they cannot be compared here
    return not new.to(old.device, old.dtype).equal(old)
