"""An exception that the model raises keeps its class and message, and is a ``ModelError`` too."""

import contextlib
import types

from fxquant.errors import ModelError

_NOTE = "The model rejects example_inputs. Give what you would call it with."


def as_model_error(error: Exception) -> Exception:
    # Its constructor may take anything, so it is not run.
    new = (cls := _joined(type(error))).__new__(cls, *error.args)
    new.args = error.args
    for base in type(error).__mro__[:-2]:  # such as an OSError's errno
        for name, slot in vars(base).items():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # unset, or read-only
                    if (value := getattr(error, name)) is not None:
                        setattr(new, name, value)
    vars(new).update(vars(error))
    new.__notes__ = [*getattr(error, "__notes__", ()), _NOTE]
    return new


def _joined(cls: type[Exception]) -> type[Exception]:
    if issubclass(cls, ModelError):
        return cls

    def reduce(error: Exception) -> tuple[object, ...]:
        """No pickle can name this class, so it holds the model's own."""
        return cls, *cls.__reduce__(error)[1:]

    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__reduce__": reduce}
    bases = (ModelError,) if issubclass(ModelError, cls) else (cls, ModelError)
    return type(cls.__name__, bases, names)
