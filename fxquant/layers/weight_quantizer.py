"""The quantizer of one weight. Its qparams follow the weight; what data has fitted is kept."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from fxquant.errors import ModelError
from fxquant.layers import affine, state
from fxquant.layers.affine import QParams, StraightThrough, per_row
from fxquant.layers.state import LEAST_WEIGHT, Flag, State
from fxquant.spec.formats import WeightFormat
from fxquant.spec.layout import Layout
from fxquant.util.memory import untouched_zeros
from fxquant.util.torch_private import buffer_table, parameter_table, unsaved_buffers

# With so few codes, a range out to the largest weight wastes most of them. In multiples of the RMS:
REACH = {1: 0.8, 2: 1.2, 3: 2.1, 4: 2.9}
# A group's largest weight is too important to clip, and one side of these codes is the longer.
_BITS_BY_SIDES = (3, 4)
_OVERHANG = 0.25  # in steps: how far beyond its end code that weight may lie
# The first entries of `fitted`: the weights of what follows them, and of the offsets. Those
# suit the rows that they were refined on, which are the stored weight's rows or its columns.
CORRECTION, CLIP, REFINED, REFINED_TRANSPOSED, HEAD = range(5)


class Fit(NamedTuple):
    """What calibration, refinement and learning have found. None stands for zeros."""

    log_clip: Tensor | None = None  # of a factor on each row's range, or (rows, groups) of them
    correction: Tensor | None = None  # added to each bias, to undo the mean error of rounding
    is_refined: Flag = False


_UNFITTED = Fit()


class WeightQuantizer(State):
    fitted: Tensor  # weighted: the head, the corrections, and the log clips unless they are learned
    log_clip: nn.Parameter | None
    # Weighted, with the weight last: what `refine` adds to each nearest step, flat. A long average
    # stalls in float16, but an offset and its weight stall alike.
    offsets: Tensor
    is_rounding = True  # off on throwaway copies, to measure how much this one matters

    def __init__(
        self, name: str, number_format: WeightFormat, shape: Sequence[int], groups: int = 1
    ) -> None:
        super().__init__()
        self.name, self.format, self.shape = name, number_format, tuple(shape)
        self.rows = max(shape[0], shape[1] * groups)  # whichever axis an op takes for its output
        is_learned = number_format.learned
        clips = self._clip_count()
        self.register_buffer("fitted", state.zeros(HEAD + self.rows + (0 if is_learned else clips)))
        self.register_parameter(
            "log_clip", nn.Parameter(state.zeros(clips)) if is_learned else None
        )
        self.register_buffer("offsets", untouched_zeros(math.prod(shape) + 1, torch.float16))

    def extra_repr(self) -> str:
        return f"{self.name}, bits={self.format.bits}"

    @property
    def has_groups(self) -> bool:
        return not self.format.codes.block.spans_rows

    def _scale_counts(self, transposed: bool) -> list[int]:
        """For a matrix in groups: its rows, and the groups in each."""
        return self.format.codes.block.counts(self.shape[::-1] if transposed else self.shape)

    def _clip_count(self) -> int:
        if not self.has_groups:
            return self.rows
        return max(math.prod(self._scale_counts(transposed)) for transposed in (False, True))

    def reserve_smoothing(self, columns: int) -> None:
        """For a layer with no input quantizer: its columns are multiplied by factors of its own."""
        if buffer_table(self).get("smoothing") is None:
            self.register_buffer("smoothing", self.fitted.new_zeros(columns + 1))

    @property
    def can_smooth(self) -> bool:
        return buffer_table(self).get("smoothing") is not None

    def smoothing_factors(self) -> Tensor | None:
        return state.factors_in(buffer_table(self).get("smoothing"))

    def set_smoothing(self, factors: Tensor | None) -> None:
        state.store_factors(buffer_table(self).get("smoothing"), factors)

    def without_keys(self) -> Self:
        """For a weight that a graph meets after preparation, when the keys are fixed."""
        self.format = dataclasses.replace(self.format, learned=False)
        parameter_table(self)["log_clip"] = None
        self.fitted = state.zeros(HEAD + self.rows + self._clip_count())
        unsaved_buffers(self).update(("fitted", "offsets"))
        return self

    def before_load(self, state: dict[str, Any], prefix: str) -> None:
        if f"{prefix}fitted" in state and f"{prefix}offsets" not in state:  # left out, as zeros
            state[f"{prefix}offsets"] = torch.zeros_like(self.offsets)

    def fits(self, rows: Tensor) -> bool:
        """Whether it has an offset for each of these weights."""
        return self.offsets.numel() == rows.numel() + 1

    def fit(self, layout: Layout) -> Fit:
        fitted, rows = self.own("fitted"), self.rows
        parts: list[Tensor | None]  # the corrections, then the log clips
        weights: Any = fitted[:HEAD]
        if state.is_on_host(fitted):
            weights = weights.tolist()
            if not (any(weights) or self.format.learned):
                return _UNFITTED
            if any(weights[REFINED:]) and not self.own("offsets")[-1].item() > 0:
                raise ModelError(
                    f"{self.name} is an average that has missed the roundings from refine(), since "
                    "it goes by the keys that a state_dict had before. Make the average after "
                    "refine(), or load the refined model's state_dict into it once."
                )
            parts = [
                fitted[part] / weight if weight > 0 else None
                for part, weight in (
                    (slice(HEAD, HEAD + rows), weights[CORRECTION]),
                    (slice(HEAD + rows, None), weights[CLIP]),
                )
            ]
        elif self.has_groups:
            shares = weights.clamp_min(LEAST_WEIGHT)
            parts = [fitted[HEAD : HEAD + rows] / shares[CORRECTION]]
            parts.append(fitted[HEAD + rows :] / shares[CLIP])
        else:
            values = fitted[HEAD:].view(-1, rows)
            parts = list((values / weights[: len(values), None].clamp_min(LEAST_WEIGHT)).unbind())
        log_clip = self.log_clip if self.format.learned else parts[CLIP]
        if log_clip is not None and self.has_groups:
            counts = self._scale_counts(layout.transposed)
            log_clip = log_clip[: math.prod(counts)].view(counts)
        can_be_refined = not layout.kind.startswith("conv_transpose")
        is_refined = can_be_refined and weights[REFINED + layout.transposed] > 0
        return Fit(log_clip, parts[CORRECTION], is_refined)

    def reset(self) -> None:
        for tensor in (self.fitted, *self.parameters()):
            tensor.detach().zero_()
        self.clear_offsets()
        self.set_smoothing(None)

    def set_log_clip(self, values: Tensor) -> None:
        """Takes one value for each row, or (rows, groups) of them."""
        if self.has_groups and values.dim() == 1:
            counts = self._scale_counts(transposed=len(values) not in (1, self.shape[0]))
            values = values[:, None].expand(counts)
        self._set_flat_clips(values.flatten())

    def _set_flat_clips(self, values: Tensor) -> None:
        if self.log_clip is None:
            self._set(CLIP, self.fitted[HEAD + self.rows :], values)
        else:
            self.log_clip.detach()[: len(values)] = values

    def set_correction(self, values: Tensor) -> None:
        self._set(CORRECTION, self.fitted[HEAD : HEAD + self.rows], values)

    def set_offsets(self, offsets: Tensor, layout: Layout) -> None:
        self.clear_offsets()
        self._set(REFINED + layout.transposed, self.offsets, offsets.flatten())
        self.offsets[-1] = offsets.any()

    def take_roundings(self, other: "WeightQuantizer") -> None:
        """Copy the clips and offsets of one with the same weight and codes. Corrections stay."""
        if other is self:
            return
        if other.log_clip is None:
            clips = other.fitted[HEAD + other.rows :] / other.fitted[CLIP].clamp_min(LEAST_WEIGHT)
        else:
            clips = other.log_clip.detach()
        self._set_flat_clips(clips)
        self.clear_offsets()
        self.fitted[REFINED:HEAD] = other.fitted[REFINED:HEAD]
        if other.offsets.count_nonzero():
            self.offsets.copy_(other.offsets)

    def scale_rows(self, factor: Tensor) -> None:
        """Follow a weight whose rows have been multiplied, as by merging a BatchNorm into it."""
        self.fitted[HEAD : HEAD + len(factor)].mul_(factor)
        self.offsets[:-1].view(len(factor), -1).mul_(factor.sign()[:, None])

    def clear_offsets(self) -> None:
        self.fitted[REFINED:HEAD] = 0
        if not self.offsets.is_cpu or self.offsets.count_nonzero():  # see untouched_zeros
            self.offsets.zero_()

    def _set(self, weight: int, destination: Tensor, values: Tensor) -> None:
        destination.zero_()[: len(values)] = values
        self.fitted[weight] = values.any()

    def qparams(self, rows: Tensor, layout: Layout, fit: Fit) -> QParams:
        codes = self.format.depthwise_codes if layout.is_depthwise(rows) else self.format.codes
        low, high = affine.extremes(rows, codes.block)
        if not low.dim():
            low, high = low[None], high[None]
        if not codes.symmetric:
            low, high = low.clamp_max(0), high.clamp_min(0)
        elif self.has_groups and codes.dtype.bits in _BITS_BY_SIDES:
            first, last = codes.limits
            low, high = low * (last / (_OVERHANG - first)), high * (last / (_OVERHANG + last))
        elif codes.dtype.bits in REACH:
            reach = affine.root_mean_squares(rows, codes.block) * REACH[codes.dtype.bits]
            low, high = torch.maximum(low, -reach), torch.minimum(high, reach)
        gain = None if fit.log_clip is None else fit.log_clip[: len(low)].exp()
        if gain is not None and gain.dim() == 1:
            gain = per_row(gain, low)
        return affine.choose_qparams(low, high, codes, gain)

    def steps(
        self,
        rows: Tensor,
        qparams: QParams,
        fit: Fit,
        factor: Tensor | None,
        in_place: bool = False,
    ) -> Tensor:
        """The multiple of the scale that each weight becomes. ``factor`` has been folded in."""
        codes = self.format.codes
        if qparams.scale.requires_grad:
            qparams = qparams._replace(scale=qparams.scale.detach())
        steps = affine.nearest_steps(rows.detach(), qparams, codes, in_place)
        is_refined = fit.is_refined is not False and self.fits(rows)
        if is_refined:
            offsets, weight = self.offsets[:-1].view(rows.shape), self.offsets[-1]
            offsets = (offsets / weight).nan_to_num_().round_()  # all zeros, if it has no weight
            sign = None if factor is None else per_row(factor.detach().sign(), rows)
            if isinstance(fit.is_refined, Tensor):
                sign = fit.is_refined if sign is None else sign * fit.is_refined
            steps = steps.add_(offsets) if sign is None else steps.addcmul_(offsets, sign)
        spans_all = codes.symmetric and codes.dtype.bits not in REACH and fit.log_clip is None
        if is_refined or not spans_all:
            affine.saturate_(steps, qparams, codes.block)
        return steps

    def fake_quantize(
        self, rows: Tensor, qparams: QParams, fit: Fit, factor: Tensor | None = None
    ) -> Tensor:
        steps, block = self.steps(rows, qparams, fit, factor), self.format.codes.block
        if self.format.learned and torch.is_grad_enabled():
            return affine.with_scale_gradient(rows, steps, qparams, block)
        scale = affine.spread(qparams.scale.detach(), rows, block)
        return StraightThrough.apply(rows, steps.mul_(scale))
