"""The runtimes that a target may name: those whose back ends are installed."""

from importlib import metadata

from fxquant.errors import ConfigError, suggest
from fxquant.spec import settings
from fxquant.util import plug_ins

ENTRY_POINT_GROUP = "fxquant.backends"


def installed() -> dict[str, metadata.EntryPoint]:
    entries: dict[str, metadata.EntryPoint] = {}
    for entry in plug_ins.entry_points(ENTRY_POINT_GROUP):
        if (rival := entries.setdefault(settings.spelled(entry.name), entry)) is not entry:
            raise ConfigError(
                f"The packages {plug_ins.package_of(rival)} and {plug_ins.package_of(entry)} both "
                f"have a back end named '{entry.name}'. Uninstall one of them."
            )
    if not entries:
        raise ConfigError("The built-in back ends are not found. Install fxquant with pip.")
    return entries


def checked(runtime: str, rounding: str) -> str:
    """The name of an installed runtime that can round in this way."""
    name = settings.spelled(runtime)
    if name not in installed():
        raise ConfigError(
            f"target: 'runtime' cannot be {runtime!r}, as no back end of that name is installed. "
            f"{suggest(runtime, installed())}"
        )
    if rounding != "half_even":  # which needs no back end to be loaded
        backend = plug_ins.load(installed()[name], "back end", ConfigError)
        if rounding not in getattr(backend, "rounding_modes", ()):
            raise ConfigError(
                f"target: {name} cannot round '{rounding}'; it rounds half to even. Extend "
                "'reference' instead."
            )
    return name
