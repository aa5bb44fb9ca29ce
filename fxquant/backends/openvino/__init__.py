"""OpenVINO, which reads the ONNX form."""

from pathlib import Path
from xml.etree import ElementTree

from fxquant.backends.onnx import OnnxRuntime
from fxquant.deployment.protocol import Backend, BackendJob, Runner
from fxquant.stored import keep_version_1_names

keep_version_1_names(globals())


class OpenVino(Backend):
    suffixes = (".onnx", ".xml")
    options = OnnxRuntime.options
    extra = "openvino"

    def write(self, job: BackendJob, path: Path) -> Runner:
        from fxquant.backends.openvino import writing

        return writing.write(job, path)

    def owns(self, companion: Path, named: Path) -> bool:
        """A ``.bin`` is part of the named graph if its constants end where the file does."""
        from fxquant.backends.onnx import writing

        if named.suffix.lower() == ".onnx":
            return writing.keeps_weights_in(named, companion)
        try:
            constants = ElementTree.parse(named).iterfind(".//layer[@type='Const']/data")
            ends = [int(data.attrib["offset"]) + int(data.attrib["size"]) for data in constants]
        except (FileNotFoundError, KeyError, ValueError, ElementTree.ParseError):
            return False
        return max(ends, default=None) == companion.stat().st_size
