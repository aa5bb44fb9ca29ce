"""ONNX for TensorRT. ONNX Runtime checks the file's numbers, and no engine is built."""

from pathlib import Path

from fxquant.backends.onnx import OnnxRuntime
from fxquant.deployment.protocol import Backend, BackendJob, Runner


class TensorRt(Backend):
    suffixes = (".onnx",)
    options = OnnxRuntime.options
    extra = "tensorrt"
    is_emulated = True

    def write(self, job: BackendJob, path: Path) -> Runner:
        return OnnxRuntime().write(job, path)

    def owns(self, companion: Path, named: Path) -> bool:
        return OnnxRuntime().owns(companion, named)
