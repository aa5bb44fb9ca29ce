"""Gives a module more behaviour, while it stays an instance of the user's class."""

import copy
from typing import Any, Self
from weakref import WeakValueDictionary

from torch import nn

from fxquant.stored import ByName

# By the ids of their parts, which they keep alive. They go when their last instance goes.
_joined_classes = WeakValueDictionary[tuple[int, ...], type]()


class Mixin:
    """Goes before the user's class. The joined class is rebuilt when unpickling."""

    _fxquant_classes: tuple[Any, ...]  # the user's class, then each mixin added to it
    _fxquant_after: tuple[type, ...] = ()  # more bases, which the user's class overrides

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        cls, *mixins = self._fxquant_classes
        return ByName(blank_module), (cls, *map(ByName, mixins)), self.__getstate__()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        new = memo[id(self)] = blank_module(*self._fxquant_classes)
        new.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return new

    def __copy__(self) -> Self:
        new = blank_module(*self._fxquant_classes)
        vars(new).update(vars(self))
        return new


def joined(cls: type, *mixins: type[Mixin]) -> type:
    if not mixins:
        return cls
    key = id(cls), *map(id, mixins)
    if (known := _joined_classes.get(key)) is not None:
        return known
    base, mixin, after = joined(cls, *mixins[:-1]), mixins[-1], mixins[-1]._fxquant_after
    bases = (mixin, *after, base) if after and issubclass(after[0], base) else (mixin, base, *after)
    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    new = type(cls)(cls.__name__, bases, namespace | {"_fxquant_classes": (cls, *mixins)})
    return _joined_classes.setdefault(key, new)


def blank_module(cls: type, *mixins: type[Mixin]) -> Any:
    return object.__new__(joined(cls, *mixins))


def users_class(module: nn.Module) -> Any:
    return module._fxquant_classes[0] if isinstance(module, Mixin) else type(module)


def extend(module: nn.Module, mixin: type[Mixin]) -> None:
    classes = module._fxquant_classes if isinstance(module, Mixin) else (type(module),)
    module.__class__ = joined(*classes, mixin)
