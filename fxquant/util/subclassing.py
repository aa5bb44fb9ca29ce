"""Gives a module more behaviour, while it stays an instance of the user's class."""

import copy
import functools
from typing import Any, Self

from torch import nn


class Mixin:
    """Goes before the user's class. The joined class is rebuilt when unpickling."""

    _fxquant_recipe: tuple[Any, ...]  # the user's class, then each (mixin, after) added to it

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, self._fxquant_recipe, self.__getstate__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        new = memo[id(self)] = _blank(*self._fxquant_recipe)
        new.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return new

    def __copy__(self) -> Self:
        new = _blank(*self._fxquant_recipe)
        vars(new).update(vars(self))
        return new


@functools.cache
def _joined(cls: type, *additions: tuple[type, tuple[type, ...]]) -> type:
    if not additions:
        return cls
    base, (mixin, after) = _joined(cls, *additions[:-1]), additions[-1]
    bases = (mixin, *after, base) if after and issubclass(after[0], base) else (mixin, base, *after)
    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls)(cls.__name__, bases, namespace | {"_fxquant_recipe": (cls, *additions)})


def _blank(*recipe: Any) -> Any:
    return object.__new__(_joined(*recipe))


def extend(module: nn.Module, mixin: type[Mixin], *after: type) -> None:
    """``after`` are classes that the user's class overrides."""
    recipe = module._fxquant_recipe if isinstance(module, Mixin) else (type(module),)
    addition: Any = mixin, after
    module.__class__ = _joined(*recipe, addition)
