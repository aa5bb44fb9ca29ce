"""Whose code a stack frame runs."""

import enum
import functools
import os
import sys
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import TypeVar

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
# As code objects spell it. Under Homebrew, sysconfig names the same folder by a symlink.
_STANDARD = os.path.dirname(functools.wraps.__code__.co_filename) + os.sep
_TORCH_LAYERS = os.path.join(_TORCH, "nn", "modules") + os.sep
_BYSTANDER = "_fxquant_bystander"
Function = TypeVar("Function", bound=Callable[..., object])


class Author(enum.Enum):
    USER = enum.auto()
    TORCH_LAYER = enum.auto()  # the forward of a stock layer
    TORCH = enum.auto()
    LIBRARY = enum.auto()  # ours, or Python's


@functools.cache
def author(filename: str) -> Author:
    if filename.startswith(_TORCH):
        is_plumbing = os.path.basename(filename) in ("module.py", "container.py")
        is_layer = filename.startswith(_TORCH_LAYERS) and not is_plumbing
        return Author.TORCH_LAYER if is_layer else Author.TORCH
    is_standard = filename.startswith((_STANDARD, "<frozen")) and "-packages" not in filename
    return Author.LIBRARY if is_standard or filename.startswith(_OWN) else Author.USER


def is_library_code(value: object) -> bool:
    """Whether it is a function in Python that torch, Python or we have written."""
    return type(value) is FunctionType and author(value.__code__.co_filename) is not Author.USER


def bystander(hook: Function) -> Function:
    """Marks a hook of ours that does nothing to the modules which a forward makes."""
    vars(hook)[_BYSTANDER] = True
    return hook


def is_bystander(function: FunctionType) -> bool:
    return _BYSTANDER in vars(function)


def user_frames(stop: FrameType | None = None) -> list[FrameType]:
    """The running frames of the user's code below ``stop``, innermost first."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not stop:
        if author(frame.f_code.co_filename) is Author.USER:
            frames.append(frame)
        frame = frame.f_back
    return frames


def source_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
