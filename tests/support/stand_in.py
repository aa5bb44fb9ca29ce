"""A device with the rules of a GPU, whose tensors lie in the CPU's memory.

It refuses mixed devices, float64 as MPS does, and histc in deterministic mode as CUDA does. It
can refuse reads by the host. A process cannot get rid of it, so only one of its own may install it.
"""

import ctypes
import functools

import torch
from torch import Tensor
from torch.utils import backend_registration, dlpack
from torch.utils._pytree import tree_leaves, tree_map

NAME = "standin"
may_wait = True

aten = torch.ops.aten
_CPU, _OTHER = 1, 12  # DLPack's numbers for them
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_READS = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount}
_TAKE_CPU_INDICES = {aten.index, aten._index_put_impl_}
_library = torch.library.Library("_", "IMPL")
_aten = torch.library.Library("aten", "IMPL")
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabelled(x, device):
    """The same memory, on another device."""
    capsule = dlpack.to_dlpack(x)
    place = _pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int32 * 2).from_address(place)[:] = device, 0
    return dlpack.from_dlpack(capsule)


def _is_ours(x):
    return isinstance(x, Tensor) and x.device.type == NAME


def _to_host(x):
    if isinstance(x, torch.device):
        return torch.device("cpu")
    return _relabelled(x, _CPU) if _is_ours(x) else x


def _to_device(x):
    if isinstance(x, Tensor) and x.dtype is torch.float64:
        raise TypeError(f"{NAME} has no float64")
    return _relabelled(x, _OTHER) if isinstance(x, Tensor) else x


def _wait():
    if not may_wait:
        raise RuntimeError("called a synchronizing operation")


def _run(op, *args, **kwargs):
    packet = op.overloadpacket
    if op.is_view or packet in (aten.set_, aten.resize_):
        return op.redispatch(_ON_CPU, *args, **kwargs)
    if packet is aten.histc and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError("histc does not have a deterministic implementation")
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if packet not in _TAKE_CPU_INDICES and any(x.dim() and not _is_ours(x) for x in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    if packet in _READS:
        _wait()
    given = tree_leaves((args, kwargs))
    args, kwargs = on_host = tree_map(_to_host, (args, kwargs))
    written = {id(a): b for a, b in zip(tree_leaves(on_host), given, strict=True) if _is_ours(b)}
    return tree_map(lambda y: written.get(id(y), _to_device(y)), op(*args, **kwargs))


def _copy(source, destination, non_blocking=False):
    if _is_ours(source) != _is_ours(destination):
        _wait()
    _to_host(destination).copy_(_to_host(source))
    return destination


def _storage_copy(storage, device=None):
    values = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return values.to(device or storage.device, copy=True).untyped_storage()


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")


def _tensor(make, *args, device=None, **options):
    """Under a dispatch mode, torch's own cannot reach a device that is written in Python."""
    return make(*args, **options).to(device)


def _composites():
    for key in ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"):
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(key):
            space, _, name = name.partition("::")
            base, _, overload = name.partition(".")
            may_cross = base.startswith(("new_", "copy", "_to_copy")) or base.endswith("_like")
            if space == "aten" and not may_cross:
                op = getattr(getattr(aten, base), overload or "default")
                if not (op.is_view or torch.Tag.inplace_view in op.tags or "unsafe" in base):
                    yield name, op


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME)
    _library.fallback(_run, "PrivateUse1")
    _aten.impl("_copy_from", _copy, "PrivateUse1")
    for name, op in _composites():  # their own kernels would resize a result
        _aten.impl(name, functools.partial(_run, op), "PrivateUse1")
    torch.__future__.set_swap_module_params_on_conversion(True)  # so they stay, as on a GPU
    torch.Generator, torch.tensor = _Generator, functools.partial(_tensor, torch.tensor)
    torch.autograd.set_multithreading_enabled(False)  # an error in its thread would abort
    torch.UntypedStorage.clone = _storage_copy  # it has no allocator
    torch.serialization.register_package(
        1,
        lambda storage: NAME if storage.device.type == NAME else None,
        lambda storage, place: _storage_copy(storage, NAME) if place == NAME else None,
    )
