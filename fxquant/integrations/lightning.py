"""QAT in Lightning's ``Trainer``."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import torch

from fxquant.analysis.batches import Forward
from fxquant.calibration import calibrate
from fxquant.errors import ConfigError, suggest
from fxquant.integrations.training_run import Settings, has_ranges, importing
from fxquant.layers.switches import Switch
from fxquant.match.patterns import Pattern
from fxquant.prepared.control import Schedule
from fxquant.prepared.parts import parts_of
from fxquant.prepared.toggles import disable_fake_quant, enable_fake_quant
from fxquant.spec.config import Config
from fxquant.spec.targets import Target
from fxquant.util.files import FilePath

with importing("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer, callbacks

__all__ = ["QATCallback"]
_AVERAGERS = callbacks.StochasticWeightAveraging, callbacks.WeightAveraging


class QATCallback(Callback):
    """Prepares the LightningModule in place, before a checkpoint is loaded, and runs a schedule.

    Args:
        schedule: By default it quantizes from the start, and freezes nothing.
        unit: What the schedule counts.
        target: As for ``auto_prepare``.
        config: As for ``auto_prepare``.
        patterns: As for ``auto_prepare``.
        loader: Batches to calibrate on before a new run. Without them, training sets the ranges.
        forward: As for ``calibrate``.

    Raises:
        ConfigError: ``unit`` is unknown.

    Example:
        >>> import lightning, fxquant
        >>> callback = fxquant.integrations.lightning.QATCallback(fxquant.Schedule(start=1))
        >>> trainer = lightning.Trainer(max_epochs=3, callbacks=[callback], logger=False)
    """

    def __init__(
        self,
        schedule: Schedule | None = None,
        *,
        unit: Literal["epoch", "step"] = "epoch",
        target: FilePath | Target = "onnxruntime",
        config: Config | FilePath | None = None,
        patterns: Iterable[Pattern] = (),
        loader: Iterable[Any] | None = None,
        forward: Forward | None = None,
    ) -> None:
        if unit not in ("epoch", "step"):
            raise ConfigError(f"Unknown unit {unit!r}. {suggest(str(unit), ('epoch', 'step'))}")
        self._settings = Settings(target, config, patterns, schedule or Schedule())
        self._unit, self._loader, self._forward = unit, loader, forward
        self._now: int | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        pl_module.configure_model()  # Lightning calls it later too, which must do no harm
        is_new = self._settings.prepare(pl_module)
        if stage == "fit" and not has_ranges(pl_module):
            disable_fake_quant(parts_of(pl_module, "fit").root)  # for the sanity check
        every: list[Callback] = trainer.callbacks
        for earlier in every[: every.index(self)] if is_new else ():
            if isinstance(earlier, _AVERAGERS):  # it has copied the float model
                earlier.setup(trainer, pl_module, stage)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._loader is not None and not has_ranges(pl_module):
            calibrate(pl_module, self._loader, self._forward)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        now = trainer.current_epoch if self._unit == "epoch" else trainer.global_step
        switches = parts_of(pl_module, "fit").store.switches
        if now == self._settings.schedule.start > 0 and not switches.is_on(Switch.QUANTIZING):
            _forget_scores(trainer)
        self._now = now
        self._settings.schedule.apply(pl_module, now)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._now is not None:
            self._settings.warn_unless_quantized(pl_module, self._now, self._unit)
        enable_fake_quant(parts_of(pl_module, "fit").root)  # an average may remember it as off


def _forget_scores(trainer: Trainer) -> None:
    """They are the float model's, so no quantized one would beat them."""
    for each in trainer.callbacks:
        worst = torch.tensor(math.inf if getattr(each, "mode", None) == "min" else -math.inf)
        if isinstance(each, callbacks.EarlyStopping):
            each.best_score, each.wait_count = worst, 0
        elif isinstance(each, callbacks.ModelCheckpoint):
            each.best_k_models = dict.fromkeys(each.best_k_models, worst)
