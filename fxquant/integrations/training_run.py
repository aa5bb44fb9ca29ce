"""What each integration does to the model of a training run."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import nn

from fxquant.errors import FallbackWarning, MissingExtraError, warn
from fxquant.layers.quantizer import Quantizer
from fxquant.match.patterns import Pattern
from fxquant.preparation.prepare import auto_prepare
from fxquant.prepared.control import Schedule
from fxquant.prepared.parts import own_parts, parts_of
from fxquant.spec.config import Config
from fxquant.spec.targets import Target
from fxquant.util.files import FilePath


@dataclass
class Settings:
    target: FilePath | Target
    config: Config | FilePath | None
    patterns: Iterable[Pattern]
    schedule: Schedule

    def __post_init__(self) -> None:
        self.patterns = tuple(self.patterns)

    def prepare(self, model: nn.Module) -> bool:
        """In place. Returns False if it, or a part of it, is prepared already."""
        if is_prepared(model):
            self._warn_of_another_config(parts_of(model, "training").config)
            return False
        auto_prepare(model, None, self.target, self.config, self.patterns, inplace=True)
        return True

    def _warn_of_another_config(self, own: Config) -> None:
        given = self.config or own
        given = given if isinstance(given, Config) else Config.from_toml(given)
        if given.to_dict() != own.to_dict():
            text = "The model is prepared already, with another config, which stays. For this one, "
            warn(FallbackWarning(f"{text}give the trainer the float model."))

    def warn_unless_quantized(self, model: nn.Module, last: int, unit: str) -> None:
        """At the end of a run, whose last step or epoch had this number."""
        if not is_prepared(model):
            problem = "the trainer has replaced the prepared model by a float one"
        elif last < self.schedule.start:
            problem = f"it ended before {unit} {self.schedule.start}, where the schedule starts"
        else:
            return
        warn(FallbackWarning(f"This run has trained in float: {problem}."))


def is_prepared(model: object) -> bool:
    return isinstance(model, nn.Module) and any(map(own_parts, model.modules()))


def has_ranges(prepared: nn.Module) -> bool:
    """Whether calibration, training or a checkpoint has set any."""
    quantizers = parts_of(prepared, "training").store.all_of(Quantizer)
    return any(each.is_calibrated and not each.format.fixed_range for each in quantizers)


@contextlib.contextmanager
def importing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError.of(extra, f"fxquant.integrations.{extra}", error) from error
