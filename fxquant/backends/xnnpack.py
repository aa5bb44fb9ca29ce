"""ExecuTorch with the XNNPACK delegate."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.deployment import capture
from fxquant.deployment.capture import ExportOptions, Runner
from fxquant.errors import ExportError, first_line
from fxquant.layers.integer import FixedQuantizer, IntegerLayer
from fxquant.layers.weighted import compute
from fxquant.prepared.root import store_of
from fxquant.util.copying import structural_copy
from fxquant.util.values import Arguments

with capture.quiet():
    import torch.ao.quantization.fx._decomposed  # registers torch.ops.quantized_decomposed
    from executorch import exir, runtime
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir.passes.constant_prop_pass import constant_prop_pass

_OPS = torch.ops.quantized_decomposed
_FENCED = ("cat", "upsample_bilinear", "sub", "mean", "adaptive_avg_pool", "avg_pool")
_LOWEST_FLOAT = torch.finfo(torch.float32).min


def write(model: nn.Module, path: Path, example: Arguments, options: ExportOptions) -> Runner:
    path.write_bytes(program := build(model, example).buffer)
    return runner(program)


def compile_model(model: nn.Module, example: Arguments) -> Runner:
    return runner(build(model, example).buffer)


def build(model: nn.Module, example: Arguments) -> Any:
    model = structural_copy(model, clone=True)
    for module in store_of(model, "export").children():
        if isinstance(module, FixedQuantizer):
            module.__class__ = _Quantizer
        elif isinstance(module, IntegerLayer):
            _Layer.adopt(module)
    program = capture.capture(model, example)
    _arrange_for_partitioner(program.graph_module)
    # A bias that a Python forward computes must be a constant for its layer to be delegated.
    return delegate(constant_prop_pass(program, {_OPS.dequantize_per_channel.default}))


def delegate(program: Any) -> Any:
    try:
        with capture.quiet():
            config = exir.EdgeCompileConfig(_check_ir_validity=False)
            lowered = exir.to_edge_transform_and_lower(
                program, partitioner=[XnnpackPartitioner()], compile_config=config
            )
            return lowered.to_executorch()
    except Exception as error:  # its errors share no other base
        cause = error.__cause__ or error
        raise ExportError(
            f"ExecuTorch cannot lower the model ({first_line(cause)}). Replace that op."
        ) from error


def runner(program: bytes) -> Runner:
    try:
        loaded = runtime.Runtime.get().load_program(program)
        method = loaded.load_method("forward")
    except RuntimeError as error:
        raise ExportError(
            f"ExecuTorch cannot load the model ({first_line(error)}). Replace that op."
        ) from error

    def run(inputs: Sequence[Tensor], _alive: Any = (program, loaded)) -> list[Tensor]:
        return list(method.execute([tensor.detach().contiguous() for tensor in inputs]))

    return run


def _arrange_for_partitioner(module: Any) -> None:
    """It takes a dequantize into the partition of its one user, and any op between two quantizers
    for an integer one, even if it then cannot load that."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=_OPS.dequantize_per_tensor.default):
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


def _would_be_misread(op: Any, source: Any) -> bool:
    name = getattr(op.target, "__name__", "")
    grids = [u.args[1:3] for u in op.users if u.target is _OPS.quantize_per_tensor.default]
    if name.startswith("max_pool"):  # its integer kernel cannot change the grid
        return any(grid != source.args[1:3] for grid in grids)
    return bool(grids) and name.startswith(_FENCED)


class _Quantizer(FixedQuantizer):
    def requantized(self, x: Tensor) -> Tensor:
        grid = (*self.numbers, *self.limits, torch.int8)
        return _OPS.dequantize_per_tensor.default(_OPS.quantize_per_tensor.default(x, *grid), *grid)


class _Layer(IntegerLayer):
    """The delegate wants the weight's dequantize to feed the kernel directly, from constants."""

    stored: Tensor
    zeros: Tensor

    @classmethod
    def adopt(cls, layer: IntegerLayer) -> None:
        layer.__class__ = cls
        is_transposed = layer.layout.kind.startswith("conv_transpose") and layer.layout.groups == 1
        layer.register_buffer(
            "stored",
            layer.layout.from_rows(layer.codes).contiguous() if is_transposed else layer.codes,
        )
        layer.scale = layer.scale.expand(len(layer.codes)).contiguous()
        layer.register_buffer("zeros", torch.zeros(len(layer.codes), dtype=torch.int64))

    def dequantized(
        self, codes: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int = 0
    ) -> Tensor:
        zeros = self.zeros if len(scale) == len(self.zeros) else self.zeros[: len(scale)]
        return _OPS.dequantize_per_channel.default(codes, scale, zeros, axis, -127, 127, torch.int8)

    def run(self, x: Tensor, bias: Tensor | None, outputs: slice | None, options: Any) -> Tensor:
        if self.layout.kind.startswith("conv_transpose") and self.layout.groups == 1:
            return compute(
                self.layout, x, self.dequantized(self.stored, self.scale, None, 1), bias, options
            )
        return super().run(x, bias, outputs, options)
