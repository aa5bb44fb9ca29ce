"""Torchvision's box functions in tensor ops.

Its own loop or branch on the number of boxes, which differs from image to image. These give the
same results for any number, also for none.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from onnxscript import FLOAT, INT64, script
from onnxscript import opset18 as op  # the exporter inlines functions of this set only
from torch import Tensor

from fxquant.backends.onnx.translation import Value


def detours() -> dict[Any, Callable[..., Any]]:
    """None unless the model's code has imported torchvision."""
    if (vision := sys.modules.get("torchvision")) is None:
        return {}
    heads = vision.models.detection.roi_heads
    return {
        vision.ops.batched_nms: _batched_nms,
        vision.ops.MultiScaleRoIAlign.forward: _multi_scale_roi_align,
        vision.models.detection.rpn.det_utils.BoxCoder.decode: _decode,
        heads.paste_masks_in_image: _paste_masks,
        heads.heatmaps_to_keypoints: _keypoints,
    }


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Each class is moved to where its boxes cannot overlap another's."""
    coordinates = F.pad(boxes.flatten(), (0, 1))
    span = coordinates.max() - coordinates.min() + 1
    apart = boxes + (idxs.to(boxes.dtype) * span)[:, None]
    return torch.ops.torchvision.nms(apart, scores, iou_threshold)


def _decode(self: Any, rel_codes: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    joined = torch.cat(list(boxes))
    if rel_codes.dim() != 2:
        rel_codes = rel_codes.reshape(joined.shape[0], -1)
    return self.decode_single(rel_codes, joined).unflatten(1, (rel_codes.shape[1] // 4, 4))


def _multi_scale_roi_align(
    self: Any, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]
) -> Tensor:
    vision = sys.modules["torchvision"]
    maps = [value for name, value in x.items() if name in self.featmap_names]
    scales, choose_levels = self.scales, self.map_levels
    if scales is None or choose_levels is None:  # the layer has not run yet
        height = max(shape[0] for shape in image_shapes)
        depths = [round(math.log2(height / each.shape[-2])) for each in maps]
        scales = [2.0**-depth for depth in depths]
        choose_levels = vision.ops.poolers.LevelMapper(
            depths[0], depths[-1], self.canonical_scale, self.canonical_level
        )
    regions = torch.cat([F.pad(each, (1, 0), value=index) for index, each in enumerate(boxes)])

    def pooled(level: int, chosen: Tensor) -> Tensor:
        options = self.output_size, scales[level], self.sampling_ratio
        return vision.ops.roi_align(maps[level], chosen, *options)

    if len(maps) == 1:
        return pooled(0, regions)
    levels = choose_levels(boxes)
    result = maps[0].new_zeros(regions.shape[0], maps[0].shape[1], *self.output_size)
    for level in range(len(maps)):
        (rows,) = torch.where(levels == level)
        result = result.index_put((rows,), pooled(level, regions[rows]))
    return result


def _paste_masks(
    masks: Tensor, boxes: Tensor, img_shape: tuple[int, int], padding: int = 1
) -> Tensor:
    """Bilinear resizing is a product with one matrix for the rows and one for the columns."""
    heads = sys.modules["torchvision"].models.detection.roi_heads
    masks, scale = heads.expand_masks(masks, padding)
    left, top, right, bottom = heads.expand_boxes(boxes, scale).long().unbind(1)

    def weights(first: Tensor, last: Tensor, pixels: int, cells: int) -> Tensor:
        offsets, length = torch.arange(pixels) - first[:, None], (last - first + 1)[:, None]
        places = ((offsets + 0.5) * (cells / length.clamp(min=1)) - 0.5).clamp(0, cells - 1)
        shares = (1 - (places[..., None] - torch.arange(cells)).abs()).relu()
        return (shares * ((offsets >= 0) & (offsets < length))[..., None]).to(masks.dtype)

    rows = weights(top, bottom, img_shape[0], masks.shape[2])
    columns = weights(left, right, img_shape[1], masks.shape[3])
    return torch.bmm(torch.bmm(rows, masks[:, 0]), columns.mT)[:, None]


def _keypoints(maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
    extents = (rois[:, 2:] - rois[:, :2]).clamp(min=1)
    pixels = extents.ceil()
    scores, places = _resized_peaks(maps.float(), pixels.flip(1).long())
    widths = pixels[:, :1].long()
    points = torch.stack((places % widths, places // widths), 2) + 0.5
    points = points * (extents / pixels)[:, None] + rois[:, None, :2]
    return F.pad(points.float(), (0, 1), value=1), scores  # each counts as visible


@torch.library.custom_op("fxquant::resized_peaks", mutates_args=())
def _resized_peaks(maps: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The largest value of each map and its flat index, once each row is resized to its size."""
    raise NotImplementedError("It stands only in graphs on their way to ONNX.")


@_resized_peaks.register_fake
def _shapes(maps: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    return maps.new_empty(maps.shape[:2]), sizes.new_empty(maps.shape[:2])


@script(default_opset=op)
def _peaks_in_a_loop(maps: FLOAT, sizes: INT64) -> tuple[FLOAT, INT64]:
    """Resizing all rows to the largest size at once would take gigabytes."""
    scores = op.ConstantOfShape(op.Shape(maps, end=2) * [0, 1])
    places = op.Cast(scores, to=7)
    count = op.Squeeze(op.Shape(maps, end=1))
    for row in range(count):
        own = op.Unsqueeze(op.Gather(maps, row), [0])
        size = op.Concat(op.Shape(own, end=2), op.Gather(sizes, row), axis=0)
        flat = op.Reshape(op.Resize(own, None, None, size, mode="cubic"), [0, 0, -1])
        scores = op.Concat(scores, op.ReduceMax(flat, [2], keepdims=0), axis=0)
        places = op.Concat(places, op.ArgMax(flat, axis=2, keepdims=0), axis=0)
    return scores, places


def _translated(maps: Value, sizes: Value) -> tuple[Value, Value]:
    return _peaks_in_a_loop(maps, sizes)


TABLE = {torch.ops.fxquant.resized_peaks.default: _translated}
