"""The two files of the integer format."""

import json
from collections.abc import Iterator
from pathlib import Path

import safetensors
import safetensors.torch

from fxquant.backends import ports
from fxquant.backends.reference import ends
from fxquant.backends.reference.builder import build
from fxquant.backends.reference.document import FORMAT
from fxquant.backends.reference.interpreter import Interpreter
from fxquant.deployment.protocol import BackendJob, Kernel, Runner

_VECTORS = "vectors/"
_MARK = {"producer": FORMAT}


def write(job: BackendJob, path: Path) -> Runner:
    document, tensors = build(job, chosen := list[Kernel]())
    document |= {key: job.options[key] for key in ("output_names", "metadata") if job.options[key]}
    inputs, sides = list(job.inputs), (list[ports.Port](), list[ports.Port]())
    if any(wishes := [job.options[key] for key in ("integer_io", "channels_last")]):
        ends.convert(document, tensors, Interpreter(document, tensors).run(inputs), *wishes)
        sides = ends.ports_of(document)
        inputs = [port.encoded(x) for port, x in zip(sides[0], inputs, strict=True)]
    if job.options["test_vectors"]:
        values = Interpreter(document, tensors).values(inputs)
        tensors |= {_VECTORS + name: value for name, value in values.items()}
    graph_file, tensor_file = (
        path if path.suffix.lower() == suffix else path.with_suffix(suffix)
        for suffix in (".json", ".safetensors")
    )
    document["tensors"] = tensor_file.name
    graph_file.write_text(json.dumps(document, indent=1, allow_nan=False), encoding="utf-8")
    own = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    tensor_file.write_bytes(safetensors.torch.save(own, _MARK))
    stored = safetensors.torch.load(tensor_file.read_bytes())
    run = Interpreter(json.loads(graph_file.read_text("utf-8")), stored).run
    return ports.like_the_model(run, chosen, *sides)


def is_ours(companion: Path, named: Path) -> bool:
    if companion.suffix == ".json":
        return _document_in(companion) is not None
    try:
        with safetensors.safe_open(companion, "pt") as tensors:
            metadata, names = tensors.metadata(), set(tensors.keys())
    except safetensors.SafetensorError:
        return False
    if metadata == _MARK:
        return True
    # The first release left no mark. Its graph names each of its tensors.
    document = _document_in(named)
    weights = {name for name in names if not name.startswith(_VECTORS)}
    return document is not None and weights <= set(_strings_in(document))


def _document_in(path: Path) -> object:
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, RecursionError, ValueError):
        return None
    return document if isinstance(document, dict) and document.get("format") == FORMAT else None


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item)
