"""Turns a converted model into one graph of ATen ops, Python forwards included."""

import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.deployment.call import Call, Capture, Condition, swap_buffers
from fxquant.deployment.exporters import ONE_AT_A_TIME, quiet
from fxquant.errors import ExportError, first_line
from fxquant.layers.integer import FixedQuantizer, IntegerLayer
from fxquant.prepared.parts import parts_of
from fxquant.util import torch_private
from fxquant.util.authors import Author, author
from fxquant.util.values import Arguments, leaves_in, objects_with_tensors, tensors_in

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class _ForwardError(Exception):
    """Carries a forward's error past torch.export, which would print a graph for some kinds."""


class Flat(nn.Module):
    """The model as a function from tensors to a tuple of tensors."""

    def __init__(self, model: nn.Module, example: Call, seen: "_Seen") -> None:
        super().__init__()
        self.model, self.training = model, False
        self.example, self.seen = example.map(lambda _: torch.empty(0)).with_own_objects(), seen

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        call = self.example.with_tensors(tensors)
        self.seen.shapes = [tuple(tensor.shape) for tensor in tensors]
        own = swap_buffers(self.model, {path: t.clone() for path, t in call.state.items()})
        try:
            value = self.model(*call.args, **call.kwargs)
        except Exception as error:
            raise _ForwardError(error) from error
        finally:
            state = swap_buffers(self.model, own)
        if any(isinstance(leaf, _SYMBOLIC) for leaf in leaves_in(value, call.opens_objects)):
            self.seen.refusal = number_in_output("number")
        elif not call.results(value):
            self.seen.refusal = ExportError(
                f"The model returns a {type(value).__name__} with no tensor that a graph could "
                "give. Return tensors, alone or in tuples, dicts or dataclasses."
            )
        return (*call.results(value), *state.values())


class _Seen:
    """What only the forward under capture can see."""

    shapes: Sequence[Sequence[Any]] = ()
    refusal: ExportError | None = None


def _as_call(example: Arguments) -> Call:
    return example if isinstance(example, Call) else Call(example.args, example.kwargs)


def flat_inputs(example: Arguments) -> tuple[Tensor, ...]:
    return tuple(tensor.clone() for tensor in _as_call(example).tensors)


def input_names(model: nn.Module, example: Arguments) -> list[str]:
    parameters = parts_of(model, "export").regions[""].signature.names
    named = {
        parameters[i] if i < len(parameters) else f"input{i}": v for i, v in enumerate(example.args)
    }
    names: list[str] = []
    for name, value in (named | example.kwargs).items():
        count = len(tensors_in(value))
        names += [name] if isinstance(value, Tensor) else [f"{name}_{i}" for i in range(count)]
    return names + [f"state.{path}" for path in _as_call(example).state]


def refuse_hidden_inputs(example: Arguments) -> None:
    if found := objects_with_tensors((example.args, example.kwargs)):
        raise ExportError(
            f"An argument is a {type(found[0]).__name__} that holds tensors, which a graph can "
            "neither read nor update. Pass them in a tuple, a dict or a dataclass, or lower the "
            "model for the target 'x86'."
        )


def number_in_output(kind: str) -> ExportError:
    return ExportError(
        f"The model returns a Python {kind} that changes from call to call, and a graph holds "
        "only tensors. Return a tensor, without .item() or .tolist(), or lower the model for the "
        "target 'x86'."
    )


def capture(
    model: nn.Module, example: Arguments, axes: Sequence[Mapping[int, str]] = ()
) -> "torch.export.ExportedProgram":
    """An ``ExportedProgram``. ``model`` must be a copy: a forward may cache what it is given."""
    refuse_hidden_inputs(example)
    store, call, seen = parts_of(model, "export").store, _as_call(example), _Seen()
    for layer in store.all_of(IntegerLayer):
        layer.is_captured = True
    for quantizer in store.all_of(FixedQuantizer):
        quantizer.constants = quantizer.scale_and_zero_point()
    shapes = [dict.fromkeys(free, torch.export.Dim.DYNAMIC) for free in axes]
    try:
        with ONE_AT_A_TIME, quiet(), torch.no_grad(), torch_private.sizes_of_one_stay_dynamic():
            dynamic = (tuple(shapes),) if any(shapes) else None
            program = torch.export.export(
                Flat(model, call, seen), flat_inputs(call), dynamic_shapes=dynamic, strict=False
            )
    except _ForwardError as carrier:
        raise ExportError(_explanation(carrier.args[0], any(shapes))) from carrier.args[0]
    except Exception as error:
        raise ExportError(_explanation(error, any(shapes))) from error
    if seen.refusal is not None:
        raise seen.refusal
    torch_private.drop_input_checks(program)
    call.captures.append(_free_axes(axes, seen.shapes))
    return program


def _free_axes(axes: Sequence[Mapping[int, str]], shapes: Sequence[Sequence[Any]]) -> Capture:
    names = {
        (index, axis % len(shapes[index])): name
        for index, free in enumerate(axes)
        for axis, name in free.items()
    }
    sizes = {(index, axis): shapes[index][axis] for index, axis in names}
    nodes = {place: size.node for place, size in sizes.items() if isinstance(size, torch.SymInt)}
    environment = next((node.shape_env for node in nodes.values()), None)
    guards = environment.guards if environment else []
    conditions = [Condition(guard.expr, _users_line(guard.sloc.framework_loc)) for guard in guards]
    return Capture(names, {place: node.expr for place, node in nodes.items()}, conditions)


def _users_line(frame: object) -> str | None:
    is_users = isinstance(frame, traceback.FrameSummary) and _is_users(frame)
    return f"{frame.filename}:{frame.lineno}" if is_users else None  # type: ignore[attr-defined]


def _is_users(frame: traceback.FrameSummary) -> bool:
    return author(frame.filename) is Author.USER and not frame.filename.startswith("<")


def _explanation(error: BaseException, is_dynamic: bool) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    inside = frames[max((i for i, f in enumerate(frames) if f.filename == __file__), default=0) :]
    own = list(filter(_is_users, inside))
    place = f" at {own[-1].filename}:{own[-1].lineno}, in {own[-1].name}" if own else ""
    advice = "A file holds one path through the code: remove branches on tensor values there"
    if is_dynamic:
        advice += ", or export without dynamic axes if the model needs a fixed size"
    return f"The model cannot be exported{place} ({first_line(error)}). {advice}."
