"""Lets us run a model repeatably, without disturbing anyone's random numbers."""

import contextlib
import functools
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

from fxquant.util.interrupts import undone_by
from fxquant.util.torch_private import DispatchMode, argument_names
from fxquant.util.values import tensors_in

_SEED = 0
_FILLS = {  # in torch 2.9 these take no generator
    torch.ops.aten.rand_like: "uniform_",
    torch.ops.aten.randn_like: "normal_",
    torch.ops.aten.randint_like: "random_",
}


def kept() -> contextlib.AbstractContextManager[None]:
    """In each such block, torch draws the same numbers, and its generators stay as they were.

    So do Python's and NumPy's, unless another thread exists, whose numbers would repeat if they
    were rewound. Do not seed a global generator inside the block, for the same reason.
    """
    return _rewound() if threading.active_count() == 1 else private()


@contextlib.contextmanager
def _rewound() -> Iterator[None]:
    generators = [torch.default_generator, *torch.cuda.default_generators]
    states = [generator.get_state() for generator in generators]
    python_state, numpy_state = random.getstate(), numpy.random.get_state()

    def rewind() -> None:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)

    with undone_by(rewind):
        for generator in generators:
            generator.manual_seed(_SEED)
        yield


@contextlib.contextmanager
def private(seed: int = _SEED) -> Iterator[None]:
    """In this block, the thread's random ops draw from generators of their own."""
    mode = _PrivateGenerators(seed)
    with undone_by(mode.stop):
        mode.start()
        yield


class _PrivateGenerators(DispatchMode):
    """Hands a generator of its own to each random op that was given none."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = seed
        self.generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Tensor subclasses are the exporter's stand-ins, which draw nothing.
        if types or torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        devices = (tensor.device for tensor in tensors_in(args))
        device = torch.device(kwargs.get("device") or next(devices, "cpu"))
        if device.type == "meta":
            return func(*args, **kwargs)
        if device not in self.generators:
            self.generators[device] = torch.Generator(device).manual_seed(self.seed)
        if func is torch.ops.aten.native_dropout.default and args[2] is not False:
            return _dropout(args[0], args[1], self.generators[device])
        seeded = _with_generator(func)
        named = dict(zip(argument_names(func), args, strict=False)) | kwargs
        if seeded is None and func.overloadpacket in _FILLS:
            low = (0,) if func is torch.ops.aten.randint_like.default else ()
            fill = getattr(torch.empty_like(args[0], **kwargs), _FILLS[func.overloadpacket])
            return fill(*low, *args[1:], generator=self.generators[device])
        if seeded is None or named.get("generator") is not None:
            return func(*args, **kwargs)
        return seeded(**named | {"generator": self.generators[device]})


@functools.cache
def _with_generator(op: Any) -> Any:
    """The op, or its overload that also takes a generator. Fused attention on a GPU has none."""
    wanted = {*argument_names(op), "generator"}
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((each for each in (op, *overloads) if set(argument_names(each)) == wanted), None)


def _dropout(x: Tensor, rate: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """In place of the fused kernel, which takes no generator."""
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - rate, generator=generator)
    return x * mask * (1 / (1 - rate) if rate < 1 else 0), mask
