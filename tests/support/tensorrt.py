"""The rules of "Explicit Quantization" in TensorRT's developer guide, as assertions."""

import numpy
import onnx

LAYERS = ("Conv", "ConvTranspose", "Gemm")


def assert_explicit_form(path):
    """Returns the graph's nodes, by the name of each output."""
    model = onnx.load(path)
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    makers = {name: node for node in model.graph.node for name in node.output}
    assert {node.domain for node in model.graph.node} == {""}
    for node in model.graph.node:
        sources = [makers[name].op_type if name in makers else None for name in node.input]
        if node.op_type.endswith("uantizeLinear"):
            scale, zero_point = (stored[name] for name in node.input[1:])
            assert scale.dtype == numpy.float32 and (scale > 0).all()
            assert zero_point.dtype == numpy.int8 and not zero_point.any()
            assert scale.ndim == 0 or node.input[0] in stored  # only weights have several
        # Nothing but a DequantizeLinear reads codes.
        assert "QuantizeLinear" not in sources or node.op_type == "DequantizeLinear"
        if node.op_type in LAYERS and "DequantizeLinear" in sources[:2]:
            assert sources[:2] == ["DequantizeLinear"] * 2
            weight = makers[node.input[1]]
            assert stored[weight.input[0]].dtype == numpy.int8
            assert [a.i for a in weight.attribute if a.name == "axis"] in ([0], [])
            assert all(stored[bias].dtype == numpy.float32 for bias in node.input[2:])
    return makers
