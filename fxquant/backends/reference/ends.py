"""``integer_io`` and ``channels_last`` for a finished document of the integer format."""

import json
from typing import Any

from torch import Tensor

from fxquant.backends import ports
from fxquant.backends.ports import CHANNELS_FIRST, CHANNELS_LAST, Port
from fxquant.deployment.interface import default_output_names

Document = dict[str, Any]


def convert(
    document: Document,
    tensors: dict[str, Tensor],
    outputs: list[Tensor],
    is_integer: bool,
    is_channels_last: bool,
) -> None:
    """``outputs`` are what it gives on the example."""
    taken, given, left = [], [], (list[str](), list[str]())
    for entry in document["inputs"]:
        port, is_float = Port(), entry["dtype"].startswith("float")
        if is_integer and is_float:
            port = _integer_input(document, entry)
            left[0].extend([entry["name"].removeprefix("input/")] * (port.dtype is None))
        if is_channels_last and is_float and len(entry["shape"]) == 4:
            port = _turned_input(document, entry, port)
        taken.append(port)
    names = document.get("output_names") or default_output_names(len(outputs))
    for index, output in enumerate(outputs):
        port = Port()
        if is_integer and output.is_floating_point():
            port = _integer_output(document, tensors, index)
            left[1].extend([names[index]] * (port.dtype is None))
        if is_channels_last and ports.is_image(output):
            name = f"output/{index}/channels_last"
            document["nodes"].append(
                _move(name, "permute.default", document["outputs"][index], CHANNELS_LAST)
            )
            document["outputs"][index], port = name, port._replace(is_channels_last=True)
        given.append(port)
    document["io"] = {
        "inputs": [port.to_dict() for port in taken],
        "outputs": [port.to_dict() for port in given],
    }
    ports.warn_of_floats(*left)


def ports_of(document: Document) -> tuple[list[Port], list[Port]]:
    inputs, outputs = (
        [
            Port.from_dict(each)._replace(rounding=document["rounding"])
            for each in document["io"][side]
        ]
        for side in ("inputs", "outputs")
    )
    return inputs, outputs


def _move(name: str, aten: str, source: str, *args: Any) -> dict[str, Any]:
    return {
        "op": "move",
        "name": name,
        "aten": aten,
        "args": [{"value": source}, *args],
        "kwargs": {},
    }


def _integer_input(document: Document, entry: dict[str, Any]) -> Port:
    nodes, quoted = document["nodes"], json.dumps(entry["name"])
    readers = [node for node in nodes if quoted in json.dumps(node)]
    encodings = [node["output"] for node in readers if node["op"] == "quantize"]
    is_rounded = bool(readers) and encodings == encodings[:1] * len(readers)
    if not is_rounded or entry["name"] in document["outputs"]:
        return Port()
    encoding, wide = encodings[0], f"{entry['name']}/wide"
    for node in readers:
        limits = encoding["min"], encoding["max"]
        nodes[nodes.index(node)] = _move(node["name"], "clamp.default", wide, *limits)
    nodes.insert(0, _move(wide, "to.dtype", entry["name"], {"torch": "int64"}))
    entry["dtype"] = (
        f"{'u' * (encoding['min'] >= 0)}int{8 if encoding['max'] - encoding['min'] < 256 else 16}"
    )
    return Port(False, entry["dtype"], encoding["scale"], encoding["zero_point"])


def _turned_input(document: Document, entry: dict[str, Any], port: Port) -> Port:
    name, entry["name"] = entry["name"], f"{entry['name']}/channels_last"
    document["nodes"].insert(0, _move(name, "permute.default", entry["name"], CHANNELS_FIRST))
    entry["shape"] = [entry["shape"][axis] for axis in CHANNELS_LAST]
    return port._replace(is_channels_last=True)


def _integer_output(document: Document, tensors: dict[str, Tensor], index: int) -> Port:
    """Codes, or an accumulator that has one scale."""
    node = next((n for n in document["nodes"] if n["name"] == document["outputs"][index]), None)
    if node is None or node["op"] != "dequantize" or tensors[node["scale"]].numel() > 1:
        return Port()
    document["outputs"][index] = node["inputs"][0]
    return Port(
        False, "int64", tensors[node["scale"]].item(), node.get("input_zero_points", [0])[0]
    )
