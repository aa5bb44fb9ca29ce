"""Rewrites a converted graph so that values travel between kernels as uint8 codes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from fxquant.backends.x86 import kernels, pooling
from fxquant.backends.x86.kernels import ByteQParams, Kernel
from fxquant.ir import blocks
from fxquant.ir.facts import call_facts
from fxquant.layers import ops
from fxquant.layers.fake_quantize import covers
from fxquant.layers.integer import FixedQuantizer, IntegerLayer
from fxquant.normalize.constants import fetch
from fxquant.normalize.spellings import bind_options

_ACTIVATIONS: dict[str | None, str] = {"hardswish": "hardswish", "silu": "swish"}
_ON_CODES = {"reshape", "transpose", "permute", "identity", "dropout", "shape", "size"}


def lower_graph(graph: fx.Graph, module: nn.Module) -> fx.Graph:
    return _Lowering(module).run(graph)


class _Lowering:
    def __init__(self, module: nn.Module) -> None:
        self.module, self.graph = module, fx.Graph()
        self.floats: dict[fx.Node, fx.Node] = {}
        self.dequantized = blocks.ArmCache[fx.Node, fx.Node]()
        self.arms: dict[fx.Node, blocks.Arm] = {}
        self.codes: dict[fx.Node, tuple[fx.Node, ByteQParams]] = {}
        self.chains: dict[fx.Node, list[fx.Node]] = {}  # by their last node
        self.finished: set[fx.Node] = set()  # the first nodes of those that are lowered

    def run(self, graph: fx.Graph) -> fx.Graph:
        chains, self.arms = self.chains, dict(blocks.walk(graph))
        for node in graph.nodes:
            if chain := self._chain_from(node):
                chain = chain if self.arms[chain[-1]] == self.arms[node] else [node]
                chains[chain[-1]] = chain
        inside = {node for chain in chains.values() for node in chain[:-1]}
        for node in graph.nodes:
            self.dequantized.follow(node)
            if node in chains:
                self._lower_chain(chains[node])
            elif _asks_for_rank(node):
                self._lower_rank_query(node, inside)
            elif node not in inside:
                self._lower(node)
        return self.graph

    def _callee(self, node: Any) -> Any:
        is_call = isinstance(node, fx.Node) and node.op == "call_module"
        return fetch(self.module, str(node.target)) if is_call else None

    def _qparams_of(self, node: Any) -> ByteQParams | None:
        """The codes that a quantizer gives, if it does nothing but round and saturate."""
        quantizer = self._callee(node)
        if not isinstance(quantizer, FixedQuantizer) or quantizer.format.limits != (0, 255):
            return None
        clamp = node.kwargs.get("clamp")
        is_smoothed = "channel_axis" in node.kwargs and quantizer.smoothing is not None
        is_plain = not is_smoothed and (clamp is None or covers(quantizer.qparams(), clamp))
        return kernels.qparams_of(quantizer) if is_plain else None

    def _source_qparams(self, node: Any) -> ByteQParams | None:
        quantizer = self._callee(node)
        is_byte = (
            isinstance(quantizer, FixedQuantizer)
            and quantizer.format.limits[0] == 0
            and quantizer.format.limits[1] <= 255
        )
        return kernels.qparams_of(quantizer) if is_byte else None

    def _chain_from(self, node: fx.Node) -> list[fx.Node]:
        """A layer, and as much of what follows it as one kernel can do."""
        layer = self._callee(node)
        if not (
            isinstance(layer, IntegerLayer)
            and kernels.can_run(layer)
            and self._source_qparams(node.args[0])
        ):
            return []
        step = _only_user(node)
        if self._qparams_of(step):
            return [node, step]
        if step is not None and self._qparams_of(end := _only_user(step)):
            others = [value for value in step.all_input_nodes if value is not node]
            is_sum = (
                call_facts(step).kind == "add"
                and len(others) == 1
                and layer.layout.kind == "conv2d"
            )
            is_activation = call_facts(step).kind in _ACTIVATIONS and layer.layout.kind == "conv2d"
            if is_activation or (is_sum and self._source_qparams(others[0])):
                return [node, step, end]
        return [node]

    def _lower_chain(self, chain: list[fx.Node]) -> None:
        first, last = chain[0], chain[-1]
        source, activation, summand = self._as_codes(first.args[0]), "none", None
        owns_summand = False
        if len(chain) == 3 and call_facts(chain[1]).kind == "add":
            skip = next(value for value in chain[1].all_input_nodes if value is not first)
            summand = self._as_codes(skip)
            owns_summand = self._is_last_read(skip, chain[1]) and summand[0] is not source[0]
        elif len(chain) == 3:
            activation = _ACTIVATIONS[call_facts(chain[1]).kind]
        result = self._qparams_of(last)
        kernel = Kernel(
            self._callee(first), source[1], result, activation, summand and summand[1], owns_summand
        )
        args = (source[0],) if summand is None else (source[0], summand[0])
        options = fx.node.map_arg(first.kwargs, self._as_float)
        new = self.graph.call_function(kernel, args, options)
        self.finished.add(first)
        if result is None:
            self.floats[last] = new
        else:
            self._set_codes(last, new, result)

    def _lower_rank_query(self, node: fx.Node, inside: set[fx.Node]) -> None:
        """No value exists inside a kernel, but its input has the same rank."""
        source = node.all_input_nodes[0]
        while source in inside:
            source = source.all_input_nodes[0]
        value = self.codes[source][0] if source in self.codes else self.floats[source]
        self.floats[node] = self.graph.node_copy(node, lambda _: value)

    def _is_last_read(self, node: fx.Node, reader: fx.Node) -> bool:
        """Whether codes come straight from a kernel, and only finished kernels have read them."""
        others = (user for user in node.users if user is not reader)
        is_fresh = node in self.chains and self.arms[node] == self.arms[reader]
        return is_fresh and all(user in self.finished for user in others)

    def _lower(self, node: fx.Node) -> None:
        callee = self._callee(node)
        kind = call_facts(node).kind
        source = next(iter(node.args), None)
        has_codes = isinstance(source, fx.Node) and source in self.codes
        if (qparams := self._qparams_of(node)) and isinstance(source, fx.Node):
            self._set_codes(node, self._codes_with(source, qparams), qparams)
        elif isinstance(callee, ops.Dequantize):
            self.floats[node] = self._as_float(node.all_input_nodes[0])
        elif isinstance(callee, ops.Cat) and (qparams := self._qparams_of(_only_user(node))):
            parts = [self._codes_with(part, qparams) for part in node.args]  # type: ignore[arg-type]
            options = fx.node.map_arg(node.kwargs, self._as_float)
            self.codes[node] = self.graph.call_function(torch.cat, (parts,), dict(options)), qparams
        elif has_codes and node.target in (F.max_pool2d, torch.max_pool2d):
            codes, qparams = self.codes[source]  # type: ignore[index]
            options = bind_options("max_pool", node.args[1:], dict(node.kwargs))
            options.pop("return_indices", None)
            options = fx.node.map_arg(options, self._as_float)
            self.codes[node] = (
                self.graph.call_function(pooling.max_pool, (codes,), options),
                qparams,
            )
        elif has_codes and kind == "global_avg_pool" and node.target is F.adaptive_avg_pool2d:
            codes, qparams = self.codes[source]  # type: ignore[index]
            self.floats[node] = self.graph.call_function(pooling.global_average, (codes, *qparams))
        elif has_codes and kind in _ON_CODES:
            codes, qparams = self.codes[source]  # type: ignore[index]
            new = self.graph.node_copy(node, lambda v: codes if v is source else self._as_float(v))
            if kind in ("shape", "size"):
                self.floats[node] = new
            else:
                self.codes[node] = new, qparams
                _allow_any_strides(new)
        else:
            self.floats[node] = new = self.graph.node_copy(node, self._as_float)
            _allow_any_strides(new)

    def _set_codes(self, node: fx.Node, codes: fx.Node, qparams: ByteQParams) -> None:
        if node.kwargs.get("escapes"):  # a write to one of its views must reach them all
            self.floats[node] = self.graph.call_function(kernels.dequantize, (codes, *qparams))
        else:
            self.codes[node] = codes, qparams

    def _codes_with(self, node: fx.Node, qparams: ByteQParams) -> fx.Node:
        if blocks.is_starred(node):
            items = self._as_float(node.all_input_nodes[0])
            items = self.graph.call_function(kernels.quantize_each, (items, *qparams))
            return self.graph.call_function(blocks.starred, (items,))
        if node not in self.codes:
            return self.graph.call_function(kernels.quantize, (self.floats[node], *qparams))
        codes, own = self.codes[node]
        return (
            codes
            if own == qparams
            else self.graph.call_function(kernels.rescale, (codes, *own, *qparams))
        )

    def _as_codes(self, node: Any) -> tuple[fx.Node, ByteQParams]:
        qparams = self._source_qparams(node)
        assert qparams is not None
        return self._codes_with(node, qparams), qparams

    def _as_float(self, node: fx.Node) -> fx.Node:
        if node in self.floats:
            return self.floats[node]
        if node not in self.dequantized:
            codes, qparams = self.codes[node]
            self.dequantized[node] = self.graph.call_function(kernels.dequantize, (codes, *qparams))
        return self.dequantized[node]


def _asks_for_rank(node: fx.Node) -> bool:
    if node.op == "call_method":
        return node.target in ("dim", "ndimension")
    return node.target is getattr and "ndim" in node.args[1:]


def _only_user(node: fx.Node) -> Any:
    users = [user for user in node.users if not _asks_for_rank(user)]
    return users[0] if len(users) == 1 else None


def _allow_any_strides(node: fx.Node) -> None:
    """The kernels give channels-last tensors, which a view may refuse."""
    if (
        node.op == "call_method"
        and node.target == "view"
        and not isinstance(node.args[-1], torch.dtype)
    ):
        node.target = "reshape"
