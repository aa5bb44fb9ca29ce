"""Each claim of each target's table, against the real runtime."""

import json

import pytest
import torch
from support.checks import calibrated, rows, run_onnx, skip_unless_installed
from support.op_claims import claims, model_of
from support.tensorrt import assert_explicit_form

import fxquant
from fxquant.prepared.parts import parts_of


@pytest.mark.parametrize(("target", "kind", "after"), list(claims()))
@torch.no_grad()
def test_op_runs_in_integers_within_one_step(target, kind, after, tmp_path):
    skip_unless_installed(target)
    model, shape = model_of(kind, after)
    x = 3 * torch.randn(shape)
    prepared = calibrated(model, x, example=True, method="minmax", target=target)
    assert all(row["status"] != "float" for row in rows(prepared).values())
    converted = fxquant.convert(prepared)
    example, x = x, x.flip(0, 1)  # other values in each place, within the same ranges
    simulated = converted(x)
    deployed = RUNNERS[fxquant.Target.named(target).runtime](converted, example, x, tmp_path)
    step = (simulated.max().clamp_min(0) - simulated.min().clamp_max(0)) / 255
    errors = (deployed - simulated).abs() / step
    if target == "qnn":  # each of the HTP's kernels is a step off on about one value in twenty
        assert errors.max() <= 4.2 and errors.lt(0.5).float().mean() > 0.7
    else:  # a blend has ties, and steps that are coarser than its result's range would give
        assert errors.max() <= (2.1 if kind == "bilinear" else 1.05)


def on_onnxruntime(converted, example, x, folder):
    from fxquant.backends.onnx.session import kernels_saturate

    if parts_of(converted, "test").target.weight_limit > 64 and kernels_saturate():
        with pytest.raises(fxquant.ExportError, match="saturate"):
            fxquant.lower(converted, example)
        pytest.skip("this CPU has no VNNI")
    fxquant.export(converted, folder / "m.onnx", example)
    (output,), ops = run_onnx(folder / "m.onnx", x)
    # Nothing leaves the integers on the way.
    assert ops.count("QuantizeLinear") == 1 and ops.count("DequantizeLinear") <= 1
    assert not {"Conv", "FusedConv", "ConvTranspose", "Gemm", "MatMul"} & set(ops)
    return output


def on_openvino(converted, example, x, folder):
    from fxquant.backends.openvino import writing as openvino

    fxquant.export(converted, folder / "m.xml", example)
    compiled = openvino.compiled(folder / "m.xml")
    infos = [op.get_rt_info() for op in compiled.get_runtime_model().get_ordered_ops()]
    layers = [i for i in infos if i["layerType"].astype(str) in ("Convolution", "FullyConnected")]
    assert layers and {info["runtimePrecision"].astype(str) for info in layers} <= {"u8", "i8"}
    return openvino.runner(compiled)([x])[0]


def on_xnnpack(converted, example, x, folder):
    from executorch.backends.xnnpack.serialization import xnnpack_graph_serialize as serializer

    from fxquant.backends.xnnpack import writing as xnnpack

    graphs, convert_to_flatbuffer = [], serializer.convert_to_flatbuffer
    with pytest.MonkeyPatch.context() as patch:  # only to see what the delegate is given
        patch.setattr(
            serializer,
            "convert_to_flatbuffer",
            lambda g: graphs.append(g) or convert_to_flatbuffer(g),
        )
        fxquant.export(converted, folder / "m.pte", example)
    kernels = [
        (g, node.xnode_union)
        for g in graphs
        for node in g.xnodes
        if hasattr(node.xnode_union, "filter_id")
    ]
    assert kernels
    for graph, kernel in kernels:
        for value in (graph.xvalues[kernel.input1_id], graph.xvalues[kernel.filter_id]):
            assert "int8" in value.xvalue_union.tensor_value.datatype.name
    return xnnpack.runner((folder / "m.pte").read_bytes())([x])[0]


def on_x86(converted, example, x, folder):
    lowered = fxquant.lower(converted, example)
    with torch.profiler.profile() as profile:
        output = lowered(x)
    names = {event.name for event in profile.events()}
    assert any(name.startswith(("onednn::qconv", "onednn::qlinear")) for name in names)
    assert not names & {"aten::convolution", "aten::linear"}
    return output


def on_reference(converted, example, x, folder):
    fxquant.export(converted, folder / "m.json", example)
    ops = [node["op"] for node in json.loads((folder / "m.json").read_text())["nodes"]]
    assert "layer" in ops and "float" not in ops and ops.count("quantize") == 1
    return fxquant.lower(converted, example)(x)


def on_litert(converted, example, x, folder):
    from fxquant.backends.litert import writing as litert

    fxquant.export(converted, folder / "m.tflite", example)
    interpreter = litert.load((folder / "m.tflite").read_bytes())
    dtypes = [tensor["dtype"].__name__ for tensor in interpreter.get_tensor_details()]
    assert dtypes.count("float32") == 2  # the input and the output
    return litert.runner(interpreter)([x])[0]


def on_qnn(converted, example, x, folder):
    """With the CPU fallback off. An op that is not between quantizers would warn."""
    return fxquant.lower(converted, example)(x)


def on_tensorrt(converted, example, x, folder):
    fxquant.export(converted, folder / "m.onnx", example)
    assert_explicit_form(folder / "m.onnx")
    return fxquant.lower(converted, example)(x)


RUNNERS = {
    "litert": on_litert,
    "qnn": on_qnn,
    "tensorrt": on_tensorrt,
    "onnxruntime": on_onnxruntime,
    "openvino": on_openvino,
    "xnnpack": on_xnnpack,
    "x86": on_x86,
    "reference": on_reference,
}
