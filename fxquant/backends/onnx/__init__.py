"""ONNX files, and ONNX Runtime."""

from pathlib import Path
from types import MappingProxyType

from torch import nn

from fxquant.backends import ports
from fxquant.deployment.protocol import Backend, BackendJob, Runner
from fxquant.stored import keep_version_1_names

keep_version_1_names(globals())


class OnnxRuntime(Backend):
    suffixes = portable_suffixes = (".onnx",)
    options = MappingProxyType(
        dict.fromkeys(("dynamic_batch", "dynamic_size"), False)
        | dict.fromkeys(("dynamic_axes", "input_names", "output_names", "metadata", "opset"))
        | ports.OPTIONS
    )
    extra = "onnx"

    def write(self, job: BackendJob, path: Path) -> Runner:
        from fxquant.backends.onnx import writing

        return writing.write(job, path)

    def compile(self, job: BackendJob) -> Runner | nn.Module:
        from fxquant.backends.onnx import writing

        writing.refuse_saturating_cpu(job.target)
        return super().compile(job)

    def owns(self, companion: Path, named: Path) -> bool:
        from fxquant.backends.onnx import writing

        return writing.keeps_weights_in(named, companion)
