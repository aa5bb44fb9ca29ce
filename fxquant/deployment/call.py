"""One call of a model, as the flat list of tensors that a runtime takes and gives."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.deployment.key_values import call_with_cache
from fxquant.util.torch_private import buffer_table
from fxquant.util.values import Arguments, copied_object, leaves_in, map_leaves, tensors_in


class Condition(NamedTuple):
    """Something about the sizes that a captured graph takes for granted."""

    test: Any  # a SymPy expression
    source: str | None  # the user's line that asked
    cause: str | None = None  # that, or the line of the op that asked


class Capture(NamedTuple):
    """What a back end has captured: by input and axis, each free axis's name and symbol."""

    names: dict[tuple[int, int], str]
    symbols: dict[tuple[int, int], Any]
    conditions: list[Condition]
    quantizers: frozenset[str] = frozenset()  # those that it has called


class Result(NamedTuple):
    value: Any  # as the model returned it
    outputs: list[Tensor]  # as a runtime should give them
    arguments: Arguments  # as the model left them


@dataclasses.dataclass(frozen=True)
class Call(Arguments):
    """Buffers in ``state`` are inputs after the arguments, and outputs after the results."""

    state: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # by path
    state_axes: dict[str, dict[int, str]] = dataclasses.field(default_factory=dict)  # free ones
    opens_objects: bool = False  # the tensors in a returned object, such as a cache, are outputs
    captures: list[Capture] = dataclasses.field(default_factory=list)  # shared with its copies

    @classmethod
    def like(cls, example: Arguments) -> "Call":
        return example if isinstance(example, Call) else cls(example.args, example.kwargs)

    def map(self, function: Callable[[Tensor], Any]) -> "Call":
        plain = super().map(function)
        state = {path: function(tensor) for path, tensor in self.state.items()}
        return dataclasses.replace(self, args=plain.args, kwargs=plain.kwargs, state=state)

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs, self.state))

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Call":
        remaining = iter(tensors)
        return self.map(lambda _: next(remaining))

    def arguments(self) -> Arguments:
        """A copy that a model may change, as a decoder does the cache that it is given."""
        return Arguments(*map_leaves((self.args, self.kwargs), lambda x: _cloned(copied_object(x))))

    def feed(self, model: Callable[..., Any]) -> Any:
        own = self.arguments()
        return call_with_cache(model, own.args, own.kwargs)

    def with_own_objects(self) -> "Call":
        args, kwargs = map_leaves((self.args, self.kwargs), copied_object)
        return dataclasses.replace(self, args=args, kwargs=kwargs)

    def results(self, value: Any) -> list[Tensor]:
        if not self.opens_objects:
            return tensors_in(value)
        return [leaf for leaf in leaves_in(value) if isinstance(leaf, Tensor)]

    @torch.no_grad()
    def run(self, model: nn.Module) -> Result:
        """``model`` must be a private copy."""
        for path, tensor in self.state.items():
            if (buffer := model.get_buffer(path)).shape == tensor.shape:
                buffer.copy_(tensor)
            else:  # one of its axes is free
                swap_buffers(model, {path: tensor.clone()})
        own = self.arguments()
        value = call_with_cache(model, own.args, own.kwargs)
        value = map_leaves(value, _cloned)  # it may be a buffer
        state = [model.get_buffer(path).clone() for path in self.state]
        return Result(value, [*self.results(value), *state], own)

    def after(self, outputs: Sequence[Tensor]) -> "Call":
        """With the state that an earlier call has left."""
        new = outputs[len(outputs) - len(self.state) :]
        return dataclasses.replace(self, state=dict(zip(self.state, new, strict=True)))


def _cloned(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


def swap_buffers(model: nn.Module, new: Mapping[str, Any]) -> dict[str, Any]:
    """Put other tensors in the place of some buffers, and return the earlier ones."""
    earlier = {}
    for path, tensor in new.items():
        owner, _, name = path.rpartition(".")
        table = buffer_table(model.get_submodule(owner))
        earlier[path], table[name] = table.get(name), tensor
    return earlier
