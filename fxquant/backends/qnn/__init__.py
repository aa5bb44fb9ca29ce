"""ONNX for Qualcomm's HTP, run by ONNX Runtime's QNN provider. On x86 that is an emulator."""

import platform
from pathlib import Path
from types import MappingProxyType

from fxquant.backends.onnx import OnnxRuntime
from fxquant.deployment.protocol import Backend, BackendJob, Runner
from fxquant.util import files


class Qnn(Backend):
    suffixes = (".onnx",)
    # The HTP takes only fixed sizes.
    options = MappingProxyType(
        {name: value for name, value in OnnxRuntime.options.items() if "dynamic" not in name}
    )
    extra = "qnn"
    is_emulated = platform.machine().lower() in ("x86_64", "amd64")

    def write(self, job: BackendJob, path: Path) -> Runner:
        from fxquant.backends.qnn import writing

        return writing.write(job, path, allows_cpu=True)

    def compile(self, job: BackendJob) -> Runner:
        from fxquant.backends.qnn import writing

        job.resources.append(folder := files.TemporaryFolder())
        return writing.write(job, folder.path / "model.onnx", allows_cpu=False)

    def owns(self, companion: Path, named: Path) -> bool:
        return OnnxRuntime().owns(companion, named)
