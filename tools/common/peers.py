"""The other quantization tools, each used as its documentation suggests."""

import contextlib
import copy
import io
import logging
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_LIBRARY = torch.library.Library("aten", "IMPL")


def attempt(name: str, build: Callable[[], Any]) -> Any:
    """A peer that cannot handle a model is a result, too."""
    try:
        return build()
    except Exception as error:  # noqa: BLE001 - it is printed with the figures
        print(
            f"  {name} failed: {type(error).__name__}: "
            f"{str(error).strip().partition(chr(10))[0][:110]}",
            flush=True,
        )
        return None


def onnx_session(path: Path | str) -> Callable[[Tensor], Tensor]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    # Idle sessions must not take the cores from the one whose turn it is.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(str(path), options)
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])


def export_float(model: nn.Module, example: Tensor, path: Path) -> Path:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    model = copy.deepcopy(model).eval()
    with warnings.catch_warnings(action="ignore"):  # of the exporter's internals
        torch.onnx.export(
            model, (example,), path, input_names=["x"], external_data=False, verbose=False
        )
    return path


def onnxruntime_static(float_file: Path, batches: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
    """``quantize_static``: per channel, with 7-bit weights."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(batches)

        def get_next(self) -> Any:
            batch = next(self.remaining, None)
            return None if batch is None else {"x": batch.numpy()}

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantization.quantize_static(
            _preprocessed(float_file),
            path,
            Reader(),
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
        return onnx_session(path)


def _preprocessed(float_file: Path) -> Path:
    """ONNX Runtime's quantizers take only constant weights, and its docs ask for this first."""
    from onnxruntime.quantization import quant_pre_process

    if not (path := float_file.with_suffix(".folded.onnx")).exists():
        quant_pre_process(float_file, path, skip_symbolic_shape=True)  # the shapes are fixed
    return path


def onnxruntime_dynamic(float_file: Path) -> Callable[[Tensor], Tensor]:
    """``quantize_dynamic``: per channel, with 7-bit weights, which do not saturate."""
    from onnxruntime import quantization

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantization.quantize_dynamic(
            _preprocessed(float_file), path, per_channel=True, reduce_range=True
        )
        return onnx_session(path)


def onnxruntime_four_bits(
    float_file: Path, group_size: int, accuracy_level: int | None = None
) -> Callable[[Tensor], Tensor]:
    """``MatMulNBitsQuantizer``, which leaves an embedding in float. Level 4 rounds the inputs."""
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    nbits.logger.setLevel(logging.ERROR)
    quantizer = nbits.MatMulNBitsQuantizer(
        _with_matmuls(float_file), block_size=group_size, accuracy_level=accuracy_level
    )
    quantizer.process()
    graph = quantizer.model.model.graph
    stored = {tensor.name for tensor in graph.initializer}
    missed = [
        n.name for n in graph.node if n.op_type in ("MatMul", "Gemm") and n.input[1] in stored
    ]
    assert not missed and "MatMulNBits" in {node.op_type for node in graph.node}, missed
    with tempfile.TemporaryDirectory() as folder:
        quantizer.model.save_model_to_file(path := str(Path(folder, "int4.onnx")))
        return onnx_session(path)


def _with_matmuls(float_file: Path) -> Any:
    """That quantizer takes only a MatMul by a constant, and would leave each Gemm in float."""
    import onnx_ir as ir
    import onnx_ir.passes.common

    model = ir.load(_preprocessed(float_file))
    for node in [each for each in model.graph if each.op_type in ("Gemm", "MatMul")]:
        weight, is_turned = node.inputs[1], node.attributes.get_int("transB", 0)
        if weight.producer() and weight.producer().op_type == "Transpose":
            weight, is_turned = weight.producer().inputs[0], not is_turned
        if weight.const_value is None:
            continue
        array, name = weight.const_value.numpy(), f"{node.name}.weight"
        matrix = ir.val(
            name, const_value=ir.tensor(array.T.copy() if is_turned else array, name=name)
        )
        model.graph.register_initializer(matrix)
        node.prepend(
            product := ir.node("MatMul", [node.inputs[0], matrix], name=f"{node.name}.product")
        )
        product.outputs[0].name, bias = product.name, node.inputs[2:]
        node.op_type = "Add" if bias else "Identity"
        node.attributes.clear()
        node.resize_inputs(1 + len(bias))
        for index, value in enumerate((product.outputs[0], *bias)):
            node.replace_input_with(index, value)
    ir.passes.common.RemoveUnusedNodesPass()(model)
    return ir.to_proto(model)


def _with_nncf(float_file: Path, function: str, **options: Any) -> Callable[[Tensor], Tensor]:
    """Runs one of NNCF's functions on the OpenVINO model, and that in OpenVINO."""
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    core = openvino.Core()
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    with contextlib.redirect_stdout(io.StringIO()):  # its progress bars and tables
        model = getattr(nncf, function)(core.read_model(float_file), **options)
    compiled = core.compile_model(model, "CPU", settings)
    return lambda x: torch.from_numpy(compiled(x.numpy())[0])


def nncf_static(
    float_file: Path, batches: Sequence[Tensor], is_transformer: bool
) -> Callable[[Tensor], Tensor]:
    import nncf

    return _with_nncf(
        float_file,
        "quantize",
        calibration_dataset=nncf.Dataset(batches, Tensor.numpy),
        subset_size=len(batches),
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
    )


def nncf_weights(
    float_file: Path, group_size: int | None = None, batches: Sequence[Tensor] = ()
) -> Callable[[Tensor], Tensor]:
    """``compress_weights``: 8 bits; or in groups 4, but for the embedding and the last layer.

    OpenVINO may then round the activations at run time, by its own defaults.
    """
    import nncf

    options: dict[str, Any] = {}
    if group_size:
        options |= {"mode": nncf.CompressWeightsMode.INT4_ASYM, "group_size": group_size}
    if batches:
        options |= {"dataset": nncf.Dataset(batches, Tensor.numpy), "subset_size": len(batches)}
        options |= {"awq": True, "scale_estimation": True}
    return _with_nncf(float_file, "compress_weights", **options)


def torchao_static(model: nn.Module, batches: Sequence[Tensor]) -> nn.Module:
    """PT2E with the x86 quantizer. Without ``torch.compile`` it is a simulation."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
    program = torch.export.export(copy.deepcopy(model).eval(), (batches[0],))
    prepared = prepare_pt2e(program.module(), quantizer)
    with torch.no_grad():
        for batch in batches:
            prepared(batch)
    return convert_pt2e(prepared)


def _exact_product(a: Tensor, b: Tensor) -> Tensor:
    return (a.double() @ b.double()).int()


def torchao_dynamic(model: nn.Module) -> nn.Module:
    """Linear layers in int8, with a scale for each token."""
    from torchao import quantization

    model = copy.deepcopy(model).eval()
    if not torch.cpu._is_vnni_supported():  # then torch's integer product is a plain loop
        _LIBRARY.impl("_int_mm", _exact_product, "CPU", allow_override=True)
    quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig())
    return model


def torchao_four_bits(model: nn.Module, group_size: int) -> nn.Module:
    """Linear layers' weights alone, in the config that runs on any CPU."""
    from torchao import quantization

    model = copy.deepcopy(model).eval()
    config = quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(group_size))
    quantization.quantize_(model, config)
    return model


def torch_ao_static(model: nn.Module, batches: Sequence[Tensor]) -> nn.Module:
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    prepared = quantize_fx.prepare_fx(
        copy.deepcopy(model).eval(), get_default_qconfig_mapping("x86"), (batches[0],)
    )
    with torch.no_grad():
        for batch in batches:
            prepared(batch)
    return quantize_fx.convert_fx(prepared)


def torch_ao_qat(model: nn.Module, example: Tensor) -> nn.Module:
    from torch.ao.quantization import get_default_qat_qconfig_mapping, quantize_fx

    return quantize_fx.prepare_qat_fx(
        copy.deepcopy(model).train(), get_default_qat_qconfig_mapping("x86"), (example,)
    )


def torchao_qat(model: nn.Module, example: Tensor) -> nn.Module:
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config(is_qat=True))
    program = torch.export.export(copy.deepcopy(model).train(), (example,), strict=True)
    return prepare_qat_pt2e(program.module(), quantizer)


def brevitas_layers(model: nn.Module, weight_bits: int = 8, activation_bits: int = 8) -> nn.Module:
    """Its layer-wise flow, which quantizes the weight and input of each conv and linear layer."""
    from brevitas import nn as quant_nn
    from brevitas.graph.quantize import layerwise_quantize
    from brevitas.quant import Int8WeightPerChannelFloat, ShiftedUint8ActPerTensorFloat

    options = {
        "weight_quant": Int8WeightPerChannelFloat,
        "input_quant": ShiftedUint8ActPerTensorFloat,
    }
    options |= {"weight_bit_width": weight_bits, "input_bit_width": activation_bits}
    layers = {
        nn.Conv2d: (quant_nn.QuantConv2d, options),
        nn.Linear: (quant_nn.QuantLinear, options),
    }
    return layerwise_quantize(copy.deepcopy(model), compute_layer_map=layers)


def brevitas_static(model: nn.Module, batches: Sequence[Tensor], weight_bits: int = 8) -> nn.Module:
    from brevitas.graph.calibrate import bias_correction_mode, calibration_mode

    quantized = brevitas_layers(model, weight_bits).eval()
    for mode in (calibration_mode, bias_correction_mode):
        with torch.no_grad(), mode(quantized):
            for batch in batches:
                quantized(batch)
    return quantized
