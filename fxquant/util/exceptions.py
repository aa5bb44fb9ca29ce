"""Lets one exception be caught both as the model's own and as ours."""

import contextlib
import types


def also_a(error: Exception, ours: type[Exception], note: str | None = None) -> Exception:
    """``error`` with its class, message and traceback, and an instance of ``ours`` too."""
    cls = _joined(type(error), ours)
    joined = cls.__new__(cls, *error.args)  # its constructor may take anything, so it is not run
    joined.args = error.args
    for base in type(error).__mro__[:-2]:  # such as an OSError's errno
        for name, slot in vars(base).items():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # unset, or read-only
                    if (value := getattr(error, name)) is not None:
                        setattr(joined, name, value)
    vars(joined).update(vars(error))
    if note is not None:
        joined.__notes__ = [*getattr(error, "__notes__", ()), note]
    return joined.with_traceback(error.__traceback__)


def _joined(own: type[Exception], ours: type[Exception]) -> type[Exception]:
    if issubclass(own, ours):
        return own

    def reduce(error: Exception) -> tuple[object, ...]:
        """No pickle can name this class, so it holds the model's own."""
        return own, *own.__reduce__(error)[1:]

    names = {"__module__": own.__module__, "__qualname__": own.__qualname__, "__reduce__": reduce}
    return type(own.__name__, (ours,) if issubclass(ours, own) else (own, ours), names)
