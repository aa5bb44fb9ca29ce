"""Makes a captured graph compute in float32, since no integer kernel takes half precision.

Its float16 inputs and outputs stay so. Those in bfloat16, which NumPy lacks, become float32.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from fxquant.deployment.exporters import quiet
from fxquant.util.torch_private import ASSERT_METADATA, TO_COPY

_HALVES = (torch.float16, torch.bfloat16)
_CASTS = (TO_COPY, ASSERT_METADATA, torch.ops.aten.to.dtype)


def as_fed(tensor: Tensor) -> Tensor:
    """An input, in the dtype that a widened graph takes."""
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).detach()


def dtypes_at_work(program: ExportedProgram) -> set[torch.dtype]:
    """The half-precision dtypes of its values, but for those that it only rounds a value to."""
    return {
        node.meta["val"].dtype
        for node in program.graph.nodes
        if _is_half(node.meta.get("val"))
        and (node.op == "placeholder" or any(user.target not in _CASTS for user in node.users))
    }


def widened(program: ExportedProgram) -> ExportedProgram:
    if not dtypes_at_work(program):
        return program
    with quiet():
        program = program.run_decompositions({})  # without writes in place, a cast can be dropped
    graph, signature = program.graph, program.graph_signature
    for spec in signature.input_specs:
        for table in (program.state_dict, program.constants):
            if spec.target is not None and _is_half(old := table.get(spec.target)):
                table[spec.target] = _wide(old)
    inputs = [n for n in graph.nodes if n.name in signature.user_inputs and _is_float16(n)]
    results = list(graph.output_node().args[0])
    narrow = [index for index, node in enumerate(results) if _is_float16(node)]
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _wide)
            if node not in inputs and "val" in node.meta:
                node.meta["val"] = fx.node.map_aggregate(node.meta["val"], _wide)
                node.meta.pop("tensor_meta", None)
    with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
        for node in inputs:
            users, wide = list(node.users), _cast(node, torch.float32)
            for user in users:
                user.replace_input_with(node, wide)
    _drop_idle_casts(graph)
    results = list((output := graph.output_node()).args[0])
    with graph.inserting_before(output):
        for index in narrow:
            results[index] = _cast(results[index], torch.float16)
            signature.output_specs[index].arg = type(signature.output_specs[index].arg)(
                results[index].name
            )
    output.args = (tuple(results),)
    program.graph_module.recompile()
    return program


def _is_half(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in _HALVES


def _is_float16(node: object) -> bool:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return isinstance(value, Tensor) and value.dtype is torch.float16


def _wide(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in _HALVES:
        return torch.float32
    if not _is_half(value):
        return value
    wide = value.detach().float()
    return torch.nn.Parameter(wide, False) if type(value) is torch.nn.Parameter else wide


def _cast(node: fx.Node, dtype: torch.dtype) -> fx.Node:
    new = node.graph.call_function(TO_COPY, (node,), {"dtype": dtype})
    new.meta["val"] = node.meta["val"].to(dtype)
    return new


def _drop_idle_casts(graph: fx.Graph) -> None:
    """They would stand between a kernel and its quantizers."""
    for node in list(graph.nodes):
        if node.target is ASSERT_METADATA:
            graph.erase_node(node)
        elif (
            node.target is TO_COPY
            and node.meta["val"].dtype is node.args[0].meta["val"].dtype
            and all(user.op != "output" for user in node.users)  # which goes by its name
        ):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
