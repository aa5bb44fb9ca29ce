"""Compiles a kernel ahead of its launches. Triton's own lookup takes longer than a launch."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from triton.compiler import ASTSource

_POINTERS = {
    None: "constexpr",
    torch.uint8: "*u8",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}
_OPTIONS = {
    "enable_fp_fusion": False,  # a fused multiply-add rounds otherwise than torch's separate ops
}


def compiled(
    kernel: Any,
    dtypes: Sequence[torch.dtype | None],
    is_aligned: bool,
    warps: int,
    target: Any = None,
) -> Any:
    """``is_aligned``: 16 divides each address, and the first number. No GPU need be there."""
    parameters = list(inspect.signature(kernel.fn).parameters.values())
    types = [_POINTERS[dtype] for dtype in dtypes]
    types += ["i32" if p.annotation.is_int() else "fp32" for p in parameters[len(dtypes) :]]
    signature = {p.name: each for p, each in zip(parameters, types, strict=True)}
    absent = dict.fromkeys(name for name, each in signature.items() if each == "constexpr")
    aligned = [i for i in range(len(dtypes) + 1) if is_aligned and types[i] != "constexpr"]
    source = ASTSource(
        kernel, signature, absent, {(i,): [["tt.divisibility", 16]] for i in aligned}
    )
    return triton.compile(source, target, {"num_warps": warps, **_OPTIONS})


def launcher(binary: Any) -> Callable[..., None]:
    """Loads it on the present GPU. The result takes the programs, the stream and the arguments."""
    run = binary.run
    fixed = binary.function, binary.packed_metadata, None, None, None  # and no profiler's hooks

    def launch(binary: Any, programs: int, stream: int, *arguments: Any) -> None:
        run(programs, 1, 1, stream, *fixed, *arguments)

    return functools.partial(launch, binary)  # which is unloaded when nothing holds it
