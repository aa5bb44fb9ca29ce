"""Quantization-guided training: a penalty draws the float model to its quantized values."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxquant.analysis import batches
from fxquant.calibration import calibrate
from fxquant.conversion import convert
from fxquant.errors import ModelError
from fxquant.layers.bias import rounded_bias
from fxquant.layers.weighted import Layer, LayerCall
from fxquant.preparation.prepare import auto_prepare
from fxquant.prepared.layer_calls import eval_layer_calls
from fxquant.prepared.parts import parts_of
from fxquant.spec.config import Config
from fxquant.spec.targets import Target, resolve
from fxquant.stored import Stored
from fxquant.util import randomness
from fxquant.util.copying import structural_copy
from fxquant.util.torch_private import (
    BatchNorm,
    remove_forward_pre_hook,
)
from fxquant.util.values import Arguments

_KEPT_BATCHES = 4
_NORM_BITS = 8
_PULL = 640  # chosen on held-out Fashion-MNIST images, for a weight of 0.1
_FEWEST_AVERAGED = 512  # or the pull on a tiny tensor would drown the task's gradient


class Penalties(NamedTuple):
    """Both are weighted already: add ``sum(penalties)`` to the task loss."""

    quantization: Tensor
    l2: Tensor


class _RecentInputs(Stored):
    """A forward pre-hook. Copies of the model carry it along, and are ignored."""

    def __init__(self, model: nn.Module) -> None:
        self.model_id, self.calls = id(model), deque[Arguments](maxlen=_KEPT_BATCHES)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if id(module) == self.model_id and module.training:
            self.calls.append(Arguments(args, kwargs).map(Tensor.detach))

    def _to_data(self) -> dict[str, Any]:
        return {"model_id": None, "calls": deque()}  # no training data goes into a saved model


class GuidedTraining(Stored):
    """Train ``model`` itself, with a penalty that draws its weights to their quantized values.

    It keeps the last few training batches, to calibrate ``quantized_model()``, until ``close()``.

    Args:
        model: The float model.
        config: By default, 4-bit weights.
        target: A built-in name or a ``Target``.
        quantization_weight: The factor on the weights' distance from their quantized values.
        l2_weight: The factor on the sum of their squares.
        quantize_biases: To 8 bits, or to the config's ``bias_bits``.
        quantize_batch_norm: Its weight and bias, to 8 bits.
        fold_batch_norm: Take the penalty on the folded weights.

    Raises:
        ModelError: The model has no weight to quantize.
        ConfigError: The config does not suit the target.

    Example:
        >>> import torch, fxquant
        >>> model, x = torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.randn(8, 4)
        >>> guided = fxquant.GuidedTraining(model)
        >>> (model(x).square().mean() + sum(guided.losses())).backward()
        >>> converted = guided.quantized_model()
        >>> guided.close()
    """

    def __init__(
        self,
        model: nn.Module,
        config: Config | None = None,
        *,
        target: str | Target = "reference",
        quantization_weight: float = 0.1,
        l2_weight: float = 1e-5,
        quantize_biases: bool = True,
        quantize_batch_norm: bool = False,
        fold_batch_norm: bool = False,
    ) -> None:
        config = config or Config(weight_bits=4)
        is_open = resolve(target).asymmetric_weights
        self.config = dataclasses.replace(
            config,
            symmetric_weights=not is_open
            if config.symmetric_weights is None
            else config.symmetric_weights,
            bias_bits=(config.bias_bits or 8) if quantize_biases else 32,
            learn_ranges=False,
        )
        self.model, self.target = model, target
        self.quantization_weight, self.l2_weight = quantization_weight, l2_weight
        self.quantize_batch_norm, self.fold_batch_norm = quantize_batch_norm, fold_batch_norm
        self._attach()
        self._inputs = _RecentInputs(model)
        self._hook = model.register_forward_pre_hook(self._inputs, with_kwargs=True)

    def _attach(self) -> None:
        self._parts = parts_of(
            auto_prepare(self.model, target=self.target, config=self.config), "GuidedTraining"
        )
        self._known_buffers = list(self.model.buffers())  # moving a model replaces them
        if not self._parts.weights.all():
            raise ModelError(
                "GuidedTraining found no weight to quantize. Check the model and keep_float."
            )

    def close(self) -> None:
        """Take the hook off the model, and drop the kept batches."""
        self._hook.remove()
        self._inputs.calls.clear()

    def losses(self) -> Penalties:
        """The distance of the weights from their quantized values, and their squared size."""
        if list(map(id, self._known_buffers)) != list(map(id, self.model.buffers())):
            self._attach()
        distances, sizes = [], []
        for call in self._calls():
            distances += _distances_of(call, self.fold_batch_norm)
            sizes.append(call.weight.float().square().sum())
        for parameter in self._norm_parameters(self.model):
            distances.append(_distance(parameter, _rounded_norm(parameter), _NORM_BITS))
        distance, size = (torch.stack(terms).sum() for terms in (distances, sizes))
        return Penalties(self.quantization_weight * distance, self.l2_weight * size)

    def quantized_model(
        self, loader: Iterable[Any] | None = None, forward: batches.Forward | None = None
    ) -> fx.GraphModule:
        """Return a converted copy of the model as it is now. Training is not disturbed.

        Args:
            loader: Batches to calibrate on; by default, the last training batches. Before there
                are any, only the weights are quantized.
            forward: For an unusual kind of batch, a function that takes the model and a batch.

        Raises:
            CalibrationError: A batch is unusable.
        """
        config = self.config
        if loader is None and self._inputs.calls:
            loader, forward = list(self._inputs.calls), lambda model, call: call.feed(model)
        elif loader is None:
            overrides = {
                k: v if v == "float" else v | {"activation_bits": None}
                for k, v in config.overrides.items()
            }
            config = dataclasses.replace(config, activation_bits=None, overrides=overrides)
        model = structural_copy(self.model, clone=True)
        remove_forward_pre_hook(model, self._hook.id)
        for parameter in self._norm_parameters(model):
            parameter.detach().copy_(_rounded_norm(parameter))
        prepared = auto_prepare(model, target=self.target, config=config)
        if loader is not None:
            with randomness.kept():  # a shuffling loader draws from training's generator
                calibrate(prepared, loader, forward, balance=False)  # which would move the qparams
        return convert(prepared)

    def _calls(self) -> Iterator[LayerCall]:
        """One for each weight: those in graphs, then those that only Python code uses."""
        seen, store = set(), self._parts.store
        for call in eval_layer_calls(self._parts.regions.values()):
            if call.layer.name not in seen:
                seen.add(call.layer.name)
                yield call
        for weight in self._parts.weights.all():
            if (
                weight.is_declared
                and weight.name not in seen
                and (tensor := weight.tensor()) is not None
            ):
                yield LayerCall(
                    Layer(
                        weight.default_layout(), store.weight_quantizer(weight.name), store.switches
                    ),
                    tensor,
                )

    def _norm_parameters(self, model: nn.Module) -> list[nn.Parameter]:
        norms = [
            m for m in model.modules() if isinstance(m, BatchNorm) and self.quantize_batch_norm
        ]
        return [parameter for norm in norms for parameter in norm.parameters()]


def _distances_of(call: LayerCall, folds: bool) -> list[Tensor]:
    quantizer = call.layer.quantizer
    rows, bias, qparams, fit, factor, _ = (
        call if folds else dataclasses.replace(call, norm=None)
    ).fold()
    rounded = quantizer.fake_quantize(rows, qparams, fit, factor) if folds else call.fake_rows()
    distances = [_distance(rows, rounded, quantizer.format.bits)]
    if bias is not None and (bits := quantizer.format.bias_bits):
        distances.append(_distance(bias, rounded_bias(bias, qparams.scale, None, bits), bits))
    return distances


def _distance(exact: Tensor, rounded: Any, bits: int) -> Tensor:
    """A mean, as a sum would pin large layers to their steps and hardly move the small ones,
    whose rounding does the most harm. Fewer bits pull harder."""
    distance = (exact.float() - rounded.detach()).abs().sum()
    return distance / max(exact.numel(), _FEWEST_AVERAGED) * _PULL / 2**bits


def _rounded_norm(parameter: Tensor) -> Tensor:
    rounded = rounded_bias(parameter.detach(), parameter, None, _NORM_BITS)
    assert rounded is not None
    return rounded
