"""Turns a converted model into one graph of ATen ops, Python forwards included."""

import contextlib
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.deployment.call import Call, Capture, Condition, swap_buffers
from fxquant.deployment.exporters import ONE_AT_A_TIME, quiet
from fxquant.deployment.key_values import call_with_cache
from fxquant.deployment.source_lines import GuardLines, users_line
from fxquant.errors import ExportError, first_line
from fxquant.layers.integer import FixedQuantizer, IntegerLayer
from fxquant.prepared.parts import parts_of
from fxquant.util import torch_private
from fxquant.util.values import Arguments, leaves_in, objects_with_tensors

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
        free = (size for shape in self.seen.shapes for size in shape if type(size) is torch.SymInt)
        if (environment := next((size.node.shape_env for size in free), None)) is not None:
            self.seen.lines = GuardLines(environment.guards)
        own = swap_buffers(self.model, {path: t.clone() for path, t in call.state.items()})
        try:
            # For the labels. No hook can end this: under export, none runs after an exception.
            with fx.traceback.preserve_node_meta(), self.seen.lines or contextlib.nullcontext():
                value = call_with_cache(self.model, call.args, call.kwargs)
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
    lines: GuardLines | None = None  # if a size is free
    refusal: ExportError | None = None


def flat_inputs(example: Arguments) -> tuple[Tensor, ...]:
    return tuple(tensor.clone() for tensor in Call.like(example).tensors)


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
    store, call, seen = parts_of(model, "export").store, Call.like(example), _Seen()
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
        fixed = seen.lines and _fixed_axis(_free_axes(axes, seen.shapes), seen.lines)
        raise ExportError(fixed or _explanation(error, any(shapes))) from error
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
    conditions = [Condition(each.expr, users_line(each.sloc.framework_loc)) for each in guards]
    return Capture(names, {place: node.expr for place, node in nodes.items()}, conditions)


def _fixed_axis(capture: Capture, lines: GuardLines) -> str | None:
    """Says which free axis the forward has made a constant, if any, and where."""
    for place, size in capture.symbols.items():
        if size.is_number:
            line = lines.that_fixes(size)
            culprit = f"the code at {line}" if line else "the model"
            return (
                f"The axis {capture.names[place]!r} cannot be free: {culprit} fixes it at {size}, "
                "as by a loop over it, int() of it, or a layer or a constant of that size. Rewrite "
                "that with tensor ops, or free only the other axes, with dynamic_axes."
            )
    return None


def _explanation(error: BaseException, is_dynamic: bool) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    inside = frames[max((i for i, f in enumerate(frames) if f.filename == __file__), default=0) :]
    own = [(line, frame.name) for frame in inside if (line := users_line(frame))]
    place = " at {}, in {}".format(*own[-1]) if own else ""
    advice = "A file holds one path through the code: remove branches on tensor values there"
    if is_dynamic:
        advice += ", or export without dynamic axes if the model needs a fixed size"
    return f"The model cannot be exported{place} ({first_line(error)}). {advice}."
