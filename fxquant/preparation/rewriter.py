"""Carries out a plan, and decides nothing."""

from collections.abc import Callable, Hashable
from typing import Any, cast

from torch import fx, nn

from fxquant.ir import blocks
from fxquant.ir.facts import CallFacts, facts, is_constant, is_metadata, op_of, set_call_facts
from fxquant.ir.op import IDLE_IN_EVAL, RESULT_UNSAVED
from fxquant.layers import ops
from fxquant.layers.norm import FunctionalNorm
from fxquant.layers.quantizer import Quantizer
from fxquant.normalize.aliasing import is_fresh
from fxquant.plan.data import Edge, Factors, Plan
from fxquant.plan.fusing import clamp_limits
from fxquant.prepared.interception import Interception, PythonCall
from fxquant.prepared.region import OWN_MODULE
from fxquant.prepared.store import QUANTIZE, STORE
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
        self.scaling = plan.scaling
        self.restored = blocks.ArmCache[fx.Node, fx.Node]()
        if store.is_open:
            self._reserve_smoothing()
        self.folded = {layer.norm for layer in plan.layers.values()}
        # The values that only a rule says are quantized, with the name of what it covers.
        self.kept_by: dict[fx.Node, str] = {}

    def _reserve_smoothing(self) -> None:
        for name, (axis, size, holders) in self.plan.smoothed.items():
            own, *others = (cast(Quantizer, self.store.quantizer(n)) for n in (name, *holders))
            if others in ([], [own]):
                own.reserve_smoothing(size, axis)
            else:
                own.share_smoothing(others, axis)

    def _path_of(self, quantizer: str) -> str:
        """It may be another graph's."""
        return f"{STORE}.{self.store.slots[QUANTIZE, quantizer]}"

    def run(self, graph: fx.Graph) -> fx.Graph:
        idle, origins = [], dict[fx.Node, fx.Node]()
        for node in graph.nodes:
            self.crossings.follow(node)
            self.restored.follow(node)
            edges = self.plan.edges.get(node, {})
            inputs = {
                v: self._restore(
                    self._cross(v, edges[v]) if v in edges else self.values[v],
                    self.scaling.restored_for_op.get((node, v)),
                )
                for v in node.all_input_nodes
            }
            new = self._replacement(node, inputs)
            self._note_rule(node)
            if new not in inputs.values():
                origins[new] = node
            is_op = not blocks.is_one_of(node, (*blocks.MARKERS, *blocks.PLUMBING))
            if is_op and node not in self.folded and node not in self.plan.absorbed:
                quantized_inputs = tuple(
                    (new.all_input_nodes.index(inputs[value]), self.quantizers[edge.quantizer])
                    for value, edge in edges.items()
                    if edge.action == "reuse"
                    and not (value in self.plan.outputs or value in self.kept_by)
                )
                set_call_facts(new, self._facts(node, quantized_inputs))
                if is_constant(node) or (
                    is_metadata(node) and node.target in (getattr, "size", "dim")
                ):
                    idle.append(new)
            new = self._quantized(node, new) if node in self.plan.outputs else new
            new = self._rounded_again(node, new)
            self.values[node] = self._restore(new, self.scaling.restored_at_once.get(node))
        for new in reversed(idle):
            if not new.users and new.target is not primitives.require:
                self.graph.erase_node(new)
        _mark_spent(self.graph, origins, set(self.quantizers.values()))
        return self.graph

    def _facts(self, node: fx.Node, quantized_inputs: tuple[tuple[int, str], ...]) -> CallFacts:
        factors, known = self.scaling.results.get(node), facts(node)
        endangered = self.scaling.endangered if node.op == "output" else ()
        return CallFacts(
            known.name,
            _pure_kind(node),
            quantized_inputs,
            known.origin.source,
            factors and (self._path_of(factors.quantizer), factors.axis),
            tuple((op, self._path_of(name), is_integer) for op, name, is_integer in endangered),
        )

    def _restore(self, value: fx.Node, factors: Factors | None) -> fx.Node:
        if factors is None:
            return value
        if value not in self.restored:
            target = self._module("unsmooth", "", ops.Unsmooth)
            quantizer = self._attribute(self._path_of(factors.quantizer))
            self.restored[value] = self._call(target, value, quantizer, factors.axis)
        return self.restored[value]

    def _round(self, node: fx.Node, value: fx.Node, quantizer: str, **options: Any) -> fx.Node:
        value = self._restore(value, self.scaling.restored_for_quantizer.get((node, quantizer)))
        if (axis := self.scaling.dividing.get((node, quantizer))) is not None:
            options["channel_axis"] = axis
        return self._call(self.quantizers[quantizer], value, **options)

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
        is_divided = edge.quantizer in self.scaling.quantizers  # unlike what a rule passes on
        is_unchecked = value not in self.kept_by or is_divided
        if blocks.is_starred(value) or (edge.action == "reuse" and is_unchecked):
            return self.values[value]
        if (value, edge) not in self.crossings:
            source = self.values[value]
            if edge.action == "quantize":
                new = self._round(value, source, edge.quantizer)
            elif edge.action == "dequantize":
                new = self._call(self._module("dequantize", "", ops.Dequantize), source)
            else:  # a runtime rounds here, whether the rule is true or not
                new = self._call(
                    self.quantizers[edge.quantizer], source, kept_by=self.kept_by[value]
                )
            self.crossings[value, edge] = new
        return self.crossings[value, edge]

    def _quantized(self, node: fx.Node, value: fx.Node) -> fx.Node:
        options: dict[str, Any] = {"escapes": True} if facts(node).escapes else {}
        if node in self.plan.absorbed:
            options["clamp"] = clamp_limits(node)
        return self._round(node, value, self.plan.outputs[node], **options)

    def _rounded_again(self, node: fx.Node, value: fx.Node) -> fx.Node:
        """A passthrough op has an edge only if it makes new values on its input's steps."""
        verdict = self.plan.verdicts.get(node)
        if verdict is None or verdict.status != "passthrough":
            return value
        for source, edge in self.plan.edges.get(node, {}).items():
            if edge.action == "reuse" and (node, source) not in self.scaling.restored_for_op:
                return self._call(self.quantizers[edge.quantizer], value, kept_by="")
        return value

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
        if node in self.scaling.readers:
            options["is_smoothed"] = True
        if factors := self.scaling.results.get(node):
            options["equalizer"] = self._attribute(self._path_of(factors.quantizer))
        return self._call(target, *args, **options)

    def _norm(self, norm: fx.Node) -> fx.Node:
        if norm.op == "call_module":
            return self._attribute(str(norm.target))
        options = fx.node.map_arg(op_of(norm).options, lambda v: self._attribute(str(v.target)))
        return self.graph.call_function(FunctionalNorm, (), dict(options))


def _mark_spent(graph: fx.Graph, origins: dict[fx.Node, fx.Node], quantizers: set[str]) -> None:
    """Tell each quantizer that is the only reader of a new tensor. ``origins`` are traced nodes."""

    def is_only_reader(reader: fx.Node) -> bool:
        value = reader.all_input_nodes[0]
        others = (user for user in value.users if user is not reader)
        if value not in origins or arms[value] != arms[reader]:
            return False
        if not all(user in origins and is_metadata(origins[user]) for user in others):
            return False
        op = op_of(origins[value])
        if op.kind in IDLE_IN_EVAL and not (op.inplace or op.opaque):  # it may return its input
            return is_only_reader(value)
        return is_fresh(origins[value]) and op.kind in RESULT_UNSAVED

    arms = dict(blocks.walk(graph))
    for node in arms:
        if node.op == "call_module" and node.target in quantizers and is_only_reader(node):
            node.update_kwarg("is_spent", True)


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
