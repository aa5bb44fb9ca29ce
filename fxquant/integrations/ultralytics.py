"""QAT in Ultralytics' trainer, and int8 files that ``YOLO()`` opens."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fxquant import deployment
from fxquant.calibration import calibrate
from fxquant.conversion import convert
from fxquant.errors import FallbackWarning, ModelError, warn
from fxquant.integrations.training_run import Settings, has_ranges, importing, is_prepared
from fxquant.match.patterns import Pattern
from fxquant.prepared.control import Schedule, disabled
from fxquant.prepared.parts import parts_of
from fxquant.prepared.toggles import enable_fake_quant
from fxquant.spec.config import Config
from fxquant.spec.targets import Target
from fxquant.util.copying import structural_copy
from fxquant.util.files import FilePath
from fxquant.util.interrupts import undone_by
from fxquant.util.subclassing import Mixin, extend

with importing("ultralytics"):
    from ultralytics.engine.model import Model
    from ultralytics.nn.modules import DFL
    from ultralytics.utils.torch_utils import unwrap_model

__all__ = ["export", "qat_trainer"]


def qat_trainer(
    yolo: Model,
    schedule: Schedule | None = None,
    *,
    target: FilePath | Target | None = None,
    config: Config | FilePath | None = None,
    patterns: Iterable[Pattern] = (),
    calibration_batches: int = 8,
) -> type:
    """Return a trainer class for ``yolo.train(trainer=...)``, with which that is QAT.

    Args:
        yolo: A ``YOLO``, from a config, float weights, or a checkpoint of an earlier QAT run.
        schedule: In epochs. By default it quantizes from the start, and freezes nothing.
        target: As for ``auto_prepare``. By default, that of the earlier run, or ``onnxruntime``.
        config: As for ``auto_prepare``. By default, that of the earlier run. The layer that decodes
            boxes stays in float.
        patterns: As for ``auto_prepare``.
        calibration_batches: How many training batches to calibrate on, if it starts from float
            weights.

    Raises:
        ModelError: ``yolo`` is no Ultralytics model.

    Example:
        >>> import ultralytics, fxquant
        >>> yolo = ultralytics.YOLO("yolo11n.yaml")
        >>> fxquant.integrations.ultralytics.qat_trainer(yolo).__name__
        'QATDetectionTrainer'
    """
    earlier = parts_of(yolo, "qat_trainer") if is_prepared(_network(yolo, "qat_trainer")) else None
    target = target or (earlier.target if earlier else "onnxruntime")
    config = config or (earlier.config if earlier else Config())
    config = config if isinstance(config, Config) else Config.from_toml(config)
    if any(isinstance(module, DFL) for module in yolo.modules()):
        kept = dict.fromkeys((*config.keep_float, "type:DFL"))
        config = dataclasses.replace(config, keep_float=list(kept))
    base = yolo.task_map[yolo.task]["trainer"]
    settings = Settings(target, config, patterns, schedule or Schedule())
    fields = {"qat": settings, "calibration_batches": calibration_batches}
    return type(f"QAT{base.__name__}", (_Quantizing, base), fields)


class CountsInFloat(Mixin):
    """``info()`` counts operations by hooks, under which no layer is fused or calibrated."""

    def info(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_simulating = is_prepared(self) and not parts_of(self, "info").store.is_converted
        with disabled(self) if is_simulating else contextlib.nullcontext():
            return super().info(*args, **kwargs)  # type: ignore[misc]


class _Quantizing:
    """Goes before the trainer of a task."""

    qat: Settings
    calibration_batches: int

    def get_model(self: Any, cfg: Any = None, weights: Any = None, verbose: bool = True) -> Any:
        """The trainer builds a new model, and gives it those of the weights that fit."""
        model = super().get_model(cfg=cfg, weights=weights, verbose=verbose)  # type: ignore[misc]
        self.qat.prepare(model)
        extend(model, CountsInFloat)
        if is_prepared(weights):
            _take_over(model, weights)
        model.starts_from_weights = weights is not None
        return model

    def run_callbacks(self: Any, event: str) -> None:
        if event == "on_train_start":
            self._calibrate()
        elif event == "on_train_epoch_start":
            self.qat.schedule.apply(self.model, self.epoch)
        elif event == "on_train_end":
            self.qat.warn_unless_quantized(self.model, self.epoch, "epoch")
        super().run_callbacks(event)  # type: ignore[misc]

    def validate(self: Any) -> Any:
        """The average is scored and saved as it will be deployed, whatever the schedule says."""
        enable_fake_quant(self.ema.ema)
        return super().validate()  # type: ignore[misc]

    def _calibrate(self: Any) -> None:
        model, count = unwrap_model(self.model), self.calibration_batches
        if count and model.starts_from_weights and not has_ranges(model):
            batches = itertools.islice(self.train_loader, count)
            head = model.model[-1]
            # So that its accuracy is judged on what is deployed, not on the raw feature maps.
            with undone_by(lambda: delattr(head, "export")):
                head.export = True
                calibrate(model, (self.preprocess_batch(batch)["img"] for batch in batches))
            self.train_loader.reset()
            self.ema.ema.load_state_dict(model.state_dict())


def _take_over(model: nn.Module, earlier: nn.Module) -> None:
    new, old = parts_of(model, "train"), parts_of(earlier, "train")
    if (new.target, new.config.to_dict()) != (old.target, old.config.to_dict()):
        text = "The target or the config differs from the checkpoint's, so its ranges are set anew."
        warn(FallbackWarning(text))
        return
    own = model.state_dict()
    state = {
        k: v for k, v in earlier.state_dict().items() if k not in own or v.shape == own[k].shape
    }
    model.load_state_dict(state, strict=False)


def export(
    yolo: Model,
    path: FilePath,
    *,
    imgsz: int | tuple[int, int] | None = None,
    batch: int = 1,
    dynamic_batch: bool = False,
) -> None:
    """Write an int8 ONNX file that ``YOLO(path)`` opens, with its task and its class names.

    Args:
        yolo: A ``YOLO`` that has been trained with ``qat_trainer``, or opened from such a run's
            checkpoint. It is not changed.
        path: An ``.onnx`` file.
        imgsz: The images' size, or their height and width. By default, that of training.
        batch: How many images the file takes.
        dynamic_batch: Let it take any number.

    Raises:
        ModelError: The model is a float one.
        ExportError: As for ``fxquant.export``.

    Example:
        >>> import ultralytics, fxquant
        >>> yolo = ultralytics.YOLO("yolo11n.yaml")
        >>> fxquant.integrations.ultralytics.export(yolo, "model.onnx")  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        fxquant.errors.ModelError: export() got a float model. ...
    """
    if not is_prepared(network := _network(yolo, "export")):
        raise ModelError(
            "export() got a float model. Train it with "
            "yolo.train(trainer=fxquant.integrations.ultralytics.qat_trainer(yolo))."
        )
    size = imgsz or dict(network.args)["imgsz"]
    height, width = (size, size) if isinstance(size, int) else size
    stride, channels = int(network.stride.max()), network.yaml.get("channels", 3)
    if height % stride or width % stride:
        raise ModelError(f"imgsz is {size}. Give multiples of the model's stride, {stride}.")
    model = structural_copy(network, clone=True).float()
    head = model.model[-1]
    # As its own exporter does: the head then returns one tensor, and forgets its last anchors.
    head.export, head.format, head.shape = True, "onnx", None
    if hasattr(head, "dynamic"):
        head.dynamic = dynamic_batch
    metadata = {
        "task": yolo.task,
        "names": network.names,
        "stride": stride,
        "batch": batch,
        "imgsz": [height, width],
        "channels": channels,
        "args": {"batch": batch, "dynamic": False, "nms": False},
    } | {key: getattr(network, key) for key in ("kpt_shape", "kpt_names") if hasattr(network, key)}
    if getattr(network, "end2end", False):  # Ultralytics 8.4.0 takes the text "False" for true
        metadata["end2end"] = True
    generator = torch.Generator().manual_seed(0)
    deployment.export(
        convert(model),
        path,
        torch.rand(batch, channels, height, width, generator=generator),
        dynamic_batch=dynamic_batch,
        metadata={key: str(value) for key, value in metadata.items()},
    )


def _network(yolo: object, caller: str) -> Any:
    if not (isinstance(yolo, Model) and isinstance(yolo.model, nn.Module)):
        raise ModelError(
            f"{caller}() needs a YOLO that was opened from a .pt or a .yaml file, but got a "
            f"{type(yolo).__name__} that was not."
        )
    return yolo.model
