"""Captures each recurrent layer as one op. Torch would unroll it, and so fix its length."""

from collections.abc import Sequence
from typing import Any

import torch
from onnxscript import opset21 as op
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxquant.backends.onnx.translation import Value

# For each of ONNX's gates, its place among torch's.
_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}
_KINDS = {getattr(torch, kind): kind for kind in _GATES}


@torch.library.custom_op("fxquant::recurrent", mutates_args=())
def _recurrent(
    x: Tensor, w: Tensor, r: Tensor, bias: Tensor, h: Tensor, c: Tensor, kind: str
) -> tuple[Tensor, Tensor, Tensor]:
    """One layer, with the operands and results of ONNX's LSTM. Other kinds pass ``c`` through."""
    raise NotImplementedError("It stands only in graphs on their way to ONNX.")


@_recurrent.register_fake
def _shapes(
    x: Tensor, w: Tensor, r: Tensor, bias: Tensor, h: Tensor, c: Tensor, kind: str
) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape[0], *h.shape), h.new_empty(h.shape), c.new_empty(c.shape)


def _translated(
    x: Value, w: Value, r: Value, bias: Value, h: Value, c: Value, kind: str
) -> tuple[Value, Value, Value]:
    directions, _, size = r.shape
    options = {"hidden_size": size, "direction": "forward" if directions == 1 else "bidirectional"}
    if kind == "lstm":
        return op.LSTM(x, w, r, bias, None, h, c, **options)
    if kind == "gru":
        y, h = op.GRU(x, w, r, bias, None, h, linear_before_reset=1, **options)
    else:
        activations = [kind.removeprefix("rnn_").title()] * directions
        y, h = op.RNN(x, w, r, bias, None, h, activations=activations, **options)
    return y, h, op.Identity(c)


TABLE = {torch.ops.fxquant.recurrent.default: _translated}


class KeptWhole(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A packed sequence has its batch sizes in the place of the state.
        if func in _KINDS and len(args) == 9 and isinstance(args[3], bool):
            x, state, weights, has_biases, _, _, _, is_two_way, batch_first = args
            h, c = state if func is torch.lstm else (state, state)
            if h.shape[-1] == c.shape[-1]:  # ONNX has no projection
                x = x.transpose(0, 1) if batch_first else x
                y, h, c = _stacked(_KINDS[func], x, h, c, weights, has_biases, 1 + is_two_way)
                y = y.transpose(0, 1) if batch_first else y
                return (y, h, c) if func is torch.lstm else (y, h)
        return func(*args, **(kwargs or {}))


def _stacked(
    kind: str,
    x: Tensor,
    h: Tensor,
    c: Tensor,
    weights: Sequence[Tensor],
    has_biases: bool,
    directions: int,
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
        y, last_h, last_c = _recurrent(x, w, r, bias, h[rows], c[rows], kind)
        x = y.transpose(1, 2).flatten(2)
        hs.append(last_h)
        cs.append(last_c)
    return x, torch.cat(hs), torch.cat(cs)
