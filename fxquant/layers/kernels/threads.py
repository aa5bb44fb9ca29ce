"""Says where the CPU's kernels can run, and runs them on torch's own threads."""

import ctypes
import functools
import importlib
import importlib.metadata
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from fxquant.errors import FallbackWarning, first_line, warn
from fxquant.layers.kernels import launch, sizes
from fxquant.layers.kernels.sizes import Job
from fxquant.util import torch_private

# A model whose tensors are all smaller is not worth the seconds that compiling takes.
least_values = 1 << 13
_OLDEST_NUMBA = "0.68"  # an older one may be there for another package's sake
_VALUES_PER_THREAD = 1 << 15  # as in torch
_DTYPES = {
    torch.float32: sizes.FLOAT32,
    torch.float16: sizes.FLOAT16,
    torch.bfloat16: sizes.BFLOAT16,
}


def takes(x: Tensor, work: int = 0) -> bool:
    """Only in training, and unless something wants to see the ops: a compiler, a tracer, a mode.

    ``work`` is the size of a larger tensor in the same op.
    """
    if torch.compiler.is_compiling() or not (x.is_cpu and torch.is_grad_enabled()):
        return False
    if not (x.dtype in _DTYPES and launch.is_plain(x)) or torch_private.is_watching_ops():
        return False
    return x.numel() > 0 and max(x.numel(), work) >= least_values and not x.is_neg() and _can_run()


def takes_compiled(x: Tensor, work: int = 0) -> bool:
    """As ``takes``, for the ops of ``compiled.py``. An exported program must not hold them."""
    if not torch.compiler.is_dynamo_compiling():
        return False
    if not (x.is_cpu and torch.is_grad_enabled() and x.dtype in _DTYPES):
        return False
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided
    return is_plain and x.numel() > 0 and max(x.numel(), work) >= least_values and _is_usable()


@torch_private.constant_for_compiler
def _is_usable() -> bool:
    return not torch.compiler.is_exporting() and _can_run()  # if traced, torch 2.9 always says so


def parts_of(count: int) -> int:
    return max(1, min(torch.get_num_threads(), count // _VALUES_PER_THREAD))


def run(name: str, dtype: torch.dtype, job: Job) -> None:
    """Run one of ``cpu/loops.py``. The caller keeps the job's tensors alive."""
    kernel, job.parts = _compiled(name, dtype), job.parts or parts_of(job.count)
    if job.parts > 1:
        _in_parallel()(kernel.address, ctypes.byref(job), torch.get_num_threads(), 0)
    else:
        kernel.ctypes(ctypes.byref(job))


@functools.cache
def _compiled(name: str, dtype: torch.dtype) -> Any:
    return importlib.import_module(f"{__package__}.cpu.loops").compiled(name, _DTYPES[dtype])


@functools.cache
def _in_parallel() -> Any:
    """OpenMP's entry. Numba's own pool would compete with torch's threads, which spin when idle."""
    function = torch_private.native_library().GOMP_parallel
    function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    function.restype = None
    return function


@functools.cache
def _can_run() -> bool:
    found = (each.version for each in importlib.metadata.distributions(name="numba"))
    if TorchVersion(next(found, "0")) < _OLDEST_NUMBA:
        return False
    if not hasattr(torch_private.native_library(), "GOMP_parallel"):
        return False
    try:
        _compiled("round_activation", torch.float32)
    except Exception as error:  # noqa: BLE001 - such as a Numba that is too old for this NumPy
        warn(
            FallbackWarning(
                f"Numba cannot run here ({first_line(error)}), so training takes torch's slower "
                "ops. To mend that: pip install --upgrade numba."
            )
        )
        return False
    return True
