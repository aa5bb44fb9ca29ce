"""Finds and loads what installed packages offer through entry points."""

import functools
from importlib import metadata

from fxquant.errors import Error, first_line


@functools.cache
def entry_points(group: str) -> list[metadata.EntryPoint]:
    return sorted(metadata.entry_points(group=group), key=lambda entry: entry.name)


def package_of(entry: metadata.EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module


def load(entry: metadata.EntryPoint, kind: str, error_type: type[Error]) -> object:
    try:
        return entry.load()
    except Exception as error:  # it is someone else's code
        package = package_of(entry)
        raise error_type(
            f"The {kind} '{entry.name}' of the package {package} is broken: "
            f"{first_line(error)}. Fix it, or run pip uninstall {package}."
        ) from error
