"""Quantization-guided training: a penalty draws the float model to its grid."""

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
from fxquant.layers.weighted import Layer, LayerCall, rounded_bias
from fxquant.preparation.prepare import auto_prepare
from fxquant.prepared.root import store_of
from fxquant.prepared.sites import eval_layer_calls
from fxquant.spec.config import Config
from fxquant.spec.targets import Target, resolve
from fxquant.util import randomness
from fxquant.util.copying import structural_copy
from fxquant.util.values import Arguments

_KEPT_BATCHES = 4
_NORM_BITS = 8
_PULL = 640  # chosen on held-out Fashion-MNIST images, for a weight of 0.1
_FEWEST_AVERAGED = 512  # or the pull on a tiny tensor would drown the task's gradient
_BATCH_NORM = nn.modules.batchnorm._BatchNorm


class Penalties(NamedTuple):
    """Both are weighted already: add ``sum(penalties)`` to the task loss."""

    quantization: Tensor
    l2: Tensor


class _RecentInputs:
    """A forward pre-hook. Copies of the model carry it along, and are ignored."""

    def __init__(self, model: nn.Module) -> None:
        self.model_id, self.calls = id(model), deque[Arguments](maxlen=_KEPT_BATCHES)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if id(module) == self.model_id and module.training:
            self.calls.append(Arguments(args, kwargs).map(Tensor.detach))

    def __getstate__(self) -> dict[str, Any]:
        return {"model_id": None, "calls": deque()}  # no training data goes into a saved model


class GuidedTraining:
    """Train ``model`` itself, and add ``sum(guided.losses())`` to its loss.

    It keeps the last few training batches, to calibrate ``quantized_model()``, until ``close()``.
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
        self._store = store_of(
            auto_prepare(self.model, target=self.target, config=self.config), "GuidedTraining"
        )
        self._buffers = list(self.model.buffers())  # moving a model replaces them
        if not self._store.weights:
            raise ModelError(
                "GuidedTraining found no weight to quantize. Check the model and keep_float."
            )

    def close(self) -> None:
        """Take the hook off the model, and drop the kept batches."""
        self._hook.remove()
        self._inputs.calls.clear()

    def losses(self) -> Penalties:
        """The distance of the weights from their grid, and their squared size."""
        if list(map(id, self._buffers)) != list(map(id, self.model.buffers())):
            self._attach()
        distances, sizes = [], []
        for site in self._sites():
            distances += _distances_of(site, self.fold_batch_norm)
            sizes.append(site.weight.float().square().sum())
        for parameter in self._norm_parameters(self.model):
            distances.append(_distance(parameter, _rounded_norm(parameter), _NORM_BITS))
        distance, size = (torch.stack(terms).sum() for terms in (distances, sizes))
        return Penalties(self.quantization_weight * distance, self.l2_weight * size)

    def quantized_model(
        self, loader: Iterable[Any] | None = None, forward: batches.Forward | None = None
    ) -> fx.GraphModule:
        """A converted copy of the model as it is now. Training is not disturbed.

        It is calibrated on ``loader``, or else on the last training batches. Before there are
        any, only its weights are quantized.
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
        for hooks in (model._forward_pre_hooks, model._forward_pre_hooks_with_kwargs):
            hooks.pop(self._hook.id, None)
        for parameter in self._norm_parameters(model):
            parameter.detach().copy_(_rounded_norm(parameter))
        prepared = auto_prepare(model, target=self.target, config=config)
        if loader is not None:
            with randomness.kept():  # a shuffling loader draws from training's generator
                calibrate(prepared, loader, forward, balance=False)  # which would move the grids
        return convert(prepared)

    def _sites(self) -> Iterator[LayerCall]:
        """One for each weight: those in graphs, then those that only Python code uses."""
        seen, store = set(), self._store
        for site in eval_layer_calls(store):
            if site.layer.name not in seen:
                seen.add(site.layer.name)
                yield site
        for weight in store.weights.values():
            if (
                weight.is_declared
                and weight.name not in seen
                and (tensor := weight.tensor()) is not None
            ):
                yield LayerCall(
                    Layer(
                        weight.default_layout(), store.find("weights", weight.name), store.switches
                    ),
                    tensor,
                )

    def _norm_parameters(self, model: nn.Module) -> list[nn.Parameter]:
        norms = [
            m for m in model.modules() if isinstance(m, _BATCH_NORM) and self.quantize_batch_norm
        ]
        return [parameter for norm in norms for parameter in norm.parameters()]


def _distances_of(site: LayerCall, folds: bool) -> list[Tensor]:
    quantizer = site.layer.quantizer
    rows, bias, grid, factor, _ = (site if folds else dataclasses.replace(site, norm=None)).fold()
    rounded = quantizer.fake(rows, grid, factor) if folds else site.fake_rows()
    distances = [_distance(rows, rounded, quantizer.format.bits)]
    if bias is not None and (bits := quantizer.format.bias_bits):
        distances.append(_distance(bias, rounded_bias(bias, grid.scale, None, bits), bits))
    return distances


def _distance(exact: Tensor, rounded: Any, bits: int) -> Tensor:
    """A mean, as a sum would pin large layers to their grid and hardly move the small ones,
    whose rounding does the most harm. Coarser grids pull harder."""
    distance = (exact.float() - rounded.detach()).abs().sum()
    return distance / max(exact.numel(), _FEWEST_AVERAGED) * _PULL / 2**bits


def _rounded_norm(parameter: Tensor) -> Tensor:
    rounded = rounded_bias(parameter.detach(), parameter, None, _NORM_BITS)
    assert rounded is not None
    return rounded
