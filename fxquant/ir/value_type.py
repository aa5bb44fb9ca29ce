"""What is known of a traced value's Python type, without running anything."""

import enum


class ValueType(enum.Enum):
    TENSOR = enum.auto()
    TENSORS = enum.auto()  # a tuple of them
    NUMBER = enum.auto()
    SHAPE = enum.auto()
    SOMETHING = enum.auto()  # of an unknown type, but not None
    UNKNOWN = enum.auto()
