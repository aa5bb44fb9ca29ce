"""ExecuTorch with the XNNPACK delegate."""

from pathlib import Path
from types import MappingProxyType

from fxquant.backends import ports
from fxquant.deployment.protocol import Backend, BackendJob, Runner
from fxquant.stored import keep_version_1_names

keep_version_1_names(globals())


class Xnnpack(Backend):
    suffixes = (".pte",)
    options = MappingProxyType({"metadata": None} | ports.OPTIONS)
    extra = "xnnpack"

    def write(self, job: BackendJob, path: Path) -> Runner:
        from fxquant.backends.xnnpack import writing

        return writing.write(job, path)
