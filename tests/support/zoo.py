"""Real architectures at small sizes, with random weights and fitted BatchNorm statistics."""

import torch
import torchvision
from common import networks
from torch import nn

BUILDERS = {
    "lite_segmenter": (networks.LiteSegmenter, (2, 3, 176, 176)),
    "tiny_yolo": (lambda: networks.TinyYolo(base=4), (2, 3, 64, 64)),
    "nested_u": (lambda: networks.NestedU(4, 8), (2, 3, 64, 64)),
    "lenet": (networks.LeNet, (2, 1, 28, 28)),
    "vit": (
        lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 32, 64, num_classes=10),
        (2, 3, 32, 32),
    ),
    "resnet18": (torchvision.models.resnet18, (2, 3, 64, 64)),
    "swin": (
        lambda: torchvision.models.SwinTransformer([4, 4], 16, [2], [2], [4, 4]),
        (2, 3, 32, 32),
    ),
}


@torch.no_grad()
def build(name):
    builder, shape = BUILDERS[name]
    model, x = builder(), torch.randn(shape)
    for key, parameter in model.named_parameters():
        if key.endswith("weight") and not parameter.any():
            parameter.normal_(0, 0.1)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = None
    for batch in (x, torch.randn(shape), torch.randn(shape)):
        model(batch)
    return model.eval(), x
