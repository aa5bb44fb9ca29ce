"""LiteRT's flatbuffers, which tflite-micro and Arm's Vela read too."""

from pathlib import Path
from types import MappingProxyType

from fxquant.backends import ports
from fxquant.deployment.protocol import Backend, BackendJob, Runner


class LiteRt(Backend):
    suffixes = (".tflite",)
    options = MappingProxyType(
        dict.fromkeys(("input_names", "output_names", "metadata")) | ports.OPTIONS
    )
    extra = "litert"

    def write(self, job: BackendJob, path: Path) -> Runner:
        from fxquant.backends.litert import writing

        return writing.write(job, path)
