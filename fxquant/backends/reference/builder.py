"""Builds the integer format from a model's ATen graph. docs/runtimes/reference.md defines it."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.backends.captured import is_random, label_of
from fxquant.backends.half_precision import widened
from fxquant.backends.reference import kernels
from fxquant.backends.reference.arguments import encode
from fxquant.backends.reference.document import Document, Encoding, Value
from fxquant.deployment import capture
from fxquant.deployment.protocol import BackendJob, Kernel
from fxquant.deployment.source_lines import place_in
from fxquant.errors import ExportError
from fxquant.layers.integer import IntegerLayer
from fxquant.prepared.parts import parts_of
from fxquant.util.torch_private import NEAREST_EXACT, UNSAFE_VIEW

_REQUANTIZE = torch.ops.fxquant.requantize.default
_DEQUANTIZE = torch.ops.fxquant.dequantize.default
_MOVES = {
    *("view", "reshape", UNSAFE_VIEW, "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("permute", "transpose", "t", "slice", "select"),
    *("split", "split_with_sizes", "chunk", "unbind"),
    *("clone", "contiguous", "alias", "detach", "dropout", "getitem", "max_pool2d", "max_pool3d"),
}


def build(
    job: BackendJob, chosen: list[Kernel] | None = None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """``chosen`` receives a kernel for each op that computes."""
    layers: dict[int, IntegerLayer] = {}  # of the captured copy, by where their codes lie

    def note_layers(model: nn.Module) -> None:
        store = parts_of(model, "export").store
        layers.update((layer.codes.data_ptr(), layer) for layer in store.all_of(IntegerLayer))

    program, document = job.capture(edit=note_layers), Document(job.target)
    with capture.quiet():
        program = widened(program.run_decompositions({}))  # no op writes in place after this
    _Builder(program, document, layers, [] if chosen is None else chosen).run(job.input_names)
    return document.finished()


class _Builder:
    def __init__(
        self,
        program: torch.export.ExportedProgram,
        document: Document,
        layers: dict[int, IntegerLayer],
        chosen: list[Kernel],
    ) -> None:
        self.chosen = chosen
        self.program, self.document, self.layers = program, document, layers
        self.constants: dict[fx.Node, Any] = {}
        self.weights: dict[fx.Node, kernels.Weight] = {}
        self.floats: dict[fx.Node, str] = {}
        self.codes: dict[fx.Node, Value] = {}

    def run(self, input_names: list[str]) -> None:
        signature = self.program.graph_signature
        state = self.program.state_dict | self.program.constants
        if signature.buffers_to_mutate:
            raise ExportError(
                "The model changes a buffer in eval mode, which the integer format cannot hold."
            )
        targets = {spec.arg.name: spec.target for spec in signature.input_specs}
        names = iter(input_names)
        for node in self.program.graph.nodes:
            if node.op == "placeholder" and targets[node.name] is not None:
                self.constants[node] = state[targets[node.name]].detach()
            elif node.op == "placeholder":
                self.floats[node] = self.document.add_input(next(names), node.meta["val"])
            elif node.op == "output":
                results = [n for n in node.args[0] if n.name in signature.user_outputs]
                self.document.outputs = [self.as_float(result) for result in results]
            elif node.users:
                self._add(node)

    def _add(self, node: Any) -> None:
        source = node.args[0] if node.args else None
        if all(value in self.constants for value in node.all_input_nodes) and not is_random(node):
            self._fold(node)
        elif node.target is _REQUANTIZE:
            self.codes[node] = self._quantized(source, Encoding(*node.args[1:5]), node.name)
        elif (
            isinstance(source, fx.Node)
            and source in self.codes
            and (moved := self._moved(node, source))
        ):
            self.codes[node] = moved
        elif not _is_awaited(node):
            self.as_float(node)

    def _fold(self, node: Any) -> None:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.constants.__getitem__)
        self.constants[node] = node.target(*args, **kwargs)
        if node.target is _DEQUANTIZE:
            layer = self.layers.get(args[0].untyped_storage().data_ptr())
            self.weights[node] = kernels.Weight(layer, args[0], args[1], (*args, None)[2])
        elif _name(node) in _MOVES and node.args[0] in self.weights:
            self.weights[node] = self.weights[node.args[0]]

    def _quantized(self, source: Any, encoding: Encoding, name: str) -> Value:
        if source in self.codes:
            return kernels.requantized(self.document, self.codes[source], encoding, name)
        if (
            _name(source) in ("relu", "hardtanh")
            and source.args[0] not in self.codes
            and source not in self.floats
        ):
            low, high = (
                (0.0, None) if _name(source) == "relu" else (*source.args[1:], -1.0, 1.0)[:2]
            )
            return self._quantized(
                source.args[0], encoding.clamped(low, high, self.document.rounding), name
            )
        return self._kernel(source, encoding, name) or self.document.add(
            "quantize", name, [self.as_float(source)], encoding
        )

    def _kernel(self, node: fx.Node, encoding: Encoding | None, name: str) -> Any:
        if node.op != "call_function" or node in self.constants:
            return None

        def operand(value: fx.Node) -> Any:
            return (
                self.weights.get(value) or self.codes.get(value) or self.constants.get(value, value)
            )

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), operand)
        shape = (
            getattr(getattr(node.args[0], "meta", {}).get("val"), "shape", None)
            if node.args
            else None
        )
        result = kernels.integer_op(
            self.document,
            kernels.Call(_name(node), node.target, args, kwargs, shape),
            encoding,
            name,
        )
        if result:
            self._note(node, is_integer=True)
        return result

    def _note(self, node: fx.Node, is_integer: bool) -> None:
        op = None if _name(node) in (*_MOVES, "relu", "hardtanh", "pad") else label_of(node)
        self.chosen.append(Kernel(_name(node), is_integer, (op,) if op else ()))

    def _moved(self, node: fx.Node, source: fx.Node) -> Value | None:
        value, name, args = self.codes[source], _name(node), list(node.args)
        target = node.target
        if name == "relu":
            target, args = torch.ops.aten.clamp_min.default, [source, value.encoding.zero_point]
        elif name == "pad" and args[2:3] in ([], ["constant"]) and not any(args[3:]):
            args = [*args[:2], "constant", value.encoding.zero_point]
        elif name.startswith(("upsample_nearest", NEAREST_EXACT)):
            return self._picked(node, source)
        elif name not in _MOVES and not (name == "pad" and args[2:3] not in ([], ["constant"])):
            return None
        self._aten(
            "move", node, target, args, lambda v: value.name if v is source else self.as_float(v)
        )
        return Value(node.name, value.encoding)

    def _picked(self, node: Any, source: fx.Node) -> Value | None:
        """A nearest resize, as a fixed choice of elements: torch has no such op for integers."""
        shape, value = source.meta["val"].shape, self.codes[source]
        positions = torch.arange(shape.numel(), dtype=torch.float64).view(shape)
        index = self.document.tensor(
            f"{node.name}.index", node.target(positions, *node.args[1:], **node.kwargs).long()
        )
        entry = {
            "aten": "take.default",
            "args": [{"value": value.name}, {"value": index}],
            "kwargs": {},
        }
        self.document.nodes.append({"op": "move", "name": node.name, **entry})
        return Value(node.name, value.encoding)

    def _aten(
        self, op: str, node: fx.Node, target: Any, args: Any, name_of: Callable[[fx.Node], str]
    ) -> None:
        if getattr(target, "namespace", None) != "aten" and target is not operator.getitem:
            raise ExportError(
                f"The integer format has no form for the op {target}{place_in(node.stack_trace)}. "
                "Replace that op, or export the parts before and after it."
            )
        kwargs = {key: encode(value, name_of) for key, value in node.kwargs.items()}
        aten = str(target).removeprefix("aten.") if target is not operator.getitem else "getitem"
        entry = {
            "op": op,
            "name": node.name,
            "aten": aten,
            "args": encode(args, name_of),
            "kwargs": kwargs,
        }
        self.document.nodes.append(entry)

    def as_float(self, node: fx.Node) -> str:
        if node not in self.floats:
            if node in self.constants:
                self.floats[node] = self.document.tensor(node.name, self.constants[node])
            elif node in self.codes:
                self.floats[node] = kernels.dequantized(self.document, self.codes[node])
            elif name := self._kernel(node, None, node.name):
                self.floats[node] = name
            else:
                self._aten("float", node, node.target, node.args, self.as_float)
                self._note(node, is_integer=False)
                self.floats[node] = node.name
        return self.floats[node]


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _is_awaited(node: fx.Node) -> bool:
    """Whether a quantizer follows, which will make one integer op of both."""
    user = next(iter(node.users))
    is_clamp = _name(user) in ("relu", "hardtanh")
    return len(node.users) == 1 and (user.target is _REQUANTIZE or (is_clamp and _is_awaited(user)))
