"""The process's random state, which preparing a model must leave as it found it."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch


def outside_torch() -> tuple[object, ...]:
    """A comparable picture of Python's and NumPy's generators."""
    state: Any = numpy.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2]


@contextlib.contextmanager
def kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices=devices):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
