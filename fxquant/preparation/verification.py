"""Checks promise 1 on the example: with quantization off, the prepared model is the float model."""

import contextlib
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fxquant.errors import ModelError, first_line
from fxquant.layers.weight_quantizer import WeightQuantizer
from fxquant.prepared.parts import own_parts
from fxquant.prepared.store import STORE
from fxquant.util import interrupts, randomness, warning_filters
from fxquant.util.copying import structural_copy
from fxquant.util.memory import HUGE, LARGE, free_copies_of
from fxquant.util.modes import set_mode
from fxquant.util.values import Arguments, tensors_in

_TOLERANCES = {"outputs": 1e-3, "buffers": 1e-3, "gradients": 3e-2}
# A model that tosses a coin passes for a wrong graph once in 4 ** (_REPEATS + 1) times at most.
_REPEATS = 8
_SUMS = 4099  # a prime, so that no sum runs along an axis, where gradients often cancel


@dataclass
class _Behaviour:
    outputs: list[Tensor]
    buffers: list[Tensor]
    gradients: list[Tensor]


class Verifier:
    """Runs clones, so that the user's model and the random state stay as they were."""

    def __init__(self, model: nn.Module, example: Arguments) -> None:
        self.model, self.example = model, example
        self.notes: list[str] = []
        try:
            self.wanted = {False: self._observe(model, False)}
        except Exception as error:
            raise ModelError(
                f"The model rejects example_inputs: {first_line(error)}. Give what you would call "
                "it with: a tensor, a tuple of arguments or a dict of keyword arguments."
            ) from error
        try:
            self.wanted[True] = self._observe(model, True)
        except Exception as error:  # noqa: BLE001 - training may take other arguments; the report says so
            self.notes.append(
                f"Train mode is unverified: the model rejects the example ({first_line(error)})."
            )

    def mismatch(self, prepared: nn.Module) -> str | None:
        for training in list(self.wanted):
            mode = "train" if training else "eval"
            try:
                difference = self._differs(prepared, training)
                is_chance = difference and self._is_chance(prepared, training)
            except Exception as error:  # noqa: BLE001 - the fault is narrowed down and reported
                return f"raises {first_line(error)} in {mode} mode"
            if is_chance:
                del self.wanted[training]
                self.notes.append(
                    f"{mode.title()} mode is unverified: the model does not repeat itself."
                )
            elif difference:
                return f"gives other {difference} in {mode} mode"
        return None

    def _differs(self, model: nn.Module, training: bool) -> str | None:
        return _difference(self.wanted[training], self._observe(model, training))

    def _is_chance(self, prepared: nn.Module, training: bool) -> bool:
        """Some generators cannot be rewound: a closure's, and those that threads share."""
        return any(
            self._differs(self.model, training) or not self._differs(prepared, training)
            for _ in range(_REPEATS)
        )

    def _observe(self, model: nn.Module, training: bool) -> _Behaviour:
        free_copies_of(model)
        offsets = (each.offsets for each in model.modules() if isinstance(each, WeightQuantizer))
        sandbox = structural_copy(model, clone=True, kept=offsets)  # float ops never see them
        set_mode(sandbox, training)
        sketches = _sketched_gradients(sandbox) if training else {}
        parts = own_parts(sandbox)
        in_float = parts.store.switches.held_at(False, False) if parts else contextlib.nullcontext()
        with (
            interrupts.restoring(),
            in_float,
            randomness.kept(),
            warning_filters.ignored(),
            torch.inference_mode(False),
            torch.set_grad_enabled(training),
        ):
            outputs = tensors_in(self.example.feed(sandbox))
            # Even without gradients, a view of a parameter says that it requires one.
            if losses := [t.float().sin().mean() for t in outputs if training and t.requires_grad]:
                torch.stack(losses).sum().backward()
        buffers = [b for name, b in sandbox.named_buffers() if not name.startswith(f"{STORE}.")]
        found = (sketches.get(id(each), each.grad) for each in sandbox.parameters())
        gradients = [each for each in found if each is not None]
        return _Behaviour([t.detach() for t in outputs], buffers, gradients)


def _sketched_gradients(model: nn.Module) -> dict[int, Tensor]:
    """Backward then leaves a few sums in place of each large gradient, by its parameter's id.

    A huge parameter gets none: if it is tied, two of its size would be there at once.
    """

    def sketch(parameter: Tensor) -> None:
        assert parameter.grad is not None
        values, parameter.grad = parameter.grad.to_dense().flatten(), None
        whole = len(values) // _SUMS * _SUMS
        sums = values[:whole].view(-1, _SUMS).sum(0)
        sums[: len(values) - whole] += values[whole:]
        sketches[id(parameter)] = sketches.get(id(parameter), 0) + sums

    sketches: dict[int, Tensor] = {}
    for each in model.parameters():
        if each.numel() > HUGE:
            each.requires_grad_(False)
        elif each.numel() > LARGE and each.requires_grad and type(each) is nn.Parameter:
            each.register_post_accumulate_grad_hook(sketch)
    return sketches


def _difference(wanted: _Behaviour, got: _Behaviour) -> str | None:
    for part, tolerance in _TOLERANCES.items():
        first, second = getattr(wanted, part), getattr(got, part)
        if [(t.shape, t.dtype) for t in first] != [(t.shape, t.dtype) for t in second]:
            return part
        sizes = [_error_and_size(a, b) for a, b in zip(first, second, strict=True)]
        if part == "gradients":  # one alone may be pure rounding noise, as before a BatchNorm
            sizes = [(sum(error for error, _ in sizes), sum(size for _, size in sizes))]
        if any(error > tolerance * size + 1e-7 for error, size in sizes):
            return part
    return None


def _error_and_size(wanted: Tensor, got: Tensor) -> tuple[float, float]:
    wanted, got = (
        t.to_dense().to(torch.complex64 if t.is_complex() else torch.float32) for t in (wanted, got)
    )
    wanted, got = (t.nan_to_num(1e15, 1e15, -1e15) for t in (wanted, got))
    return (wanted - got).norm().item(), wanted.norm().item()
