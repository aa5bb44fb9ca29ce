"""Torchvision's detectors in one file, for any number of boxes."""

import onnxruntime
import pytest
import torch
import torchvision
from support.checks import Net, sqnr
from torch import nn
from torchvision.models import detection
from torchvision.ops import MultiScaleRoIAlign, batched_nms

import fxquant

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.AccuracyWarning")


class Backbone(nn.Module):
    out_channels = 8

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = (
            nn.Conv2d(3, 8, 8, 8, bias=False),
            nn.Conv2d(8, 8, 2, 2, bias=False),
        )

    def forward(self, x):
        return {"0": (y := self.fine(x).relu()), "1": self.coarse(y).relu()}


def rcnn():
    """With all three heads. It finds nothing in a black image."""

    def pool():
        return MultiScaleRoIAlign(["0", "1"], 4, 2, canonical_scale=32)

    model = detection.MaskRCNN(
        Backbone(),
        min_size=48,
        max_size=64,
        image_mean=[0] * 3,
        image_std=[1] * 3,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16,), (40,)), ((1.0,),) * 2),
        box_roi_pool=pool(),
        box_head=detection.faster_rcnn.TwoMLPHead(128, 16),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 3),
        box_score_thresh=0.335,
        mask_roi_pool=pool(),
        mask_head=nn.Conv2d(8, 8, 1),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(8, 8, 3),
    )
    heads = model.roi_heads
    heads.keypoint_roi_pool, heads.keypoint_head = pool(), nn.Conv2d(8, 8, 1)
    heads.keypoint_predictor = detection.keypoint_rcnn.KeypointRCNNPredictor(8, 2)
    for layer in (heads.box_head.fc6, heads.box_head.fc7, heads.box_predictor.cls_score):
        nn.init.kaiming_normal_(layer.weight)
        nn.init.zeros_(layer.bias)
    return model.eval()


def run(file, *tensors):
    session = onnxruntime.InferenceSession(file)
    feed = {v.name: x.numpy() for v, x in zip(session.get_inputs(), tensors, strict=True)}
    names = [value.name.rpartition(".")[2] for value in session.get_outputs()]
    return dict(zip(names, map(torch.from_numpy, session.run(None, feed)), strict=True))


def test_boxes_masks_and_keypoints_are_right_for_any_number_of_detections(tmp_path):
    photos = torch.rand(3, 3, 40, 50)
    prepared = fxquant.auto_prepare(rcnn(), config=fxquant.Config(activation_bits=None))
    fxquant.calibrate(prepared, [photos], lambda net, batch: net(list(batch)))
    model = fxquant.convert(prepared)
    fxquant.export(model, tmp_path / "m.onnx", ([photos[0]],), output_names="auto")
    counts = []
    for photo in (photos[1], photos[2] / 2, photos[0] * 0):
        (wanted,), got = model([photo]), run(tmp_path / "m.onnx", photo)
        assert list(got) == list(wanted) and {"masks", "keypoints"} < set(got)
        torch.testing.assert_close(got, wanted, atol=2e-3, rtol=1e-3)
        counts.append(len(got["boxes"]))
    assert len(set(counts)) == 3 and counts[2] == 0


def suppressing(net, x):
    y = net.layer(x).sigmoid()
    boxes, scores = torch.cat((y[:, :2], y[:, :2] + 0.1), 1), y[:, 2]
    kept = x[:, 0] > 0
    return scores[kept][batched_nms(boxes[kept], scores[kept], (x[kept, 1] > 0).long(), 0.3)]


def converted(forward, x):
    prepared = fxquant.auto_prepare(Net(forward, layer=nn.Linear(8, 3)).eval(), x)
    fxquant.calibrate(prepared, [x])
    return fxquant.convert(prepared)


def test_nms_in_the_users_own_code_exports(tmp_path):
    model, code = converted(suppressing, x := torch.randn(64, 8)), batched_nms.__code__
    fxquant.export(model, tmp_path / "m.onnx", x)
    assert sqnr(model(-x), run(tmp_path / "m.onnx", -x)["output"]) > 40
    assert run(tmp_path / "m.onnx", -x.abs())["output"].shape == (0,)
    assert torchvision.ops.batched_nms.__code__ is code


def with_a_default(net, x):
    found = net.layer(x)[x[:, 0] > 0]
    return found if found.numel() else torch.ones(1, 3)


def test_any_other_branch_on_the_number_of_boxes_is_refused(tmp_path):
    line = with_a_default.__code__.co_firstlineno + 2
    model = converted(with_a_default, x := torch.randn(64, 8))
    with pytest.raises(fxquant.ExportError, match=f"test_detectors.py:{line}"):
        fxquant.export(model, tmp_path / "m.onnx", x)


@pytest.mark.filterwarnings("ignore:.*was not fully checked")
def test_equal_scores_may_come_in_another_order(tmp_path):
    def forward(net, x):
        return net.conv(x).flatten(1).sign().topk(300).indices

    prepared = fxquant.auto_prepare(Net(forward, conv=nn.Conv2d(3, 4, 1)))
    fxquant.calibrate(prepared, [x := torch.randn(1, 3, 16, 16)])
    fxquant.export(fxquant.convert(prepared), tmp_path / "m.onnx", x)
    assert (run(tmp_path / "m.onnx", x)["output"].diff() > 0).all()
