"""How our objects go into pickles: as data, under names that outlast any renaming of the code.

A pickle refers to ``blank`` and ``named`` in this module, and to nothing else of ours. So these
two stay here for good. ``stored_names.py`` says what each name means today.
"""

import copyreg
import functools
import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any, Self

from fxquant.errors import CheckpointError
from fxquant.stored_names import NAMES, VERSION_1_MODULES

FORMAT_VERSION = 2
_NAME_BY_PLACE = {place: name for name, place in NAMES.items()}


def check_version(version: object, subject: str) -> None:
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise CheckpointError(
            f"{subject} has format version {version}, and this release reads versions 1 to "
            f"{FORMAT_VERSION}. Upgrade fxquant."
        )


@functools.cache
def named(name: str) -> Any:
    """The class or function that a stored name stands for."""
    if name not in NAMES:
        raise CheckpointError(
            f"The pickle holds a '{name}', which this release does not know. Upgrade fxquant."
        )
    module, _, attribute = NAMES[name].partition(":")
    return getattr(importlib.import_module(f"fxquant.{module}"), attribute)


def blank(name: str) -> object:
    return object.__new__(named(name))


def name_of(value: object) -> str | None:
    """The stored name of a class or function of ours."""
    module = getattr(value, "__module__", None) or ""
    return _NAME_BY_PLACE.get(f"{module.removeprefix('fxquant.')}:{getattr(value, '__name__', '')}")


class ByName:
    """Stands for a class or function of ours while pickling, and is that one when unpickled."""

    def __init__(self, value: object) -> None:
        name = name_of(value)
        assert name is not None, f"{value} is missing from stored_names.py"
        self.name = name

    def __call__(self, *args: object) -> object:
        return named(self.name)(*args)

    def __reduce__(self) -> tuple[object, ...]:
        return named, (self.name,)


class Stored:
    """Pickles as its stored name, the format version and a dict.

    The dict's keys are part of the format. By default they are the attributes, so a class that
    renames one must translate it in ``_to_data`` and ``_from_data``.
    """

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        state = FORMAT_VERSION, self._to_data()
        if (name := name_of(type(self))) is None:  # a user's subclass
            return copyreg.__newobj__, (type(self),), state  # type: ignore[attr-defined]
        return blank, (name,), state

    def __setstate__(self, state: Any) -> None:
        if type(state) is tuple and len(state) == 2:
            check_version(state[0], "The pickle")
            self._from_data(state[1])
        else:
            named("upgrade from version 1")(self, state)

    def _to_data(self) -> dict[str, Any]:
        return dict(super().__getstate__() or {})  # type: ignore[call-overload]

    def _from_data(self, data: dict[str, Any]) -> None:
        # nn.Module's own adds what a newer torch expects.
        getattr(super(), "__setstate__", vars(self).update)(data)


class StoredEnum:
    """Pickles a member by its name, so that its value may be reworded."""

    name: str

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return getattr, (ByName(type(self)), self.name)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self


def keep_version_1_names(scope: dict[str, Any]) -> None:
    """Let version 1 pickles find what has left the module with these globals."""
    module = scope["__name__"]
    former = VERSION_1_MODULES.get(module.removeprefix("fxquant."), {})

    def find(attribute: str) -> object:
        if attribute not in former:
            raise AttributeError(f"module {module!r} has no attribute {attribute!r}")
        return named(former[attribute])

    scope["__getattr__"] = find


class _Version1Modules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for the modules that version 1 pickles name, and that have moved since."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        former = [f"fxquant.{module}." for module in VERSION_1_MODULES]
        if name.startswith("fxquant.") and any(each.startswith(f"{name}.") for each in former):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        keep_version_1_names(vars(module))


def find_version_1_modules() -> None:
    sys.meta_path.append(_Version1Modules())  # last, so that it is asked only for what is missing
