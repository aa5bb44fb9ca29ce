"""Each claim of each target's table, and a model that puts it to the test."""

import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant.spec import targets
from support.checks import Net

WIDTH = 8
FUNCTIONS = {
    "relu": F.relu,
    "clamp": F.relu6,
    "leaky_relu": F.leaky_relu,
    "sigmoid": torch.sigmoid,
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "silu": F.silu,
    "global_avg_pool": lambda x: F.adaptive_avg_pool2d(x, 1),
    "avg_pool": lambda x: F.avg_pool2d(x, 3, 2),
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "interpolate": lambda x: F.interpolate(x, scale_factor=2.0),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"),
    "pad": lambda x: F.pad(x, (1, 2, 0, 1)),
}
PAIRS = {
    "add": torch.add,
    "mul": torch.mul,
    "matmul": torch.matmul,
    "cat": lambda a, b: torch.cat([a[:, :4], b[:, 4:]], 1),
}


def claims():
    for target in map(fxquant.Target.named, targets.builtin_names()):
        for kind, entry in target.ops.items():
            is_variant = target.name == "onnxruntime_vnni" and not kind.startswith(
                ("conv", "linear")
            )
            if entry.support != "float" and kind != "embedding" and not is_variant:
                yield from ((target.name, kind, after) for after in ("", *entry.after))
            if "bilinear" in entry.requires.get("mode", ()):
                yield target.name, "bilinear", ""


def copier(gain=1.0, width=WIDTH):
    """A convolution that only scales, so that an op's own error shows undisturbed."""
    conv = nn.Conv2d(width, width, 1, bias=False)
    conv.weight.data = gain * torch.eye(width).view(width, width, 1, 1)
    return conv


def model_of(kind, after):
    def finish(y, x):
        for name in filter(None, after.split("+")):
            y = y + x if name == "add" else FUNCTIONS[name](y)
        return y

    if kind == "linear":
        return Net(lambda m, x: finish(m.op(x), x), op=nn.Linear(WIDTH, WIDTH)), (32, WIDTH)
    if kind.startswith("conv"):
        rank, is_transposed = int(kind[-2]), "transpose" in kind
        layer = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")(
            WIDTH, WIDTH, 3, 1 + is_transposed, 1
        )
        return Net(lambda m, x: finish(m.op(x), x), op=layer), (2, WIDTH, *[6] * rank)

    def body(m, x):
        y = m.first(x)
        if kind in PAIRS:
            y = PAIRS[kind](y, m.second(x))
        else:  # on its own, a ReLU would join the convolution
            y = FUNCTIONS[kind](y.transpose(2, 3) if kind == "relu" else y)
        return m.last(finish(y, x))

    layers = {"first": copier(1.0), "second": copier(0.6), "last": copier(1.0)}
    layers["second"].weight.data = layers["second"].weight.data.flip(0)
    return Net(body, **layers), (2, WIDTH, 6, 6)
