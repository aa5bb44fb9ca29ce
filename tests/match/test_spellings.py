"""A pattern's function call matches the module form of its op, and only with equal settings."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fxquant

# The call in a pattern, the module that it stands for, and one that it does not.
FORMS = {
    "max_pool": (lambda x: F.max_pool2d(x, 2), nn.MaxPool2d(2), nn.MaxPool2d(2, 1)),
    "pairs": (lambda x: torch.max_pool2d(x, [2, 2]), nn.MaxPool2d(2), nn.MaxPool2d((2, 1))),
    "avg_pool": (lambda x: F.avg_pool2d(x, 2), nn.AvgPool2d((2, 2)), nn.AvgPool2d(2, padding=1)),
    "adaptive_avg": (
        lambda x: F.adaptive_avg_pool2d(x, 2),
        nn.AdaptiveAvgPool2d((2, 2)),
        nn.AdaptiveAvgPool2d(3),
    ),
    "global_avg": (
        lambda x: F.adaptive_avg_pool2d(x, 1),
        nn.AdaptiveAvgPool2d((1, 1)),
        nn.AdaptiveMaxPool2d(1),
    ),
    "adaptive_max": (
        lambda x: F.adaptive_max_pool2d(x, 1),
        nn.AdaptiveMaxPool2d((1, 1)),
        nn.AdaptiveMaxPool2d(2),
    ),
    "lp_pool": (lambda x: F.lp_pool2d(x, 2, 2), nn.LPPool2d(2, 2, 2), nn.LPPool2d(3, 2)),
    "resize": (
        lambda x: F.interpolate(x, scale_factor=2),
        nn.Upsample(scale_factor=(2, 2)),
        nn.Upsample(scale_factor=3),
    ),
    "flatten": (lambda x: torch.flatten(x, 1), nn.Flatten(), nn.Flatten(2)),
    "log_softmax": (lambda x: x.log_softmax(1), nn.LogSoftmax(1), nn.LogSoftmax(2)),
    "softmax": (lambda x: x.softmax(1), nn.Softmax(1), nn.Softmax(2)),
    "shuffle": (
        lambda x: F.pixel_shuffle(x, upscale_factor=2),
        nn.PixelShuffle(2),
        nn.PixelShuffle(1),
    ),
    "elu": (lambda x: F.elu(x), nn.ELU(), nn.ELU(0.5)),
    "celu": (lambda x: torch.celu(x), nn.CELU(), nn.CELU(0.5)),
    "gelu": (lambda x: F.gelu(x), nn.GELU(), nn.GELU("tanh")),
    "softshrink": (lambda x: F.softshrink(x), nn.Softshrink(), nn.Softshrink(0.1)),
    "pad": (lambda x: F.pad(x, [1, 1, 1, 1]), nn.ZeroPad2d(1), nn.ConstantPad2d(1, 2.0)),
}


@pytest.mark.filterwarnings("ignore::fxquant.PatternWarning")
@pytest.mark.parametrize("name", FORMS)
def test_the_module_form_matches(name):
    function, same, other = FORMS[name]

    @fxquant.fusion
    def pattern(x: Tensor, conv: nn.Conv2d) -> Tensor:
        return function(conv(x))

    for layer, count in ((same, 1), (other, 0)):
        report = fxquant.inspect(nn.Sequential(nn.Conv2d(3, 4, 1), layer), patterns=[pattern])
        assert report.summary["fusions"].get("pattern", 0) == count
