"""Lets one exception be caught both as the model's own and as ours."""


def also_a(error: Exception, ours: type[Exception]) -> Exception:
    """``error`` with its class, message and traceback, and an instance of ``ours`` too."""
    if isinstance(error, ours):
        return error
    cls = _joined(type(error), ours)
    joined = cls.__new__(cls)
    joined.args = error.args
    vars(joined).update(vars(error))
    return joined.with_traceback(error.__traceback__)


def _joined(own: type[Exception], ours: type[Exception]) -> type[Exception]:
    def reduce(error: Exception) -> tuple[object, ...]:
        return own, error.args, vars(error)

    names = {"__module__": own.__module__, "__qualname__": own.__qualname__, "__reduce__": reduce}
    return type(own.__name__, (own, ours), names)
