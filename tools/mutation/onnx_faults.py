"""Faults in an ONNX file. Each edits a graph at a random place, or raises ``IndexError``."""

import random
from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper, numpy_helper

Fault = Callable[["Editor"], None]
_LAYERS = ("Conv", "Gemm")


class Editor:
    def __init__(self, model: onnx.ModelProto, dice: random.Random) -> None:
        self.graph, self.dice = model.graph, dice
        self.arrays = {each.name: numpy_helper.to_array(each) for each in self.graph.initializer}
        self.makers = {name: node for node in self.graph.node for name in node.output}

    def pick(self, *kinds: str, where: Callable[[onnx.NodeProto], bool] = bool) -> onnx.NodeProto:
        return self.dice.choice([n for n in self.graph.node if n.op_type in kinds and where(n)])

    def array(self, name: str) -> np.ndarray | None:
        if name in self.makers and self.makers[name].op_type == "Cast":  # of packed weights
            packed = self.array(self.makers[name].input[0])
            return None if packed is None else packed.astype("int8")
        return self.arrays.get(name)

    def constant(self, array: np.ndarray) -> str:
        name = f"planted_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.array(array), name))
        return name

    def change(self, node: onnx.NodeProto, index: int, edit: Callable[..., np.ndarray]) -> None:
        """Other nodes may share the constant, so this one gets its own."""
        old = self.array(node.input[index])
        new = np.asarray(edit(old.astype("float64")))
        if old.dtype.kind in "iu":
            new = new.round().clip(np.iinfo(old.dtype).min, np.iinfo(old.dtype).max)
        node.input[index] = self.constant(new.astype(old.dtype))

    def activation(self, kind: str) -> onnx.NodeProto:
        return self.pick(kind, where=lambda node: self.array(node.input[0]) is None)

    def operand(self, index: int, *kinds: str) -> onnx.NodeProto:
        """The DequantizeLinear of a layer's weight (1) or bias (2)."""
        layer = self.pick(
            *kinds or _LAYERS, where=lambda n: any(i in self.makers for i in n.input[index:])
        )
        return self.makers[layer.input[index]]

    def retype(self, node: onnx.NodeProto, kind: str, inputs: int | None = None) -> None:
        node.op_type = kind
        del node.attribute[:]
        del node.input[len(node.input) if inputs is None else inputs :]

    def set(self, node: onnx.NodeProto, **attributes: object) -> None:
        kept = [each for each in node.attribute if each.name not in attributes]
        kept += [helper.make_attribute(*item) for item in attributes.items()]
        del node.attribute[:]
        node.attribute.extend(kept)

    def insert(self, node: onnx.NodeProto, index: int, kind: str, *others: np.ndarray) -> None:
        """Pass one of a node's inputs through another op."""
        name = f"planted_value_{len(self.graph.node)}"
        new = helper.make_node(kind, [node.input[index], *map(self.constant, others)], [name])
        node.input[index] = name
        self.graph.node.insert(list(self.graph.node).index(node), new)


def _qparam(kind: str, index: int, edit: Callable[..., np.ndarray]) -> Fault:
    return lambda e: e.change(e.activation(kind), index, edit)


def _operand(operand: int, index: int, edit: Callable[..., np.ndarray], *kinds: str) -> Fault:
    return lambda e: e.change(e.operand(operand, *kinds), index, edit)


def _retyped(old: str, new: str, inputs: int | None = None) -> Fault:
    return lambda e: e.retype(e.pick(old), new, inputs)


def _inserted(before: tuple[str, ...], index: int, kind: str, *others: object) -> Fault:
    return lambda e: e.insert(e.pick(*before), index, kind, *map(np.asarray, others))


def _first_times(factor: float) -> Callable[..., np.ndarray]:
    return lambda array: np.concatenate((factor * array[:1], array[1:]))


def _swapped_operands(kind: str) -> Fault:
    return lambda e: e.pick(kind).input.reverse()


def _swapped_inputs(e: Editor) -> None:
    first, second = e.graph.input[0].name, e.graph.input[1].name
    for node in e.graph.node:
        node.input[:] = [{first: second, second: first}.get(name, name) for name in node.input]


def _swapped_outputs(e: Editor) -> None:
    if len(e.graph.output) > 1:
        e.graph.output.insert(0, e.graph.output.pop(1))


def _transposed_weight(e: Editor) -> None:
    def is_square(node: onnx.NodeProto) -> bool:
        shape = getattr(e.array(node.input[0]), "shape", ())
        return len(shape) > 1 and shape[0] == shape[1]

    e.change(e.pick("DequantizeLinear", where=is_square), 0, lambda w: w.swapaxes(0, 1))


def _padding_on_one_side(e: Editor) -> None:
    def is_padded(node: onnx.NodeProto) -> bool:
        return any(each.name == "pads" and any(each.ints) for each in node.attribute)

    e.set(e.pick("Conv", where=is_padded), pads=[2, 2, 0, 0])


def _ignored_mask(e: Editor) -> None:
    e.insert(e.pick("Where"), 0, "And", np.array(False))


def _shifted_ids(e: Editor) -> None:
    node = e.pick("Gather", where=lambda node: node.input[1] == e.graph.input[0].name)
    e.insert(node, 1, "Sub", np.array(1))


FAULTS: dict[str, Fault] = {
    "input scale 20% too large": _qparam("DequantizeLinear", 1, lambda s: s * 1.2),
    "input scale halved": _qparam("DequantizeLinear", 1, lambda s: s / 2),
    "output scale 10% too small": _qparam("QuantizeLinear", 1, lambda s: s * 0.9),
    "output scale doubled": _qparam("QuantizeLinear", 1, lambda s: s * 2),
    "input zero point off by one": _qparam("DequantizeLinear", 2, lambda z: z + 1),
    "input zero point dropped": _qparam("DequantizeLinear", 2, lambda z: z * 0),
    "output zero point off by eight": _qparam("QuantizeLinear", 2, lambda z: z + 8),
    "weight scales 10% too large": _operand(1, 1, lambda s: s * 1.1),
    "weight scales of other channels": _operand(1, 1, lambda s: np.roll(s, 1)),
    "one weight scale tripled": _operand(1, 1, _first_times(3)),
    "one weight scale for all channels": _operand(1, 1, lambda s: s * 0 + s.max()),
    "weight zero point off by two": _operand(1, 2, lambda z: z + 2),
    "weights negated": _operand(1, 0, np.negative),
    "weights lose their low bits": _operand(1, 0, lambda w: w // 8 * 8),
    "weights saturate": _operand(1, 0, lambda w: w.clip(-31, 31)),
    "one filter zeroed": _operand(1, 0, _first_times(0)),
    "input channels reversed": _operand(1, 0, lambda w: w[:, ::-1]),
    "kernel flipped": _operand(1, 0, lambda w: w[..., ::-1, ::-1], "Conv"),
    "weight transposed": _transposed_weight,
    "bias dropped": _operand(2, 0, lambda b: b * 0),
    "bias negated": _operand(2, 0, np.negative),
    "bias doubled": _operand(2, 0, lambda b: b * 2),
    "bias of other channels": _operand(2, 0, lambda b: np.roll(b, 1)),
    "add dropped": _retyped("Add", "Identity", 1),
    "add made a sub": _retyped("Add", "Sub"),
    "mul made an add": _retyped("Mul", "Add"),
    "clip dropped": _retyped("Clip", "Identity", 1),
    "sigmoid made a tanh": _retyped("Sigmoid", "Tanh"),
    "leaky relu made a relu": _retyped("LeakyRelu", "Relu"),
    "gelu made a relu": _retyped("Gelu", "Relu"),
    "softmax dropped": _retyped("Softmax", "Identity"),
    "norm dropped": _retyped("LayerNormalization", "Identity", 1),
    "norm's epsilon too large": lambda e: e.set(e.pick("LayerNormalization"), epsilon=0.5),
    "softmax over another axis": lambda e: e.set(e.pick("Softmax"), axis=-2),
    "argmax made an argmin": lambda e: setattr(e.pick("ArgMax"), "op_type", "ArgMin"),
    "pool's window too small": lambda e: e.set(e.pick("MaxPool"), kernel_shape=[1, 1]),
    "resize made linear": lambda e: e.set(e.pick("Resize"), mode="linear"),
    "padding on one side": _padding_on_one_side,
    "relu inserted": _inserted(("QuantizeLinear",), 0, "Relu"),
    "offset inserted": _inserted(("QuantizeLinear",), 0, "Add", np.float32(0.1)),
    "large values clipped": _inserted(("QuantizeLinear",), 0, "Min", np.float32(1)),
    "cat's operands swapped": _swapped_operands("Concat"),
    "sub's operands swapped": _swapped_operands("Sub"),
    "inputs swapped": _swapped_inputs,
    "outputs swapped": _swapped_outputs,
    "mask ignored": _ignored_mask,
    "token ids off by one": _shifted_ids,
}
