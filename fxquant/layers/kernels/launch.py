"""Says where the kernels can run, and launches them with as little Python as may be."""

import functools
import importlib
import importlib.util
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import FallbackWarning, ModelError, first_line, warn
from fxquant.util import torch_private

Tensors = tuple[Tensor | None, ...]
Numbers = tuple[float, ...]
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_OLDEST_GPU = (8, 0)  # that Triton supports
_library = torch.library.Library("fxquant", "FRAGMENT")
_this_thread = threading.local()
interprets_on_cpu = False  # for tests, under TRITON_INTERPRET=1


def takes(x: Tensor) -> bool:
    """Whether the kernels can work on this tensor. The compiler fuses torch's ops by itself."""
    if torch.compiler.is_compiling() or (x.is_cpu and not interprets_on_cpu):
        return False
    if not (x.dtype in _DTYPES and is_plain(x)) or torch_private.is_jit_tracing():
        return False
    if x.is_cuda:
        return _runs_on(x.get_device())
    return x.is_cpu or (x.is_meta and _is_wanted())  # a dry run shows the ops of a GPU


def is_plain(x: Tensor) -> bool:
    """Whether its values lie at its address: it is not sharded, fake, sparse or batched."""
    return type(x) in (Tensor, nn.Parameter) and torch_private.has_storage(x) and not x.is_nested


def is_vector(x: Tensor, length: int) -> bool:
    return is_plain(x) and x.shape == (length,) and x.is_contiguous()


def takes_gradient(grad: Tensor) -> bool:
    """Not if the backward pass is itself being differentiated, batched or compiled."""
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling()) and is_plain(grad)


def laid_out(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """``x``, or a copy, with its elements in the order that these dense strides give."""
    own = x.stride()
    if own == strides or all(
        a == b or n == 1 for a, b, n in zip(own, strides, x.shape, strict=True)
    ):
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


@functools.cache
def _is_wanted() -> bool:
    return os.environ.get("FXQUANT_TRITON") != "0" and bool(importlib.util.find_spec("triton"))


def _runs_on(device: int) -> bool:
    return hasattr(_this_thread, "is_on_trial") or _passes_trial(device)


@functools.cache
def _passes_trial(device: int) -> bool:
    if not _is_wanted() or torch.version.hip:
        return False
    if torch.cuda.get_device_capability(device) < _OLDEST_GPU:
        return False
    if fault := fault_on(f"cuda:{device}"):
        warn(
            FallbackWarning(
                f"The Triton kernels {fault}, so quantizing takes torch's slower ops. Mend or "
                "report that, or set FXQUANT_TRITON=0 to use them without this warning."
            )
        )
    return fault is None


def fault_on(device: str) -> str | None:
    """Tries the kernels in a new thread, which has none of the caller's modes, such as autocast."""

    def attempt() -> str | None:
        _this_thread.is_on_trial = True
        trial = importlib.import_module("fxquant.layers.kernel_trial")  # which uses this module
        try:
            wrong = trial.disagreement(device)
        except Exception as error:  # noqa: BLE001 - whatever Triton lacks, such as a C compiler
            return f"cannot run here ({first_line(error)})"
        return wrong and f"give wrong {wrong} here"

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(attempt).result()


class Kernel:
    """One kernel of ``gpu/``. Its parameters are tensors to read, tensors to write, and numbers.

    A tensor may be None. If it ``vectorizes``, its first number counts the elements.
    """

    def __init__(self, module: str, name: str, vectorizes: bool = False) -> None:
        self.module, self.name, self.vectorizes = module, name, vectorizes
        self.warps = 8 if vectorizes else 4  # with fewer, a tile takes too many registers
        self.binaries: dict[tuple[object, ...], Any] = {}
        schema = "(int programs, Tensor?[] reads, Tensor(a!)?[] writes, Scalar[] numbers) -> ()"
        _library.define(name + schema)
        _library.impl(name, self.launch, "CompositeExplicitAutograd")
        self.op = getattr(torch.ops.fxquant, name).default

    def __call__(self, programs: int, reads: Tensors, writes: Tensors, *launches: Numbers) -> None:
        """Launch it once with each tuple of numbers. They all count the same elements."""
        # The dispatcher takes as long as the launch, so it is used only if something listens.
        if torch_private.has_dispatch_mode():
            for numbers in launches:
                self.op(programs, reads, writes, numbers)
        else:
            self.launch(programs, reads, writes, *launches)

    @functools.cached_property
    def function(self) -> Any:
        return getattr(importlib.import_module(f"{__package__}.gpu.{self.module}"), self.name)

    def launch(
        self, programs: int, reads: Sequence[Any], writes: Sequence[Any], *launches: Sequence[Any]
    ) -> None:
        tensors = (*reads, *writes)
        if (device := tensors[0].get_device()) < 0:
            for numbers in launches if tensors[0].is_cpu else ():
                self.function[(programs,)](*tensors, *numbers)
            return
        if device != torch_private.current_gpu():
            with torch.cuda.device(device):
                return self.launch(programs, reads, writes, *launches)
        addresses: list[int | None] = []
        key: list[object] = []
        bits = launches[0][0] if self.vectorizes else 1
        for tensor in tensors:
            if tensor is None:
                addresses.append(None)
                key.append(None)
            else:
                addresses.append(address := tensor.data_ptr())
                key += tensor.dtype, tensor.get_device()
                bits |= address
        if (binary := self.binaries.get(variant := (not bits % 16, *key))) is None:
            binary = self.binaries[variant] = self._compile(tensors, not bits % 16)
        stream = torch_private.current_stream(device)
        for numbers in launches:
            binary(programs, stream, *addresses, *numbers)

    def _compile(self, tensors: Tensors, is_aligned: bool) -> Any:
        if len(devices := {str(t.device) for t in tensors if t is not None}) > 1:
            raise ModelError(
                f"A layer and its quantizer have tensors on {' and '.join(sorted(devices))}. Move "
                "the whole prepared model to one device."
            )
        from fxquant.layers.kernels.gpu import compiling

        dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
        return compiling.launcher(compiling.compiled(self.function, dtypes, is_aligned, self.warps))
