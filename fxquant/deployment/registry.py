"""Finds the back end for a target or a suffix, among those that are installed."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from fxquant.deployment.protocol import Backend
from fxquant.errors import ExportError, MissingExtraError, suggest
from fxquant.spec import runtimes
from fxquant.spec.targets import Target, builtin_names
from fxquant.util import plug_ins

_OWN_PACKAGE = "fxquant"


@dataclass(frozen=True)
class Installed:
    name: str
    package: str
    backend: Backend

    @property
    def is_built_in(self) -> bool:
        return self.package == _OWN_PACKAGE

    @contextlib.contextmanager
    def importing(self, purpose: str) -> Iterator[None]:
        """A back end imports its runtime on use. This says what to install if it cannot."""
        try:
            yield
        except ImportError as error:
            if isinstance(error, MissingExtraError) or not (extra := self.backend.extra):
                raise
            raise MissingExtraError.of(extra, purpose, error, self.package) from error


def by_name(runtime: str) -> Installed:
    if (entry := runtimes.installed().get(runtime)) is None:
        raise ExportError(f"No back end named '{runtime}' is installed. Install its package.")
    loaded, package = plug_ins.load(entry, "back end", ExportError), plug_ins.package_of(entry)
    if not (isinstance(loaded, type) and issubclass(loaded, Backend)) or inspect.isabstract(loaded):
        raise ExportError(
            f"The back end '{runtime}' of the package {package} is broken: {entry.value} must be "
            f"a subclass of fxquant.Backend that defines write. Fix it, or run pip uninstall "
            f"{package}."
        )
    return Installed(runtime, package, loaded())


def _all() -> Iterator[Installed]:
    """Ours come first, so that no package can take over or break their formats."""
    entries = runtimes.installed()
    names = sorted(entries, key=lambda name: plug_ins.package_of(entries[name]) != _OWN_PACKAGE)
    return map(by_name, names)


def for_file(path: Path, target: Target) -> Installed:
    """The target's own back end if it writes such files, or else one that does for any target."""
    suffix, own = path.suffix.lower(), by_name(target.runtime)

    def is_one_of(suffixes: tuple[str, ...]) -> bool:  # which may have several dots
        return bool(suffix) and path.name.lower().endswith(tuple(suffixes))

    if is_one_of(own.backend.suffixes):
        return own
    if portable := next((e for e in _all() if is_one_of(e.backend.portable_suffixes)), None):
        return portable
    if other := next((each for each in _all() if is_one_of(each.backend.suffixes)), None):
        key = "target" if other.name in builtin_names() else "a target that has runtime"
        raise ExportError(
            f"{path}: the model simulates {target.name}. Prepare it with {key}='{other.name}'."
        )
    known = [suffix for each in _all() for suffix in each.backend.suffixes]
    raise ExportError(f"{path}: no format has the suffix '{path.suffix}'. {suggest(suffix, known)}")


def target_for(path: Path) -> str:
    """The built-in target that a file's suffix stands for."""
    writers = [e for e in _all() if e.is_built_in and path.suffix.lower() in e.backend.suffixes]
    writers.sort(key=lambda each: not each.backend.portable_suffixes)
    return writers[0].name if writers else "onnxruntime"


def checked_options(
    installed: Installed, given: Mapping[str, object], path: Path
) -> dict[str, object]:
    """A value for each of the back end's options."""
    for name in given.keys() - installed.backend.options.keys():
        backends = [each.backend for each in _all()]
        if suffixes := sorted({s for b in backends if name in b.options for s in b.suffixes}):
            advice = f"Leave it out, or export to {' or '.join(suffixes)}."
        else:
            advice = suggest(name, sorted({option for b in backends for option in b.options}))
        raise ExportError(f"{path}: {path.suffix} files do not take the option {name}. {advice}")
    return {**installed.backend.options, **given}
