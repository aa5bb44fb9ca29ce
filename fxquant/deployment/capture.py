"""Turns a converted model into one graph of ATen ops, Python forwards included."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from fxquant.deployment.call import Call, Capture, Condition, swap_buffers
from fxquant.deployment.exporters import ONE_AT_A_TIME, quiet
from fxquant.deployment.key_values import call_with_cache
from fxquant.deployment.source_lines import Lines, frame_of, users_line
from fxquant.errors import ExportError, first_line
from fxquant.layers.integer import FixedQuantizer, IntegerLayer
from fxquant.prepared.parts import parts_of
from fxquant.util import torch_private
from fxquant.util.values import Arguments, leaves_in, objects_with_tensors

Graph = TypeVar("Graph")
# Calls a function from tensors to tensors on these inputs, and makes a graph of that if it can.
Follower = Callable[[Callable[..., Sequence[Tensor]], Sequence[Tensor]], Graph | None]
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SYMBOL = re.compile(r"\b(s|u|zu?f)\d+\b")  # how torch names the numbers that it does not know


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
            self.seen.lines.guards = environment.guards
        own = swap_buffers(self.model, {path: t.clone() for path, t in call.state.items()})
        try:
            # For the labels. No hook can end this: under export, none runs after an exception.
            with fx.traceback.preserve_node_meta(), self.seen.lines:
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

    def __init__(self) -> None:
        self.lines = Lines(entry=__file__)
        self.shapes: Sequence[Sequence[Any]] = ()
        self.quantizers: set[str] = set()
        self.refusal: ExportError | None = None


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
    call, seen = Call.like(example), _Seen()
    _make_capturable(model, call, seen)
    shapes = [dict.fromkeys(free, torch.export.Dim.DYNAMIC) for free in axes]
    try:
        with ONE_AT_A_TIME, quiet(), torch.no_grad(), torch_private.sizes_of_one_stay_dynamic():
            dynamic = (tuple(shapes),) if any(shapes) else None
            program = torch.export.export(
                Flat(model, call, seen), flat_inputs(call), dynamic_shapes=dynamic, strict=False
            )
    except _ForwardError as carrier:
        raise ExportError(_explanation(carrier.args[0], axes, seen)) from carrier.args[0]
    except Exception as error:
        fixed = seen.shapes and _fixed_axis(_free_axes(axes, seen), seen.lines)
        raise ExportError(fixed or _explanation(error, axes, seen)) from error
    if seen.refusal is not None:
        raise seen.refusal
    torch_private.drop_input_checks(program)
    call.captures.append(_free_axes(axes, seen)._replace(quantizers=frozenset(seen.quantizers)))
    return program


def follow(model: nn.Module, call: Call, follower: Follower[Graph]) -> Graph | None:
    """As ``capture``, at fixed sizes, with ``follower`` in place of ``torch.export``."""
    _make_capturable(model, call, seen := _Seen())
    flat = Flat(model, call, seen)
    with ONE_AT_A_TIME, quiet():
        graph = follower(flat.forward, flat_inputs(call))
    if graph is None or seen.refusal is not None:
        return None
    call.captures.append(Capture({}, {}, [], frozenset(seen.quantizers)))
    return graph


def _make_capturable(model: nn.Module, example: Call, seen: _Seen) -> None:
    refuse_hidden_inputs(example)
    store = parts_of(model, "export").store
    for layer in store.all_of(IntegerLayer):
        layer.is_captured = True
    for quantizer in store.all_of(FixedQuantizer):
        quantizer.constants = quantizer.scale_and_zero_point()
        quantizer.register_forward_hook(lambda own, *_: seen.quantizers.add(own.name))
        for name in ("scale", "zero_point"):  # each buffer costs an input, even if it is unused
            vars(quantizer)[name] = torch_private.buffer_table(quantizer).pop(name)


def _free_axes(axes: Sequence[Mapping[int, str]], seen: _Seen) -> Capture:
    shapes, lines = seen.shapes, seen.lines
    names = {
        (index, axis % len(shapes[index])): name
        for index, free in enumerate(axes)
        for axis, name in free.items()
    }
    sizes = {(index, axis): shapes[index][axis] for index, axis in names}
    nodes = {place: size.node for place, size in sizes.items() if isinstance(size, torch.SymInt)}
    conditions = [
        Condition(guard.expr, users_line(*frame_of(guard)), lines.of_guard(index))
        for index, guard in enumerate(lines.guards)
    ]
    return Capture(names, {place: node.expr for place, node in nodes.items()}, conditions)


def _fixed_axis(capture: Capture, lines: Lines) -> str | None:
    """Says which free axis the forward has made a constant, if any, and where."""
    for place, size in capture.symbols.items():
        if size.is_number:
            line = lines.that_fixes(size)
            culprit = f"the code at {line}" if line else "the model"
            return (
                f"The axis {capture.names[place]!r} cannot be free: {culprit} fixes it at {size}, "
                "as by a loop over it, or a layer or a constant of that size. Rewrite "
                "that with tensor ops, or free only the other axes, with dynamic_axes."
            )
    return None


def _explanation(error: BaseException, axes: Sequence[Mapping[int, str]], seen: _Seen) -> str:
    # Slow to import, and torch.export has done so by now.
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    place = seen.lines.place_of(error)
    if isinstance(error, GuardOnDataDependentSymNode):
        return (
            f"The model cannot be exported{place}: a branch, a loop or a size depends on the data. "
            "A file holds one path through the code: replace branches on tensor values there by "
            "torch.where or a mask, or lower the model for the target 'x86', which keeps Python."
        )
    capture = _free_axes(axes, seen) if seen.shapes else Capture({}, {}, [])
    names = {str(symbol): capture.names[place] for place, symbol in capture.symbols.items()}

    def named(symbol: re.Match[str]) -> str:
        return names.get(symbol[0], "a free size" if symbol[1] == "s" else "a computed number")

    advice = "A file holds only torch's ops on tensors: rewrite that with them"
    if any(axes):
        advice += ", or export without dynamic axes if the model needs a fixed size"
    cause = _SYMBOL.sub(named, first_line(error))
    return f"The model cannot be exported{place} ({cause}). {advice}."
