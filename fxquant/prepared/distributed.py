"""Gives all ranks the same ranges, true to all their data, whenever they share gradients.

That is one small all-reduce at the end of a backward pass, and another for learned ranges. So a
rank never waits for the others at a point where the float model would not.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from fxquant.layers.quantizer import Quantizer
from fxquant.layers.state import LEAST_WEIGHT
from fxquant.prepared.store import Store
from fxquant.stored import Stored
from fxquant.util import torch_private
from fxquant.util.values import leaves_in


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


@torch.no_grad()
def merge_ranges(store: Store, group: Any = None, has_data: bool = True) -> None:
    """Each range becomes the union of the ranks' ranges, and each mark of usage is shared."""
    ranges, usage = [quantizer.range for quantizer in store.all_of(Quantizer)], store.usage.values
    ends = torch.stack(ranges) if ranges else usage.new_zeros(0, 3)
    signs = ends.new_ones(3)
    signs[0].neg_()
    # The largest of each: minus the low end, the high end, and whether the range is set.
    ends = signs * ends / ends[:, 2:].clamp_min(LEAST_WEIGHT)
    values = torch.cat((ends.flatten() * has_data, usage))
    all_reduce(values, "MAX", group)
    ends = signs * values[: ends.numel()].view(-1, 3)
    torch_private.copy_each([*ranges, usage], [*ends.unbind(), values[ends.numel() :]])


@torch.no_grad()
def average_gradients(parameters: Sequence[Tensor], group: Any, has_data: bool) -> None:
    """As DistributedDataParallel does, but a parameter may have none."""
    own = [p.grad if has_data and p.grad is not None else torch.zeros_like(p) for p in parameters]
    all_reduce(flat := torch.cat(own) / dist.get_world_size(group), "SUM", group)
    for parameter, mean in zip(parameters, flat.split(list(map(len, own))), strict=True):
        parameter.grad = mean if has_data else parameter.grad


@dataclass(eq=False)
class AfterBackward:
    """Runs once at the end of a backward pass that reaches any of some forwards' outputs."""

    action: Callable[[], None]
    is_due: bool = False

    @torch_private.hidden_from_compiler
    def watch(self, output: object) -> None:
        leaves = (leaf for leaf in leaves_in(output) if isinstance(leaf, Tensor))
        for tensor in (tensor for tensor in leaves if tensor.grad_fn is not None):
            self.is_due = True
            tensor.register_hook(lambda _: torch_private.after_backward(self._run))

    def _run(self) -> None:
        if self.is_due:
            self.is_due = False
            self.action()


class FollowsDDP(Stored):
    """A forward hook on DistributedDataParallel, and a stand-in for its ``join_hook``."""

    def __init__(self, wrapper: DistributedDataParallel, stores: Sequence[Store]) -> None:
        self._from_data({"wrapper": wrapper, "stores": list(stores)})

    def _to_data(self) -> dict[str, Any]:
        return {"wrapper": self.wrapper, "stores": self.stores}

    def _from_data(self, data: dict[str, Any]) -> None:
        self.wrapper, self.stores = data["wrapper"], data["stores"]
        self.merging = AfterBackward(self.merge)

    def merge(self, has_data: bool = True) -> None:
        for store in self.stores:
            merge_ranges(store, self.wrapper.process_group, has_data)
        if learned := self._learned_ranges():
            average_gradients(learned, self.wrapper.process_group, has_data)

    def _learned_ranges(self) -> list[Tensor]:
        return [p for store in self.stores for p in store.parameters() if p.requires_grad]

    def see_forward(self, _: nn.Module, args: object, output: object) -> None:
        if torch.is_grad_enabled() and self.wrapper.require_backward_grad_sync:
            self.merging.watch(output)

    def join_hook(self, **options: Any) -> JoinHook:
        hook = type(self.wrapper).join_hook(self.wrapper, **options)
        hook.main_hook = functools.partial(self._shadow, hook.main_hook)
        hook.post_hook = functools.partial(self._catch_up, hook.post_hook)
        return hook

    def _shadow(self, shadow_step: Callable[[], None]) -> None:
        """A rank that has run out of data answers each collective call of the others."""
        shadow_step()
        if self.wrapper.require_forward_param_sync:  # they have shared gradients
            self.merge(has_data=False)

    def _catch_up(self, share_weights: Callable[[bool], None], is_last_joiner: bool) -> None:
        share_weights(is_last_joiner)
        if learned := self._learned_ranges():
            group = self.wrapper.process_group
            last = learned[0].new_tensor(dist.get_rank(group) if is_last_joiner else -1)
            all_reduce(last, "MAX", group)
            broadcast(learned, int(last), group)


def enter_ddp(wrapper: DistributedDataParallel, model: nn.Module) -> None:
    """``wrapper`` is being built. Our state starts as rank 0's, and is then left out of its work.

    Or it would broadcast buffers in each forward, also where the float model has none, and wait
    for the gradients of learned ranges that are not in use.
    """
    stores = {path: m for path, m in model.named_modules() if isinstance(m, Store)}
    ours = {p for store in stores.values() for p in store.parameters()}
    has_other_work = bool(ours) and any(p.requires_grad for p in {*model.parameters()} - ours)
    for path, store in stores.items():
        state = dict(store.named_buffers(path))
        state.update(store.named_parameters(path) if has_other_work else ())
        wrapper.parameters_to_ignore.update(state)
        broadcast(list(state.values()), 0, wrapper.process_group)
    if trainable := [store for store in stores.values() if not store.is_converted]:
        follower = FollowsDDP(wrapper, trainable)
        wrapper.register_forward_hook(follower.see_forward)
        vars(wrapper)["join_hook"] = follower.join_hook
        for store in trainable:
            store.is_under_ddp = True


def broadcast(tensors: Sequence[Tensor], rank: int, group: Any = None) -> None:
    for tensor in tensors:
        with _sendable(tensor.detach(), group) as sent:
            dist.broadcast(sent, group=group, group_src=rank)


def all_reduce(tensor: Tensor, op: Literal["SUM", "MAX"], group: Any = None) -> None:
    with _sendable(tensor, group) as sent:
        dist.all_reduce(sent, getattr(dist.ReduceOp, op), group)


@contextlib.contextmanager
def _sendable(tensor: Tensor, group: Any) -> Iterator[Tensor]:
    """NCCL takes no CPU tensors, and a model may be calibrated before it is moved."""
    if not tensor.is_cpu or "cpu:" in (backends := dist.get_backend_config(group)):
        yield tensor
        return
    yield (sent := tensor.to(backends.partition(":")[0]).contiguous())
    tensor.copy_(sent)
