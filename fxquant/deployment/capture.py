"""Turns a converted model into one graph of ATen ops, Python forwards included."""

import contextlib
import gc
import io
import logging
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from fxquant.errors import ExportError, FallbackWarning, ModelError, first_line
from fxquant.layers.integer import FixedQuantizer, IntegerLayer
from fxquant.prepared.parts import parts_of
from fxquant.util import torch_private
from fxquant.util.authors import Author, author
from fxquant.util.copying import structural_copy
from fxquant.util.values import Arguments, tensors_in


class Flat(nn.Module):
    """The model as a function from tensors to a tuple of tensors."""

    def __init__(self, model: nn.Module, example: Arguments) -> None:
        super().__init__()
        self.model, self.example = model, example.map(lambda tensor: torch.empty(0))
        self.training = False

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        remaining = iter(tensors)
        call = self.example.map(lambda _: next(remaining))
        return tuple(tensors_in(self.model(*call.args, **call.kwargs)))


def flat_inputs(example: Arguments) -> tuple[Tensor, ...]:
    return tuple(tensor.clone() for tensor in tensors_in((example.args, example.kwargs)))


def input_names(model: nn.Module, example: Arguments) -> list[str]:
    parameters = parts_of(model, "export").regions[""].signature.names
    named = {
        parameters[i] if i < len(parameters) else f"input{i}": v for i, v in enumerate(example.args)
    }
    names: list[str] = []
    for name, value in (named | example.kwargs).items():
        count = len(tensors_in(value))
        names += [name] if isinstance(value, Tensor) else [f"{name}_{i}" for i in range(count)]
    return names


def check_example(model: nn.Module, example: Arguments) -> None:
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("error", FallbackWarning)
            example.feed(structural_copy(model, clone=True))
    except FallbackWarning as warning:
        raise ExportError(f"On these example inputs, {warning}") from None
    except Exception as error:
        raise ModelError(
            f"The model rejects example_inputs: {first_line(error)}. Give what you would call it "
            "with."
        ) from error


def capture(
    model: nn.Module, example: Arguments, axes: Sequence[Mapping[int, str]] = ()
) -> "torch.export.ExportedProgram":
    """An ``ExportedProgram``. ``model`` must be a copy: a forward may cache what it is given."""
    store = parts_of(model, "export").store
    for layer in store.all_of(IntegerLayer):
        layer.is_captured = True
    for quantizer in store.all_of(FixedQuantizer):
        quantizer.constants = quantizer.scale_and_zero_point()
    shapes = [dict.fromkeys(free, torch.export.Dim.DYNAMIC) for free in axes]
    try:
        with quiet(), torch.no_grad(), torch_private.sizes_of_one_stay_dynamic():
            dynamic = (tuple(shapes),) if any(shapes) else None
            program = torch.export.export(
                Flat(model, example), flat_inputs(example), dynamic_shapes=dynamic, strict=False
            )
    except Exception as error:
        raise ExportError(_explanation(error, any(shapes))) from error
    torch_private.drop_input_checks(program)
    return program


def _explanation(error: Exception, is_dynamic: bool) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    inside = frames[max((i for i, f in enumerate(frames) if f.filename == __file__), default=0) :]
    own = [
        f for f in inside if author(f.filename) is Author.USER and not f.filename.startswith("<")
    ]
    place = f" at {own[-1].filename}:{own[-1].lineno}, in {own[-1].name}" if own else ""
    advice = "A file holds one path through the code: remove branches on tensor values there"
    if is_dynamic:
        advice += ", or export without dynamic axes if the model needs a fixed size"
    return f"The model cannot be exported{place} ({first_line(error)}). {advice}."


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The exporters warn of their own internals, which a user can do nothing about."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    # They also make so many objects that collecting would take most of the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)
        if was_collecting:
            gc.enable()
