"""Serializes a graph by LiteRT's schema."""

from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy
from ai_edge_litert import schema_py_generated as schema

from fxquant.backends.litert import graph
from fxquant.backends.litert.graph import Node
from fxquant.errors import ExportError

SIGNATURE = "serving_default"
_LARGEST = 2**31 - 2**24  # a flatbuffer's limit, less room for the graph
_OPTIONS = {
    **{"CONV_2D": "Conv2D", "DEPTHWISE_CONV_2D": "DepthwiseConv2D", "BATCH_MATMUL": "BatchMatMul"},
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY"), "Reducer"),
}
_ENUMS = {
    "padding": schema.Padding,
    "fusedActivationFunction": schema.ActivationFunctionType,
    "outputType": schema.TensorType,
}
# A runtime that is too old for an op's integer form then says so.
_INTEGER_VERSIONS = {
    **{"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "TRANSPOSE_CONV": 3, "FULLY_CONNECTED": 12},
    **{"RESIZE_BILINEAR": 3, "RESHAPE": 1, "HARD_SWISH": 1},
}
_FLOAT_VERSIONS = {"BROADCAST_TO": 2, "RESIZE_BILINEAR": 3, "TRANSPOSE_CONV": 3, "DEQUANTIZE": 2}


class _Builder(flatbuffers.Builder):
    def CreateNumpyVector(self, x: Any) -> int:
        """Runtimes read the weights where they lie, and the schema wants them aligned."""
        if x.dtype == numpy.uint8:
            self.Prep(16, x.nbytes)
        return super().CreateNumpyVector(x)


def _table(kind: str, **fields: Any) -> Any:
    table = getattr(schema, f"{kind}T")()
    assert fields.keys() <= vars(table).keys(), (kind, fields)
    vars(table).update(fields)
    return table


def serialized(
    inputs: Mapping[str, Node], outputs: Mapping[str, Node], metadata: Mapping[str, str]
) -> bytes:
    nodes = graph.in_order([*inputs.values(), *outputs.values()])
    if sum(node.data.nbytes for node in nodes if node.data is not None) > _LARGEST:
        raise ExportError("A .tflite file holds at most 2 GB. Export the model in parts.")
    names = {node: name for name, node in (*inputs.items(), *outputs.items())}
    places, buffers = {node: i for i, node in enumerate(nodes)}, [_table("Buffer")]
    stored: dict[bytes, int] = {}

    def buffer_of(data: bytes) -> int:
        if data not in stored:
            stored[data] = len(buffers)
            buffers.append(_table("Buffer", data=numpy.frombuffer(data, "uint8")))
        return stored[data]

    tensors = [
        _table(
            "Tensor",
            name=names.get(node) or f"{node.label or node.code.lower()}:{index}",
            shape=list(node.shape),
            hasRank=True,
            type=getattr(schema.TensorType, node.dtype.upper()),
            buffer=0 if node.data is None else buffer_of(node.data.tobytes()),
            quantization=_quantization(node),
        )
        for index, node in enumerate(nodes)
    ]
    codes: dict[tuple[str, int], int] = {}
    operators = []
    for node in [each for each in nodes if each.inputs]:
        operands = [places[each] for each in node.inputs]
        index = codes.setdefault((node.code, _version(node)), len(codes))
        fields = {"opcodeIndex": index, "inputs": operands, "outputs": [places[node]]}
        operators.append(_table("Operator", **fields, **_options(node)))
    ends = {"inputs": inputs, "outputs": outputs}
    indices = {side: [places[v] for v in named.values()] for side, named in ends.items()}
    maps = {
        side: [_table("TensorMap", name=k, tensorIndex=places[v]) for k, v in named.items()]
        for side, named in ends.items()
    }
    model = _table(
        "Model",
        version=3,
        description="fxquant",
        operatorCodes=[_operator_code(*each) for each in codes],
        subgraphs=[
            _table("SubGraph", name="main", tensors=tensors, operators=operators, **indices)
        ],
        signatureDefs=[_table("SignatureDef", signatureKey=SIGNATURE, **maps)],
        metadata=[
            _table("Metadata", name=key, buffer=buffer_of(text.encode()))
            for key, text in metadata.items()
        ],
        buffers=buffers,
    )
    builder = _Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _quantization(node: Node) -> Any:
    if node.encoding is None:
        return None
    scales, zero_point, axis = node.encoding
    return _table(
        "QuantizationParameters",
        scale=numpy.array(scales, "float32"),
        zeroPoint=numpy.full(len(scales), zero_point, "int64"),
        quantizedDimension=axis,
    )


def _version(node: Node) -> int:
    source = node.inputs[0].encoding
    if node.code == "DEQUANTIZE" and source and len(source.scales) > 1:
        return 5
    if node.encoding is None:
        return _FLOAT_VERSIONS.get(node.code, 1)
    return _INTEGER_VERSIONS.get(node.code, 2)


def _operator_code(name: str, version: int) -> Any:
    code = getattr(schema.BuiltinOperator, name)
    older = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return _table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=older, version=version)


def _options(node: Node) -> dict[str, Any]:
    kind = f"{_OPTIONS.get(node.code) or node.code.title().replace('_', '')}Options"
    if not hasattr(schema, kind) or node.code in ("RESHAPE", "CAST"):
        assert not node.options, node.code
        return {}
    fields = {k: getattr(_ENUMS[k], v) if k in _ENUMS else v for k, v in node.options.items()}
    return {
        "builtinOptionsType": getattr(schema.BuiltinOptions, kind),
        "builtinOptions": _table(kind, **fields),
    }
