"""Torch's own oneDNN integer kernels, on plain uint8 tensors and in this process."""

from pathlib import Path
from types import MappingProxyType

from torch import nn

from fxquant.backends.x86.lowering import lower_in_process
from fxquant.conversion import pt_file
from fxquant.deployment.protocol import Backend, BackendJob
from fxquant.prepared.parts import parts_of


class X86(Backend):
    suffixes = portable_suffixes = (".pt",)
    holds_model = True
    # The file holds no shapes, so it has each axis free anyway.
    options = MappingProxyType(
        {"dynamic_batch": False, "dynamic_size": False, "dynamic_axes": None}
    )

    def write(self, job: BackendJob, path: Path) -> None:
        """Packed weights depend on the CPU, so the file holds the converted model, for ``load``."""
        pt_file.write(parts_of(job.model, "export"), path)

    def compile(self, job: BackendJob) -> nn.Module:
        return lower_in_process(job.model)
