"""``integer_io`` and ``channels_last`` for a program that is about to be delegated."""

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from fxquant.backends import ports
from fxquant.backends.ports import CHANNELS_FIRST, CHANNELS_LAST, Port
from fxquant.backends.xnnpack.layers import OPS
from fxquant.deployment.interface import default_output_names


def convert(
    program: ExportedProgram, input_names: list[str], is_integer: bool, is_channels_last: bool
) -> tuple[dict[str, Port], dict[str, Port]]:
    """Returns the inputs' ports and the outputs', by name."""
    graph, signature = program.graph, program.graph_signature
    inputs = [node for node in graph.nodes if node.name in signature.user_inputs]
    results = list((output := graph.output_node()).args[0])
    taken, given, left = {}, {}, (list[str](), list[str]())
    for name, node in zip(input_names, inputs, strict=True):
        port, value = Port(), node.meta["val"]
        if is_integer and value.is_floating_point():
            port = _integer_input(node)
            left[0].extend([name] * (port.dtype is None))
        if is_channels_last and ports.is_image(value):
            users, planes = list(node.users), node.meta["val"]
            with graph.inserting_after(inputs[-1]):
                turned = _permuted(node, CHANNELS_FIRST, planes)
            for user in users:
                user.replace_input_with(node, turned)
            node.meta["val"] = planes.permute(CHANNELS_LAST).contiguous()
            port = port._replace(is_channels_last=True)
        taken[name] = port
    for index, name in enumerate(default_output_names(len(results))):
        port, node = Port(), results[index]
        value = node.meta["val"]
        if is_integer and node.target is OPS.dequantize_per_tensor.default:
            port, node = Port(False, "int8", *node.args[1:3]), node.args[0]
        elif is_integer and value.is_floating_point():
            left[1].append(name)
        if is_channels_last and ports.is_image(value):
            with graph.inserting_before(output):
                turned = node.meta["val"].permute(CHANNELS_LAST).contiguous()
                node = _permuted(node, CHANNELS_LAST, turned)
            port = port._replace(is_channels_last=True)
        spec = signature.output_specs[index]
        results[index], spec.arg, given[name] = node, type(spec.arg)(node.name), port
    output.args = (tuple(results),)
    graph.eliminate_dead_code()
    program.graph_module.recompile()
    ports.warn_of_floats(*left)
    return taken, given


def _permuted(node: fx.Node, order: tuple[int, ...], value: Any) -> fx.Node:
    new = node.graph.call_function(torch.ops.aten.permute_copy.default, (node, list(order)))
    new.meta["val"] = value
    return new


def _integer_input(node: Any) -> Port:
    readers = list(node.users)
    is_rounded = all(user.target is OPS.quantize_per_tensor.default for user in readers)
    if not is_rounded or len({user.args[1:3] for user in readers}) != 1:
        return Port()
    port, node.meta["val"] = Port(False, "int8", *readers[0].args[1:3]), readers[0].meta["val"]
    for user in readers:
        user.replace_all_uses_with(node)
        node.graph.erase_node(user)
    return port
