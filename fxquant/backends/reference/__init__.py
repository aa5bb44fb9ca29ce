"""The integer format for custom hardware: a JSON graph, its tensors, and an interpreter of it."""

from pathlib import Path
from types import MappingProxyType

from fxquant.backends import ports
from fxquant.deployment.protocol import Backend, BackendJob, Kernel, KnownRunner, Runner
from fxquant.stored import keep_version_1_names

keep_version_1_names(globals())


class Reference(Backend):
    suffixes = portable_suffixes = (".json", ".safetensors")
    options = MappingProxyType(
        {"test_vectors": False}
        | dict.fromkeys(("input_names", "output_names", "metadata"))
        | ports.OPTIONS
    )
    extra = "reference"
    rounding_modes = ("half_even", "half_up", "half_away", "floor")

    def write(self, job: BackendJob, path: Path) -> Runner:
        from fxquant.backends.reference import writing

        return writing.write(job, path)

    def compile(self, job: BackendJob) -> Runner:
        from fxquant.backends.reference import builder, interpreter

        built = builder.build(job, chosen := list[Kernel]())
        return KnownRunner(interpreter.Interpreter(*built).run, chosen)

    def owns(self, companion: Path, named: Path) -> bool:
        from fxquant.backends.reference import writing

        return writing.is_ours(companion, named)
