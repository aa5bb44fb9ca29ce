"""Makes a quantized run take the discrete choices that the float run took.

Rounding may tip a threshold or swap two scores. A healthy detector then returns its boxes in
another order, and a decoder goes on with another word: element by element, both look like noise.
"""

from collections import defaultdict, deque
from collections.abc import Hashable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxquant.util.authors import user_frames

_MOSTLY_OTHER = 0.25  # the share of a choice's entries
# For each call site, in order: a choice's float operand, and its result.
Choices = dict[Hashable, list[tuple[Tensor, Tensor]]]


class _Watcher(TorchFunctionMode):
    """A choice is an op from floats to integers or booleans: argmax, topk, ``>``, NMS."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_pair = isinstance(result, tuple) and len(result) == 2  # values and indices
        choice = result[1] if is_pair else result
        if not isinstance(choice, Tensor) or choice.is_floating_point() or choice.is_complex():
            return result
        if not (args and isinstance(args[0], Tensor) and args[0].is_floating_point()):
            return result
        place = [(frame.f_code, frame.f_lasti) for frame in user_frames()[:1]]
        choice = self.choose((func, args[0].shape, *place), args[0], choice)
        return type(result)((result[0], choice)) if is_pair else choice

    def choose(self, site: Hashable, operand: Tensor, choice: Tensor) -> Tensor:
        raise NotImplementedError


class Recording(_Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.choices: Choices = defaultdict(list)

    def choose(self, site: Hashable, operand: Tensor, choice: Tensor) -> Tensor:
        self.choices[site].append((operand.clone(), choice.clone()))
        return choice


class Last(_Watcher):
    """Keeps the values on which the latest choice was made."""

    operand: Tensor | None = None

    def choose(self, site: Hashable, operand: Tensor, choice: Tensor) -> Tensor:
        self.operand = operand
        return choice


class Replay(_Watcher):
    def __init__(self, choices: Choices) -> None:
        super().__init__()
        self.pending = {site: deque(made) for site, made in choices.items()}
        # In float and here, the operand of the first choice that would have gone mostly otherwise.
        # It must be judged too, or the replay would hide a ruin before it.
        self.parting: tuple[Tensor, Tensor] | None = None

    def choose(self, site: Hashable, operand: Tensor, choice: Tensor) -> Tensor:
        if not self.pending.get(site):
            return choice
        float_operand, float_choice = self.pending[site].popleft()
        if self.parting is None and _mostly_differ(choice, float_choice):
            self.parting = float_operand, operand.clone()
        return float_choice.clone()


def _mostly_differ(first: Tensor, second: Tensor) -> bool:
    return first.shape != second.shape or bool((first != second).float().mean() > _MOSTLY_OTHER)
