"""The networks of the five use cases, written with no thought for quantization."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def conv_bn(
    cin: int, cout: int, k: int, act: nn.Module, stride: int = 1, groups: int = 1, dilation: int = 1
) -> nn.Sequential:
    conv = nn.Conv2d(cin, cout, k, stride, dilation * (k // 2), dilation, groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(cout), act)


def resize_like(x: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(x, size=like.shape[2:], mode="bilinear", align_corners=False)


class SqueezeExcite(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.gate = nn.Sequential(
            nn.Linear(width, width // 4), nn.ReLU(), nn.Linear(width // 4, width), nn.Hardsigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        n, c, _, _ = x.size()
        return x * self.gate(self.pool(x).view(n, c)).view(n, c, 1, 1)


class InvertedResidual(nn.Module):
    def __init__(
        self, cin: int, mid: int, cout: int, k: int, stride: int, se: bool, act: type[nn.Module]
    ) -> None:
        super().__init__()
        self.expand = conv_bn(cin, mid, 1, act())
        self.depthwise = conv_bn(mid, mid, k, act(), stride, groups=mid)
        self.se = SqueezeExcite(mid) if se else None
        self.reduce = conv_bn(mid, cout, 1, nn.Identity())
        self.skip = stride == 1 and cin == cout

    def forward(self, x: Tensor) -> Tensor:
        y = self.depthwise(self.expand(x))
        if self.se is not None:
            y = self.se(y)
        y = self.reduce(y)
        return x + y if self.skip else y


class LiteSegmenter(nn.Module):
    """MobileNetV3-Small with a Lite R-ASPP head, for binary masks. Inputs of 176 px and up."""

    def __init__(self) -> None:
        super().__init__()
        blocks = [
            (16, 16, 16, 3, 2, True, nn.ReLU6),
            (16, 72, 24, 3, 2, False, nn.ReLU6),
            (24, 88, 24, 3, 1, False, nn.ReLU6),
            (24, 96, 40, 5, 2, True, nn.Hardswish),
            (40, 240, 40, 5, 1, True, nn.Hardswish),
            (40, 240, 40, 5, 1, True, nn.Hardswish),
            (40, 120, 48, 5, 1, True, nn.Hardswish),
        ]
        stem = conv_bn(3, 16, 3, nn.Hardswish(), stride=2)
        self.encoder = nn.ModuleList([stem, *(InvertedResidual(*b) for b in blocks)])
        self.features = conv_bn(48, 128, 1, nn.ReLU())
        self.gate = nn.Sequential(nn.AvgPool2d(11, 4), nn.Conv2d(48, 128, 1), nn.Sigmoid())
        self.coarse = nn.Conv2d(128, 1, 1)
        self.fine = nn.Conv2d(24, 1, 1)
        self.upsample = nn.UpsamplingBilinear2d(scale_factor=8)

    def forward(self, x: Tensor) -> Tensor:
        maps = []
        for layer in self.encoder:
            x = layer(x)
            maps.append(x)
        gated = self.features(x) * resize_like(self.gate(x), x)
        return self.upsample(self.coarse(resize_like(gated, maps[3])) + self.fine(maps[3]))


class DetectHead(nn.Module):
    """Raw maps in training; in inference also decoded boxes, on a grid cached by size."""

    def __init__(self, widths: tuple[int, ...], strides: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.strides, self.fields = strides, classes + 5
        self.convs = nn.ModuleList(nn.Conv2d(w, 3 * self.fields, 1) for w in widths)
        self.register_buffer("anchors", torch.linspace(10, 120, 6 * len(widths)).view(-1, 3, 2))
        self.grids = [torch.zeros(0) for _ in widths]

    def forward(self, maps: list[Tensor]) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        raw, boxes = [], []
        for i in range(len(maps)):
            y = self.convs[i](maps[i])
            n, _, h, w = y.shape
            y = y.view(n, 3, self.fields, h, w).permute(0, 1, 3, 4, 2).contiguous()
            raw.append(y)
            if not self.training:
                if self.grids[i].shape[:2] != y.shape[2:4]:
                    cols, rows = torch.meshgrid(torch.arange(w), torch.arange(h), indexing="xy")
                    self.grids[i] = torch.stack((cols, rows), 2).to(y)
                y = y.sigmoid()
                y[..., :2] = (y[..., :2] * 2 - 0.5 + self.grids[i]) * self.strides[i]
                y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * self.anchors[i].view(1, 3, 1, 1, 2)
                boxes.append(y.view(n, -1, self.fields))
        return raw if self.training else (torch.cat(boxes, 1), raw)


class TinyYolo(nn.Module):
    """Tiny YOLOv3."""

    def __init__(self, classes: int = 10, base: int = 16) -> None:
        super().__init__()

        def conv(cin: int, cout: int, k: int = 3) -> nn.Sequential:
            return conv_bn(cin, cout, k, nn.LeakyReLU(0.1, inplace=True))

        c = [base << i for i in range(7)]
        self.shallow = nn.Sequential(conv(3, c[0]))
        for i in range(4):
            self.shallow.extend([nn.MaxPool2d(2, 2), conv(c[i], c[i + 1])])
        self.deep = nn.Sequential(
            nn.MaxPool2d(2, 2),
            conv(c[4], c[5]),
            nn.ZeroPad2d((0, 1, 0, 1)),
            nn.MaxPool2d(2, 1),
            conv(c[5], c[6]),
            conv(c[6], c[4], 1),
        )
        self.large = conv(c[4], c[5])
        self.up = nn.Sequential(conv(c[4], c[3], 1), nn.Upsample(scale_factor=2, mode="nearest"))
        self.medium = conv(c[3] + c[4], c[4])
        self.head = DetectHead((c[4], c[5]), (16, 32), classes)

    def forward(self, x: Tensor) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        shallow = self.shallow(x)
        deep = self.deep(shallow)
        return self.head([self.medium(torch.cat([self.up(deep), shallow], 1)), self.large(deep)])


class ResidualU(nn.Module):
    """One U-shaped residual block; the dilated kind keeps its resolution."""

    def __init__(self, depth: int, cin: int, mid: int, cout: int, dilated: bool = False) -> None:
        super().__init__()

        def conv(a: int, b: int, dilation: int) -> nn.Sequential:
            return conv_bn(a, b, 3, nn.ReLU(inplace=True), dilation=dilation)

        rates = [2**i if dilated else 1 for i in range(depth - 1)]
        self.dilated = dilated
        self.entry = conv(cin, cout, 1)
        self.down = nn.ModuleList(conv(mid if i else cout, mid, r) for i, r in enumerate(rates))
        self.bottom = conv(mid, mid, 2 * rates[-1])
        self.up = nn.ModuleList(conv(2 * mid, mid if i else cout, r) for i, r in enumerate(rates))
        self.pool = nn.MaxPool2d(2, 2, ceil_mode=True)

    def forward(self, x: Tensor) -> Tensor:
        entry = x = self.entry(x)
        skips = []
        for i, down in enumerate(self.down):
            x = down(self.pool(x) if i and not self.dilated else x)
            skips.append(x)
        x = self.bottom(x)
        for i in reversed(range(len(skips))):
            if i < len(skips) - 1 and not self.dilated:
                x = resize_like(x, skips[i])
            x = self.up[i](torch.cat((x, skips[i]), 1))
        return x + entry


class NestedU(nn.Module):
    """The small U²-Net: seven saliency maps, the fused one first."""

    def __init__(
        self, mid: int = 16, width: int = 64, depths: tuple[int, ...] = (7, 6, 5, 4, 4, 4)
    ) -> None:
        super().__init__()
        shapes = [(depth, stage >= 4) for stage, depth in enumerate(depths)]
        self.encoder = nn.ModuleList(
            ResidualU(d, width if i else 3, mid, width, dil) for i, (d, dil) in enumerate(shapes)
        )
        self.decoder = nn.ModuleList(
            ResidualU(d, 2 * width, mid, width, dil) for d, dil in shapes[:-1]
        )
        self.sides = nn.ModuleList(nn.Conv2d(width, 1, 3, padding=1) for _ in shapes)
        self.fuse = nn.Conv2d(len(shapes), 1, 1)
        self.pool = nn.MaxPool2d(2, 2, ceil_mode=True)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        maps = []
        for i, stage in enumerate(self.encoder):
            x = stage(self.pool(x) if i else x)
            maps.append(x)
        for i in reversed(range(len(self.decoder))):
            maps[i] = self.decoder[i](torch.cat((resize_like(maps[i + 1], maps[i]), maps[i]), 1))
        sides = [side(m) for side, m in zip(self.sides, maps, strict=True)]
        sides[1:] = [resize_like(s, sides[0]) for s in sides[1:]]
        return tuple(torch.sigmoid(s) for s in (self.fuse(torch.cat(sides, 1)), *sides))


class LeNet(nn.Module):
    """LeNet for 28 px grey images, in the functional style of most tutorials."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(1, 20, 5), nn.BatchNorm2d(20)
        self.conv2, self.bn2 = nn.Conv2d(20, 50, 5), nn.BatchNorm2d(50)
        self.fc1, self.fc2 = nn.Linear(800, 500), nn.Linear(500, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 2)
        x = F.max_pool2d(F.relu(self.bn2(self.conv2(x))), 2)
        x = F.dropout(F.relu(self.fc1(x.view(x.size(0), -1))), 0.25, self.training)
        return F.log_softmax(self.fc2(x), dim=1)
