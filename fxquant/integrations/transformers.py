"""QAT in the Hugging Face ``Trainer``."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from fxquant.calibration import calibrate
from fxquant.errors import FallbackWarning, warn
from fxquant.integrations.training_run import Settings, has_ranges, importing
from fxquant.match.patterns import Pattern
from fxquant.preparation import pretrained
from fxquant.prepared.control import Schedule
from fxquant.prepared.parts import own_parts, parts_of
from fxquant.spec.config import Config
from fxquant.spec.targets import Target
from fxquant.util import randomness
from fxquant.util.files import FilePath

with importing("transformers"):
    from transformers import TrainerCallback

__all__ = ["QATCallback"]


class QATCallback(TrainerCallback):
    """Prepares the Trainer's model in place, and runs a schedule.

    Args:
        schedule: In optimizer steps. By default it quantizes from the start, and freezes nothing.
        target: As for ``auto_prepare``.
        config: As for ``auto_prepare``.
        patterns: As for ``auto_prepare``.
        calibration_batches: How many training batches to calibrate on, at the step where
            quantizing starts. With 0, or if a new run's model has ranges, it is not calibrated.

    Raises:
        CalibrationError: When training starts, if the model rejects a batch.

    Example:
        >>> import fxquant
        >>> callback = fxquant.integrations.transformers.QATCallback(fxquant.Schedule(start=100))
    """

    def __init__(
        self,
        schedule: Schedule | None = None,
        *,
        target: FilePath | Target = "onnxruntime",
        config: Config | FilePath | None = None,
        patterns: Iterable[Pattern] = (),
        calibration_batches: int = 8,
    ) -> None:
        self._settings = Settings(target, config, patterns, schedule or Schedule())
        self._calibration_batches, self._batches = calibration_batches, list[Any]()

    def on_init_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """So before the Trainer loads a checkpoint, or makes its optimizer."""
        self._settings.prepare(given["model"])

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        model = given["model"]
        is_new = self._settings.prepare(model)  # as after `model_init`, or `add_callback`
        if state.global_step and (is_new or own_parts(model) is None):
            _restore(model, Path(args.output_dir, f"checkpoint-{state.global_step}"))
        start = self._settings.schedule.start
        is_due = 0 < state.global_step <= start or not has_ranges(model)
        with randomness.kept():  # so that the run draws the same numbers as a float one
            batches = itertools.islice(given["train_dataloader"], self._calibration_batches)
            self._batches = list(batches) if is_due else []

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        start = self._settings.schedule.start
        if state.global_step == start:  # no float checkpoint may stay the best
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        if self._batches and state.global_step >= start:
            calibrate(given["model"], self._batches, _without_labels)
            self._batches = []
        self._settings.schedule.apply(given["model"], state.global_step)

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """A wrapper around the prepared model, such as PEFT's, saves none of our state."""
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if args.should_save and not isinstance(given["model"], pretrained.Pretrained):
            pretrained.write(parts_of(given["model"], "save"), folder)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        model = given["model"]
        self._settings.warn_unless_quantized(model, state.global_step - 1, "step")
        if args.load_best_model_at_end and state.best_model_checkpoint and own_parts(model) is None:
            _restore(model, Path(state.best_model_checkpoint))


def _without_labels(model: nn.Module, batch: Mapping[str, Any]) -> object:
    """An encoder-decoder makes its decoder's input from them."""
    needs_labels = getattr(getattr(model, "config", None), "is_encoder_decoder", True)
    return model(**{key: value for key, value in batch.items() if needs_labels or key != "labels"})


def _restore(model: nn.Module, folder: Path) -> None:
    if (folder / pretrained.FILE).is_file():
        pretrained.load_state(
            parts_of(model, "train").root, pretrained.read(folder).recipe["state"]
        )
    else:
        warn(
            FallbackWarning(
                f"{folder} has no {pretrained.FILE}, so the ranges were not restored, and training "
                "sets them anew. Resume from a checkpoint of a QAT run in output_dir."
            )
        )
