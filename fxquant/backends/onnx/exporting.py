"""Makes the ONNX graph of any model, at any sizes, with torch's exporters."""

from collections.abc import Callable

import onnx_ir as ir
import onnx_ir.passes.common
import onnxscript.optimizer
import torch
from torch import nn

from fxquant.backends import half_precision
from fxquant.backends.onnx import detection, execution, recurrence, spellings, translation
from fxquant.backends.onnx.opsets import OPSET
from fxquant.deployment import capture, detours
from fxquant.deployment.protocol import BackendJob
from fxquant.deployment.source_lines import node_at_fault, place_in
from fxquant.errors import ExportError, first_line


def exported(job: BackendJob, respell: Callable[[nn.Module], None]) -> tuple[ir.Model, bool]:
    """The model, and whether it has been widened from half precision."""

    def edit(model: nn.Module) -> None:
        recurrence.skip_size_checks(model)
        respell(model)

    with recurrence.KeptWhole(), spellings.SpelledOut(), detours.when_captured(detection.detours()):
        program = job.capture(job.dynamic_axes, edit)
    if is_widened := _needs_float32(program):
        program = half_precision.widened(program)
    try:
        with capture.quiet():
            program = translation.without_idle_squeezes(translation.with_means(program))
            program = translation.with_plain_attention(translation.with_constant_items(program))
            result = torch.onnx.export(
                program,
                opset_version=OPSET,
                custom_translation_table=translation.TABLE | recurrence.TABLE | detection.TABLE,
                optimize=False,
                verbose=False,
            )
            assert result is not None
            execution.label(result)
            _simplify(result.model)
    except torch.onnx.OnnxExporterError as error:
        raise ExportError(_lack_of_form(error)) from error
    return result.model, is_widened


def _needs_float32(program: torch.export.ExportedProgram) -> bool:
    """A float16 model with integer weights alone has no integer kernel to gain."""
    dtypes = half_precision.dtypes_at_work(program)
    rounds = program.graph.find_nodes(
        op="call_function", target=torch.ops.fxquant.requantize.default
    )
    return torch.bfloat16 in dtypes or any(node.meta["val"].dtype in dtypes for node in rounds)


def _lack_of_form(error: BaseException) -> str:
    node, cause = node_at_fault(error), error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    op = "one of the model's ops" if node is None else f"the op {node.target}"
    place = place_in(node.stack_trace if node else None)
    return (
        f"ONNX has no form for {op}{place} ({first_line(cause)}). "
        "Replace that op, or export the parts before and after it."
    )


def _simplify(model: ir.Model) -> None:
    """Only what makes constants of constants: the exporter's other rewrites are slow."""
    common = ir.passes.common
    common.InlinePass()(model)
    onnxscript.optimizer.fold_constants(model, should_fold=_works_on_vectors)
    for step in (
        common.IdentityEliminationPass(),
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedOpsetsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
    ):
        step(model)


def _works_on_vectors(node: ir.Node) -> bool | None:
    """A bias or a scale must become a constant however long it is. None leaves it to the folder."""
    ranks = (len(v.shape) if v.shape is not None else 2 for v in node.inputs if v is not None)
    return (node.op_type in ("Add", "Slice", "Cast") and max(ranks) <= 1) or None
