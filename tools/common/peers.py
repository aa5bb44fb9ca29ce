"""The other quantization tools, each used as its documentation suggests."""

import copy
import logging
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


def attempt(name: str, build: Callable[[], Any]) -> Any:
    """A peer that cannot handle a model is a result, too."""
    try:
        return build()
    except Exception as error:  # noqa: BLE001 - it is printed with the figures
        print(
            f"  {name} failed: {type(error).__name__}: "
            f"{str(error).strip().partition(chr(10))[0][:110]}"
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
            float_file,
            path,
            Reader(),
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
        return onnx_session(path)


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
