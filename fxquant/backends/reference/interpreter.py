"""Runs the integer format. Between a quantize and a dequantize it uses integers alone."""

import operator
from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.backends.half_precision import as_fed
from fxquant.backends.reference import arithmetic
from fxquant.backends.reference.arguments import decode
from fxquant.errors import ExportError
from fxquant.layers.affine import per_row, round_
from fxquant.layers.weighted import compute
from fxquant.spec.layout import Layout

Node = dict[str, Any]


class Interpreter:
    def __init__(self, document: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.document, self.tensors = document, tensors
        self.rounding = document["rounding"]

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = self._evaluate(inputs)
        return [values[name] for name in self.document["outputs"]]

    def values(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        """Each input and each node's result. Integers that fit are int32."""
        values = self._evaluate(inputs).maps[0].items()
        tensors = {name: value for name, value in values if isinstance(value, Tensor)}
        return {
            k: t.int() if t.dtype is torch.int64 and t.equal(t.int().long()) else t
            for k, t in tensors.items()
        }

    @torch.no_grad()
    def _evaluate(self, inputs: Sequence[Tensor]) -> ChainMap[str, Any]:
        names = [entry["name"] for entry in self.document["inputs"]]
        values = ChainMap[str, Any](
            dict(zip(names, map(as_fed, inputs), strict=True)), self.tensors
        )
        for node in self.document["nodes"]:
            if node["op"] in ("float", "move"):
                values[node["name"]] = self._aten(node, values)
            else:
                operands = [values[name] for name in node["inputs"]]
                if "input_zero_points" in node:
                    operands = [
                        x - zero
                        for x, zero in zip(operands, node["input_zero_points"], strict=True)
                    ]
                values[node["name"]] = getattr(self, f"_{node['op']}")(node, *operands)
        return values

    def _aten(self, node: Node, values: Any) -> Any:
        name = node["aten"]
        function = (
            getattr(operator, name)
            if "." not in name
            else operator.attrgetter(name)(torch.ops.aten)
        )
        return function(
            *decode(node["args"], values),
            **{k: decode(v, values) for k, v in node["kwargs"].items()},
        )

    def _tensor(self, node: Node, key: str) -> Any:
        return self.tensors[node[key]].long() if key in node else None

    def _saturated(self, node: Node, steps: Tensor) -> Tensor:
        encoding = node["output"]
        return (steps + encoding["zero_point"]).clamp(encoding["min"], encoding["max"])

    def _rescaled(self, node: Node, total: Tensor, trailing_axes: int = 0) -> Tensor:
        """A sum on the output's encoding; or the sum itself, if the node has no encoding."""
        limit = 1 << self.document["accumulator_bits"] - 1
        if total.numel() and not -limit <= total.min() <= total.max() < limit:
            name, bits = node.get("layer", node["name"]), self.document["accumulator_bits"]
            raise ExportError(
                f"{name} overflows the target's {bits}-bit "
                "accumulator on this input. Give that layer fewer bits, or widen accumulator_bits."
            )
        if "output" not in node:
            return total
        multiplier, shift = (
            self._tensor(node, k).view(-1, *[1] * trailing_axes) for k in ("multiplier", "shift")
        )
        return self._saturated(
            node, arithmetic.shift_right(total * multiplier, shift, self.rounding)
        )

    def _quantize(self, node: Node, x: Tensor) -> Tensor:
        steps = round_(x.float() / node["output"]["scale"], self.rounding)
        return self._saturated(node, steps).long()

    def _dequantize(self, node: Node, steps: Tensor) -> Tensor:
        return steps.float() * self.tensors[node["scale"]].view(-1, *[1] * node["trailing_axes"])

    def _layer(self, node: Node, x: Tensor) -> Tensor:
        stored, layout = self.tensors[node["weight"]], Layout(node["kind"], node["groups"])
        rows = arithmetic.unpack(stored, node["weight_shape"]) if node["packed"] else stored.long()
        rows = rows - per_row(self._tensor(node, "weight_zero_point"), rows)
        total = compute(layout, x, layout.from_rows(rows), None, node["options"])
        if "bias" in node:
            bias = self._tensor(node, "bias") << self._tensor(node, "bias_shift")
            total = total + bias.view(-1, *[1] * (layout.rank - 2))
        return self._rescaled(node, total, layout.rank - 2)

    def _matmul(self, node: Node, x: Tensor, y: Tensor) -> Tensor:
        return self._rescaled(node, x @ y)

    def _mul(self, node: Node, x: Tensor, y: Tensor) -> Tensor:
        return self._rescaled(node, x * y)

    def _requantize(self, node: Node, x: Tensor) -> Tensor:
        return self._rescaled(node, x)

    def _add(self, node: Node, x: Tensor, y: Tensor) -> Tensor:
        first, second = self._tensor(node, "multiplier")
        total = x * first + y * second
        return self._saturated(
            node, arithmetic.shift_right(total, self._tensor(node, "shift"), self.rounding)
        )

    def _lookup(self, node: Node, index: Tensor) -> Tensor:
        return self._tensor(node, "table")[index]

    def _sum_pool(self, node: Node, x: Tensor) -> Tensor:
        if "axes" in node:
            return self._rescaled(node, x.sum(node["axes"], keepdim=node["keepdim"]))
        size, stride, padding = node["window"]
        return self._rescaled(node, F.avg_pool2d(x, size, stride, padding, divisor_override=1))
