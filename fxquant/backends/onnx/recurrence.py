"""Captures each recurrent layer as one op. Torch would unroll it, and so fix its length."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from onnxscript import opset21 as op
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.backends.onnx.translation import Value
from fxquant.util.torch_private import PACK_SEQUENCE, PAD_SEQUENCE, assume

# For each of ONNX's gates, its place among torch's.
_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}
_KINDS = {getattr(torch, kind): kind for kind in _GATES}


@torch.library.custom_op("fxquant::recurrent", mutates_args=())
def _recurrent(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor,
    h: Tensor,
    c: Tensor,
    kind: str,
    lengths: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """One layer, with the operands and results of ONNX's LSTM. Other kinds pass ``c`` through."""
    raise NotImplementedError("It stands only in graphs on their way to ONNX.")


@_recurrent.register_fake
def _shapes(
    x: Tensor, w: Tensor, r: Tensor, bias: Tensor, h: Tensor, c: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape[0], *h.shape), h.new_empty(h.shape), c.new_empty(c.shape)


def _translated(
    x: Value,
    w: Value,
    r: Value,
    bias: Value,
    h: Value,
    c: Value,
    kind: str,
    lengths: Value | None = None,
) -> tuple[Value, Value, Value]:
    directions, _, size = r.shape
    options = {"hidden_size": size, "direction": "forward" if directions == 1 else "bidirectional"}
    if kind == "lstm":
        return op.LSTM(x, w, r, bias, lengths, h, c, **options)
    if kind == "gru":
        y, h = op.GRU(x, w, r, bias, lengths, h, linear_before_reset=1, **options)
    else:
        activations = [kind.removeprefix("rnn_").title()] * directions
        y, h = op.RNN(x, w, r, bias, lengths, h, activations=activations, **options)
    return y, h, op.Identity(c)


TABLE = {torch.ops.fxquant.recurrent.default: _translated}


def skip_size_checks(model: nn.Module) -> None:
    """That of a packed sequence would fix the batch's size. The example has passed them."""
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            vars(layer)["check_forward_args"] = lambda *_: None


class _Packing(NamedTuple):
    """Where the rows of a packed sequence lie in the padded one, whose time comes first."""

    batch_sizes: Tensor
    lengths: Tensor
    steps: int
    rows: Tensor

    @classmethod
    def of(cls, lengths: Tensor, steps: int) -> "_Packing":
        is_used = torch.arange(steps)[:, None] < lengths
        longest: Any = lengths.max().item()
        assume(longest >= 1, longest <= steps)
        batch_sizes = (torch.arange(longest)[:, None] < lengths).sum(1)
        return cls(batch_sizes, lengths, steps, is_used.flatten().nonzero()[:, 0])

    def packed(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.rows)

    def padded(self, data: Tensor, fill: float = 0.0) -> Tensor:
        batch, rest = self.lengths.shape[0], data.shape[1:]
        blank = data.new_full((self.steps * batch, *rest), fill)
        return blank.index_put((self.rows,), data).reshape(self.steps, batch, *rest)


class KeptWhole(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.packings: dict[int, _Packing] = {}  # by the id of their batch sizes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result: Any = None
        if func is PACK_SEQUENCE:
            result = self._pack(*args)
        elif func is PAD_SEQUENCE and id(args[1]) in self.packings:
            result = self._pad(*args)
        elif func is Tensor.__getitem__ and id(args[0]) in self.packings and _is_zero(args[1]):
            result = self.packings[id(args[0])].lengths.shape[0]  # a layer reads the batch's size
        elif func in _KINDS and len(args) == 9:
            result = self._layer(_KINDS[func], *args)
        return func(*args, **(kwargs or {})) if result is None else result

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        assume(lengths.shape[0] == x.shape[1])
        packing = _Packing.of(lengths, x.shape[0])
        self.packings[id(packing.batch_sizes)] = packing
        return packing.packed(x), packing.batch_sizes

    def _pad(
        self, data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, steps: int
    ) -> tuple[Tensor, Tensor]:
        packing = self.packings[id(batch_sizes)]
        y = packing._replace(steps=steps).padded(data, fill)
        return y.transpose(0, 1) if batch_first else y, packing.lengths

    def _layer(self, kind: str, x: Tensor, *rest: Any) -> tuple[Tensor, ...] | None:
        packing, batch_first = None, False
        if isinstance(rest[2], bool):
            state, weights, has_biases, *_, is_two_way, batch_first = rest
        else:
            batch_sizes, state, weights, has_biases, *_, is_two_way = rest
            if (packing := self.packings.get(id(batch_sizes))) is None:
                return None
        h, c = state if kind == "lstm" else (state, state)
        lengths = None if packing is None else packing.lengths.int()
        x = packing.padded(x) if packing else x.transpose(0, 1) if batch_first else x
        if h.shape[-1] == c.shape[-1]:
            y, h, c = _stacked(kind, x, h, c, weights, has_biases, 1 + is_two_way, lengths)
        else:
            y, h, c = _projected(x, h, c, weights, 1 + is_two_way, lengths)
        y = packing.packed(y) if packing else y.transpose(0, 1) if batch_first else y
        return (y, h, c) if kind == "lstm" else (y, h)


def _is_zero(index: object) -> bool:
    return type(index) is int and index == 0


def _stacked(
    kind: str,
    x: Tensor,
    h: Tensor,
    c: Tensor,
    weights: Sequence[Tensor],
    has_biases: bool,
    directions: int,
    lengths: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    def reordered(tensor: Tensor) -> Tensor:
        gates = tensor.chunk(len(_GATES[kind]))
        return torch.cat([gates[place] for place in _GATES[kind]])

    count, hs, cs = 4 if has_biases else 2, [], []
    for first in range(0, len(weights) // count, directions):
        own = list(map(reordered, weights[first * count : (first + directions) * count]))
        w, r, *biases = (torch.stack(own[index::count]) for index in range(count))
        bias = torch.cat(biases, 1) if has_biases else w.new_zeros(directions, 2 * w.shape[1])
        rows = slice(first, first + directions)
        y, last_h, last_c = _recurrent(x, w, r, bias, h[rows], c[rows], kind, lengths)
        x = y.transpose(1, 2).flatten(2)
        hs.append(last_h)
        cs.append(last_c)
    return x, torch.cat(hs), torch.cat(cs)


def _projected(
    x: Tensor,
    h: Tensor,
    c: Tensor,
    weights: Sequence[Tensor],
    directions: int,
    lengths: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """ONNX's LSTM has no projection, and the exporter would drop it. So this one is unrolled."""
    count, hs, cs, sides = len(weights) // len(h), list(h), list(c), []
    for index in range(len(hs)):
        w, r, *biases, projection = weights[index * count : (index + 1) * count]
        steps, ys = F.linear(x, w, sum(biases[1:], biases[0]) if biases else None), {}
        for time in range(len(steps))[:: -1 if index % directions else 1]:
            kept, forgotten, new, shown = (steps[time] + F.linear(hs[index], r)).chunk(4, -1)
            cell = forgotten.sigmoid() * cs[index] + kept.sigmoid() * new.tanh()
            ys[time] = F.linear(shown.sigmoid() * cell.tanh(), projection)
            if lengths is not None:
                cell = torch.where(is_used := time < lengths[:, None], cell, cs[index])
                ys[time] = torch.where(is_used, ys[time], hs[index])
            hs[index], cs[index] = ys[time], cell
        sides.append(torch.stack([ys[time] for time in sorted(ys)]))
        if len(sides) == directions:
            x, sides = torch.cat(sides, -1), []
    return x, torch.stack(hs), torch.stack(cs)
