"""Carries out a plan, and decides nothing."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import fx, nn

from fxquant.ir import blocks
from fxquant.ir.facts import CallFacts, facts, is_constant, is_metadata, op_of, set_call_facts
from fxquant.layers import ops
from fxquant.layers.norm import FunctionalNorm
from fxquant.layers.quantizer import Quantizer
from fxquant.plan.data import Edge, Plan
from fxquant.plan.fusing import clamp_limits
from fxquant.prepared.interception import Interception, PythonCall
from fxquant.prepared.region import OWN_MODULE
from fxquant.prepared.store import STORE
from fxquant.trace import primitives

_USUAL_OPTIONS = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
_NOT_OPTIONS = ("weight", "bias", "groups", "transposed", "max_norm", "norm_type", "sparse")


def rewrite_graph(graph: fx.Graph, plan: Plan, interception: Interception) -> fx.Graph:
    return _Rewriter(plan, interception).run(graph)


class _Rewriter:
    def __init__(self, plan: Plan, interception: Interception) -> None:
        self.plan, self.interception, self.graph = plan, interception, fx.Graph()
        self.store = store = interception.store
        self.values: dict[fx.Node, fx.Node] = {}
        self.crossings = blocks.ArmCache[tuple[fx.Node, Edge], fx.Node]()
        self.quantizers = {
            name: f"{STORE}.{store.provide_quantizer(name, number_format)}"
            for name, number_format in plan.quantizers.items()
        }
        self.channel_axes: dict[str, int] = {}  # of the quantizers that can smooth
        for name, channels in plan.smoothed.items():
            quantizer = store.quantizer(name)
            assert isinstance(quantizer, Quantizer)
            if store.is_open:
                quantizer.reserve_smoothing(channels.size)
            if quantizer.smoothing is not None:
                self.channel_axes[name] = channels.axis
        self.folded = {layer.norm for layer in plan.layers.values()}
        # The values that only a rule says are quantized, with the name of what it covers.
        self.kept_by: dict[fx.Node, str] = {}

    def run(self, graph: fx.Graph) -> fx.Graph:
        idle = []
        for node in graph.nodes:
            self.crossings.follow(node)
            edges = self.plan.edges.get(node, {})
            inputs = {
                v: self._cross(v, edges[v]) if v in edges else self.values[v]
                for v in node.all_input_nodes
            }
            new = self._replacement(node, inputs)
            self._note_rule(node)
            is_op = not blocks.is_one_of(node, (*blocks.MARKERS, *blocks.PLUMBING))
            if is_op and node not in self.folded and node not in self.plan.absorbed:
                quantized_inputs = tuple(
                    (new.all_input_nodes.index(inputs[value]), self.quantizers[edge.quantizer])
                    for value, edge in edges.items()
                    if edge.action == "reuse"
                    and not (value in self.plan.outputs or value in self.kept_by)
                )
                name, source = facts(node).name, facts(node).origin.source
                set_call_facts(new, CallFacts(name, _pure_kind(node), quantized_inputs, source))
                if is_constant(node) or (
                    is_metadata(node) and node.target in (getattr, "size", "dim")
                ):
                    idle.append(new)
            self.values[node] = self._quantized(node, new) if node in self.plan.outputs else new
        for new in reversed(idle):
            if not new.users and new.target is not primitives.require:
                self.graph.erase_node(new)
        return self.graph

    def _note_rule(self, node: fx.Node) -> None:
        verdict = self.plan.verdicts.get(node)
        if verdict is None or verdict.status != "passthrough":
            return
        if node.op == "call_module" or isinstance(node.target, primitives.Whole):
            self.kept_by[node] = facts(node).name
        elif isinstance(source := op_of(node).inputs[0], fx.Node) and source in self.kept_by:
            self.kept_by[node] = self.kept_by[source]

    def _call(self, target: str, *args: Any, **kwargs: Any) -> fx.Node:
        name = target.removeprefix(f"{STORE}.")
        return self.graph.create_node("call_module", target, args, kwargs, name)

    def _module(self, role: str, name: str, build: Callable[[], nn.Module], *key: Hashable) -> str:
        return f"{STORE}.{self.store.provide(role, name, build, *key)}"

    def _attribute(self, path: str) -> fx.Node:
        return self.graph.create_node("get_attr", path or OWN_MODULE)

    def _cross(self, value: fx.Node, edge: Edge) -> fx.Node:
        if blocks.is_starred(value) or (edge.action == "reuse" and value not in self.kept_by):
            return self.values[value]
        if (value, edge) not in self.crossings:
            options: dict[str, Any] = {}
            if edge.action == "dequantize":
                target = self._module("dequantize", "", ops.Dequantize)
            else:
                target = self.quantizers[edge.quantizer]
            if edge.action == "reuse":  # a runtime rounds here, whether the rule is true or not
                options["kept_by"] = self.kept_by[value]
            elif edge.action == "quantize" and edge.quantizer in self.channel_axes:
                options["channel_axis"] = self.channel_axes[edge.quantizer]
            self.crossings[value, edge] = self._call(target, self.values[value], **options)
        return self.crossings[value, edge]

    def _quantized(self, node: fx.Node, value: fx.Node) -> fx.Node:
        options: dict[str, Any] = {"escapes": True} if facts(node).escapes else {}
        if node in self.plan.absorbed:
            options["clamp"] = clamp_limits(node)
        return self._call(self.quantizers[self.plan.outputs[node]], value, **options)

    def _replacement(self, node: fx.Node, inputs: dict[fx.Node, fx.Node]) -> fx.Node:
        op, name = op_of(node), facts(node).name
        if node in self.folded or node in self.plan.absorbed:
            return inputs[op.inputs[0]]
        if node in self.plan.layers:
            return self._layer(node, inputs)
        if node in self.plan.gates:
            target = self._module(op.kind, name, lambda: ops.Gated(op.kind))
            gate = self._attribute(self.quantizers[self.plan.gates[node]])
            return self._call(target, inputs[op.inputs[0]], gate)
        if node in self.plan.arithmetic:
            operands, options = fx.node.map_arg((op.inputs, op.options), inputs.__getitem__)
            return self._call(
                self._module(op.kind, name, lambda: _arithmetic(node)), *operands, **options
            )
        if node.op == "get_attr":
            return self._attribute(str(node.target))
        if isinstance(whole := node.target, primitives.Whole) and op.opaque:
            target = self._module(
                "call", name, lambda: PythonCall(self.interception, whole.function)
            )
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), inputs.__getitem__)
            return self._call(target, *args, **kwargs)
        new = self.graph.node_copy(node, inputs.__getitem__)
        set_call_facts(new, CallFacts(source=facts(node).origin.source))
        return new

    def _layer(self, node: fx.Node, inputs: dict[fx.Node, fx.Node]) -> fx.Node:
        op, name, plan = op_of(node), facts(node).name, self.plan.layers[node]
        quantizer = self.store.provide_weight_quantizer(
            name, plan.format, plan.shape, plan.layout.groups
        )
        target = f"{STORE}.{self.store.provide_layer(plan.layout, quantizer)}"
        options = {
            k: v for k, v in op.options.items() if k not in _NOT_OPTIONS and not _is_usual(k, v)
        }
        operands = (op.inputs[0], op.options["weight"], op.options.get("bias"))
        args, options = fx.node.map_arg(
            (operands, options), lambda v: inputs.get(v, self.values[v])
        )
        options = dict(options)
        if plan.norm is not None:
            options["norm"] = self._norm(plan.norm)
        if plan.input_quantizer is not None:
            options["input_quantizer"] = self._attribute(self.quantizers[plan.input_quantizer])
        if plan.input_quantizer in self.channel_axes:
            options["is_smoothed"] = True
        if self.plan.equalized.get(node) in self.channel_axes:
            options["equalizer"] = self._attribute(self.quantizers[self.plan.equalized[node]])
        return self._call(target, *args, **options)

    def _norm(self, norm: fx.Node) -> fx.Node:
        if norm.op == "call_module":
            return self._attribute(str(norm.target))
        options = fx.node.map_arg(op_of(norm).options, lambda v: self._attribute(str(v.target)))
        return self.graph.call_function(FunctionalNorm, (), dict(options))


def _pure_kind(node: fx.Node) -> str | None:
    return None if op_of(node).inplace or op_of(node).opaque else op_of(node).kind


def _arithmetic(node: fx.Node) -> nn.Module:
    kind = op_of(node).kind
    if kind == "cat":
        return ops.Cat()
    return (ops.Add if kind == "add" else ops.Mul)(node.target is primitives.keeping_dtype)


def _is_usual(option: str, value: object) -> bool:
    each = value if isinstance(value, list | tuple) else [value]
    return value is None or value is False or all(v == _USUAL_OPTIONS.get(option) for v in each)
