"""Reads the kernels of a compiled model."""

from collections.abc import Mapping

import onnx_ir as ir
import openvino

from fxquant.deployment.protocol import Kernel

_NO_WORK = ("Const", "Input", "Output")
_BYTES = ("u8", "i8")
_ELEMENTWISE = ("Eltwise", "Subgraph")


def friendly_names(graph: ir.Graph, labels: Mapping[str, str]) -> dict[str, str]:
    """``labels`` by OpenVINO's names: it calls a node that gives an output after that output."""
    last = {
        str(value.name): str(node.name) for value in graph.outputs if (node := value.producer())
    }
    return {**labels, **{output: labels[name] for output, name in last.items() if name in labels}}


def kernels_in(model: openvino.CompiledModel, labels: Mapping[str, str]) -> list[Kernel]:
    """Each kernel lists the nodes that it has come from, though not all of a merged pattern."""
    kernels, missing = [], dict.fromkeys(labels.values())
    for node in model.get_runtime_model().get_ordered_ops():
        info = node.get_rt_info()
        if (kind := info["layerType"].astype(str)) in _NO_WORK:
            continue
        sources = info["originalLayersNames"].astype(str).split(",")
        names = [name.partition("/")[0] for name in sources]  # its passes add suffixes
        ops = list(dict.fromkeys(labels[name] for name in names if name in labels))
        precisions = [info["runtimePrecision"].astype(str)]
        if ops and kind in _ELEMENTWISE:
            # These always work in float registers. What integers save there is memory traffic.
            precisions.append(node.get_output_element_type(0).get_type_name())
        if ops and kind == "Subgraph":
            # With AVX-512 one may hold a quantizer and the int8 matrix products after it. Its
            # precision is then given as that of its float input.
            precisions += [each.get_element_type().get_type_name() for each in node.inputs()]
        kernels.append(Kernel(kind, any(each in _BYTES for each in precisions), ops))
        for op in ops:
            missing.pop(op, None)
    return kernels + [Kernel(None, False, (op,)) for op in missing]
