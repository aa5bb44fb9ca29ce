"""Writes ExecuTorch programs for the XNNPACK delegate, and runs them."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, fx

from fxquant.backends import ports
from fxquant.backends.half_precision import as_fed, widened
from fxquant.backends.xnnpack import ends, execution, layers
from fxquant.backends.xnnpack.layers import OPS
from fxquant.deployment import capture
from fxquant.deployment.protocol import BackendJob, Runner
from fxquant.deployment.source_lines import node_at_fault, place_in
from fxquant.errors import ExportError, first_line
from fxquant.util import torch_private

with capture.quiet():
    from executorch import exir, runtime
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir.passes.constant_prop_pass import constant_prop_pass

_FENCED = ("cat", "upsample_bilinear", "sub", "mean", "adaptive_avg_pool", "avg_pool")
_WEIGHT_OPS = {OPS.dequantize_per_channel.default, OPS.dequantize_per_channel_group.default}
_LOWEST_FLOAT = torch.finfo(torch.float32).min


def write(job: BackendJob, path: Path) -> Runner:
    program, metadata = _prepared(job), job.options["metadata"]
    sides: tuple[dict[str, ports.Port], dict[str, ports.Port]] = {}, {}
    if any(wishes := [job.options[key] for key in ("integer_io", "channels_last")]):
        sides = ends.convert(program, job.input_names, *wishes)
        metadata = {**(metadata or {}), ports.KEY: ports.described(sides[0] | sides[1])}
    lowered = delegate(program, metadata)
    _refuse_missing_kernels(lowered.exported_program())
    path.write_bytes(content := lowered.buffer)
    kernels = execution.kernels_in(lowered.exported_program())
    return ports.like_the_model(runner(content), kernels, *(list(s.values()) for s in sides))


def _prepared(job: BackendJob) -> torch.export.ExportedProgram:
    layers.warn_of_float_weights(job.model)
    program = widened(job.capture(edit=layers.respell))
    _arrange_for_partitioner(program.graph_module)
    # A bias that a Python forward computes must be a constant for its layer to be delegated.
    return constant_prop_pass(program, _WEIGHT_OPS)


def delegate(
    program: torch.export.ExportedProgram, metadata: Mapping[str, str] | None = None
) -> "exir.ExecutorchProgramManager":
    if "forward" in (metadata or {}):
        raise ExportError(
            "In a .pte file each key of metadata names a method, and 'forward' is the model's. "
            "Choose another key."
        )
    try:
        with capture.quiet():
            config = exir.EdgeCompileConfig(_check_ir_validity=False)
            lowered = exir.to_edge_transform_and_lower(
                program,
                partitioner=[XnnpackPartitioner()],
                compile_config=config,
                constant_methods=metadata or None,
            )
            return lowered.to_executorch()
    except Exception as error:  # its errors share no other base
        cause, node = error.__cause__ or error, node_at_fault(error)
        raise ExportError(
            f"ExecuTorch cannot lower the model{place_in(node.stack_trace if node else None)} "
            f"({first_line(cause)}). Replace that op."
        ) from error


def _refuse_missing_kernels(program: torch.export.ExportedProgram) -> None:
    """The runtime's own error is only a number."""
    known = runtime.Runtime.get().operator_registry.operator_names
    for node in program.graph.nodes:
        schema = torch_private.schema_of(node.target)
        if (
            schema
            and schema.name.startswith("aten::")
            and f"{schema.name}.{schema.overload_name}".rstrip(".") not in known
        ):
            raise ExportError(
                f"ExecuTorch has no kernel for the op {schema.name}{place_in(node.stack_trace)}. "
                "Replace that op, or export the parts before and after it."
            )


def runner(program: bytes) -> Runner:
    try:
        loaded = runtime.Runtime.get().load_program(program)
        method = loaded.load_method("forward")
    except RuntimeError as error:
        raise ExportError(
            f"ExecuTorch cannot load the model ({first_line(error)}). Replace that op."
        ) from error

    in_use = threading.Lock()  # a method has one arena for its inputs, its work and its outputs

    def run(inputs: Sequence[Tensor], _alive: object = (program, loaded)) -> list[Tensor]:
        tensors = [as_fed(tensor).contiguous() for tensor in inputs]
        with in_use:
            return list(method.execute(tensors))  # which copies the outputs

    return run


def _arrange_for_partitioner(module: fx.GraphModule) -> None:
    """It takes a dequantize into the partition of its one user, and any op between two quantizers
    for an integer one, even if it then cannot load that."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=OPS.dequantize_per_tensor.default):
        for user in list(node.users):
            with graph.inserting_before(user):
                own = graph.node_copy(node)
                if _would_be_misread(user, node):
                    own = graph.call_function(torch.ops.aten.clamp.default, (own, _LOWEST_FLOAT))
                    own.meta.update(node.meta)
                user.replace_input_with(node, own)
        graph.erase_node(node)
    graph.eliminate_dead_code()
    module.recompile()


def _would_be_misread(op: fx.Node, source: fx.Node) -> bool:
    name = getattr(op.target, "__name__", "")
    output_qparams = [u.args[1:3] for u in op.users if u.target is OPS.quantize_per_tensor.default]
    if name.startswith("max_pool"):  # its integer kernel cannot change the scale
        return any(qparams != source.args[1:3] for qparams in output_qparams)
    return bool(output_qparams) and name.startswith(_FENCED)
