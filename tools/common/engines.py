"""Builds engines from ONNX files with TensorRT or TensorRT for RTX, and runs them."""

import importlib
import importlib.util
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

PACKAGE = next(filter(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx")), None)
if PACKAGE:
    trt = importlib.import_module(PACKAGE)
    _LOGGER = trt.Logger(trt.Logger.WARNING)


def build(path: Path, *examples: Tensor) -> Any:
    """A strongly typed network's plan. A free axis may be from 1 to the example's length."""
    builder = trt.Builder(_LOGGER)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, _LOGGER)
    if not parser.parse_from_file(str(path)):
        raise RuntimeError(f"TensorRT cannot parse {path.name}: {parser.get_error(0)}")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    for index, example in enumerate(examples):
        port = network.get_input(index)
        profile.set_shape(port.name, [abs(n) for n in port.shape], example.shape, example.shape)
    config.add_optimization_profile(profile)
    if PACKAGE == "tensorrt_rtx" and torch.cuda.is_available():
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    if (plan := builder.build_serialized_network(network, config)) is None:
        raise RuntimeError(f"TensorRT cannot build {path.name}. Its log says why.")
    return plan


class Engine:
    """A plan, loaded on the GPU."""

    def __init__(self, plan: Any) -> None:
        self.engine = trt.Runtime(_LOGGER).deserialize_cuda_engine(plan)
        self.context = self.engine.create_execution_context()

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        names, inputs = list(self.engine), tuple(x.cuda().contiguous() for x in inputs)
        for name, x in zip(names, inputs, strict=False):
            self.context.set_input_shape(name, x.shape)
        outputs = [self._empty(name) for name in names[len(inputs) :]]
        for name, tensor in zip(names, (*inputs, *outputs), strict=True):
            self.context.set_tensor_address(name, tensor.data_ptr())
        if not self.context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RuntimeError("The engine did not run. TensorRT's log says why.")
        return outputs

    def layers(self) -> list[dict[str, Any]]:
        inspector = self.engine.create_engine_inspector()
        inspector.execution_context = self.context
        return json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON))[
            "Layers"
        ]

    def _empty(self, name: str) -> Tensor:
        dtype = getattr(torch, trt.nptype(self.engine.get_tensor_dtype(name)).__name__)
        return torch.empty(tuple(self.context.get_tensor_shape(name)), dtype=dtype, device="cuda")
