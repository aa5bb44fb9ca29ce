"""More models of the kinds in traps.py. Importing this adds them to its CASES."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from torchvision.ops import FrozenBatchNorm2d, StochasticDepth

from support.traps import (
    WIDTH,
    ConvNet,
    ConvNormNet,
    case,
    conv,
    image,
    linear,
    sequence,
    token_ids,
)


def image_and_flag(v):
    return (*image(v), v == 1)


def image_or_list(v):
    return ([*image(v)],) if v == 1 else image(v)


def image_and_none(v):
    return (*image(v), None if v == 1 else image(v)[0].flip(0))


@case(image_and_flag, "A flag picks the head.")
class FlagArgument(ConvNormNet):
    def __init__(self):
        super().__init__()
        self.other = conv(cout=4)

    def forward(self, x, use_other=False, **kwargs):
        y = self.act(self.norm(self.stem(x)))
        return self.other(y + y) if use_other else self.head(y)


@case(image_or_list, "A proxy is never a list.")
class IsInstance(ConvNet):
    def forward(self, x):
        if isinstance(x, list):
            x = -x[0]
        return self.head(F.relu(self.stem(x)))


@case(image_and_none, "A required argument may be None.")
class RequiredNone(ConvNet):
    def forward(self, x, other):
        return self.head(self.stem(x if other is None else x - other))


class _MaybeNone(nn.Module):
    def forward(self, x):
        return x.mean() if len(x) % 2 else None


@case(image, "The result of a Python child is tested against None.")
class ChildReturnsNone(ConvNet):
    def __init__(self):
        super().__init__()
        self.maybe = _MaybeNone()

    def forward(self, x):
        shift = self.maybe(x)
        return self.head(self.stem(x if shift is None else x + 1 + shift))


class _Appender(nn.Module):
    def forward(self, maps):
        if maps[0].mean() < 100:
            maps.append(maps[0] * 2)


@case(image, "A Python child appends to the caller's list.")
class ChildMutatesList(ConvNet):
    def __init__(self):
        super().__init__()
        self.appender = _Appender()

    def forward(self, x):
        maps = [self.stem(x)]
        self.appender(maps)
        return self.head(maps[-1])


@case(image, "A hook leaves a result in an attribute that the forward then reads.")
class HookSetsAttribute(ConvNet):
    def __init__(self):
        super().__init__()
        self.tap = None
        self.stem.register_forward_hook(self.keep)

    def keep(self, module, args, output):
        self.tap = output

    def forward(self, x):
        y = self.stem(x).tanh()
        return self.head(y if self.tap is None else y + self.tap)


@case(image, "A lambda has captured a layer of the original model.")
class CapturedLayer(ConvNet):
    def __init__(self):
        super().__init__()
        self.apply_stem = lambda x: F.relu(self.stem(x))

    def forward(self, x):
        return self.head(self.apply_stem(x))


@case(image, "Python calls the layers of a Sequential, and of a slice of it, one by one.")
class IteratedSequential(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(conv(3), nn.BatchNorm2d(WIDTH), nn.ReLU(), conv(), conv())

    def forward(self, x):
        for layer in self.layers[:4]:
            x = layer(x) if int(x.shape[0]) else x
        return self.layers[4:](x)


@case(image, "Python's own generator is drawn from once, while tracing.")
class LayerDrop(ConvNet):
    def forward(self, x):
        y = self.stem(x)
        if self.training:
            random.seed(torch.initial_seed())
            y = y * random.uniform(0.5, 1.5)
        return self.head(y)


class _ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


@case(image, "A custom backward vanishes from a trace.")
class CustomBackward(ConvNet):
    def forward(self, x):
        return self.head(_ReverseGradient.apply(self.stem(x)))


@case(image, "train() keeps the BatchNorm in eval mode, and sets a flag.")
class OverriddenTrain(ConvNormNet):
    gain = 1.0

    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()
        self.gain = 2.0 if mode else 1.0
        return self

    def forward(self, x):
        return super().forward(x) * self.gain


@case(image, "Stochastic depth is behind torch.fx.wrap, and is followed by +=.")
class DropPath(ConvNet):
    def __init__(self):
        super().__init__()
        self.branch, self.drop = conv(), StochasticDepth(0.3, "row")

    def forward(self, x):
        y = self.stem(x)
        z = self.drop(self.branch(y))
        z += y
        return self.head(z)


@case(image, "In-place calls whose results are unused, one of them through a view.")
class UnusedInplace(ConvNet):
    def forward(self, x):
        y = self.stem(x)
        y.add_(1.0)
        y[:, :2].mul_(3.0)
        size = y.size(1)
        doubled = size
        doubled += size
        return self.head(y) * (doubled / size) + (-2) ** y.new_ones(())


@case(image, "Every spelling of add, mul and cat, with alpha= and a broadcast.")
class Spellings(ConvNet):
    def __init__(self):
        super().__init__()
        self.side, self.join = conv(3), conv(3 * WIDTH)

    def forward(self, x):
        a, b = self.stem(x), self.side(x)
        parts = torch.add(a, other=b), a.mul(b.mean((2, 3), keepdim=True)), torch.add(a, b, alpha=2)
        return self.head(self.join(torch.concatenate(parts, axis=1)))


@case(image, "Weight norm and spectral norm compute the weight on each call.")
class Parametrized(ConvNormNet):
    def __init__(self):
        super().__init__()
        parametrizations.weight_norm(self.stem)
        parametrizations.spectral_norm(self.head)


class _StandardizedConv(nn.Conv2d):
    def forward(self, x):
        weight = self.weight - self.weight.mean((1, 2, 3), keepdim=True)
        return F.conv2d(x, weight.to(x.dtype), self.bias, padding=1)


@case(image, "A convolution computes its weight from its parameter.")
class StandardizedWeight(ConvNormNet):
    def __init__(self):
        super().__init__()
        self.stem = _StandardizedConv(3, WIDTH, 3)


class _NormWithActivation(nn.BatchNorm2d):
    def forward(self, x):
        return F.silu(super().forward(x))


@case(image, "A BatchNorm subclass has an activation of its own.")
class NormSubclass(ConvNormNet):
    def __init__(self):
        super().__init__()
        self.norm, self.act = _NormWithActivation(WIDTH), nn.Identity()


class _NormOfEachBatch(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, True, 0.0
        )


@case(image, "A BatchNorm has running statistics, and never uses them.")
class AlwaysBatchStatistics(ConvNormNet):
    def __init__(self):
        super().__init__()
        self.norm = _NormOfEachBatch(WIDTH)


@case(image, "An output is a view of a parameter, which requires a gradient even without one.")
class ReturnsParameterView(ConvNet):
    def __init__(self):
        super().__init__()
        self.spread = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return (y := self.head(self.stem(x))), self.spread.expand_as(y)


@case(image, "A frozen BatchNorm is in train mode, and must not act like it.")
class FrozenNorm(ConvNormNet):
    def __init__(self):
        super().__init__()
        self.norm = FrozenBatchNorm2d(WIDTH)
        self.norm.weight.uniform_(-2, 2)
        self.norm.running_mean.normal_(0, 0.2)


@case(image, "One conv feeds two different BatchNorms.")
class SharedConv(ConvNormNet):
    def __init__(self):
        super().__init__()
        self.second = nn.BatchNorm2d(WIDTH)

    def forward(self, x):
        return self.head(self.norm(self.stem(x)) + self.second(self.stem(x.flip(2))))


@case(image, "Each padding mode.")
class PaddingModes(nn.Sequential):
    def __init__(self):
        modes = ("reflect", "replicate", "circular")
        super().__init__(*(nn.Conv2d(3, 3, 3, padding=1, padding_mode=mode) for mode in modes))


@case(image, "It has been edited for eager mode.")
class EagerEdited(nn.Module):
    def __init__(self):
        from torch.ao import quantization
        from torch.ao.nn import intrinsic, quantized

        super().__init__()
        self.quant, self.dequant = quantization.QuantStub(), quantization.DeQuantStub()
        self.stem = intrinsic.ConvBnReLU2d(conv(3), nn.BatchNorm2d(WIDTH), nn.ReLU())
        self.body, self.skip = quantization.QuantWrapper(conv()), quantized.FloatFunctional()

    def forward(self, x):
        y = self.stem(self.quant(x))
        return self.dequant(self.skip.add_relu(self.skip.add(y, y), self.body(y)))


@case(sequence, "Bare parameters are weights in a forward that stays Python.")
class BareWeightsInPython(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel, self.table = (nn.Parameter(torch.randn(WIDTH, 12) / 3) for _ in range(2))
        self.fc = linear(12, 12)

    def forward(self, x):
        x = x[:, : int(x.shape[1] * 0.9)] @ self.kernel
        return F.linear(F.relu(x @ self.fc.weight.T + self.fc.bias), self.table)


@case(sequence, "Cross-attention slices its packed weight.")
class StockDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerDecoderLayer(WIDTH, 2, 16, dropout=0.0, batch_first=True)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return self.layer(x, self.gru(x)[0][:, 1:])


@case(token_ids, "The embedding is tied to the output layer.")
class TiedEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(600, WIDTH), nn.Linear(WIDTH, 600, bias=False)
        self.out.weight = self.embed.weight

    def forward(self, ids):
        return self.out(self.embed(ids).tanh())


@case(image, "A checkpointed function uses a weight directly, and runs again in backward.")
class CheckpointedFunction(ConvNet):
    def forward(self, x):
        def stem(x):
            return F.conv2d(x, self.stem.weight, self.stem.bias).relu()

        return self.head(checkpoint(stem, x, use_reentrant=False))


@case(image, "A tensor from a constructor that tracing cannot see is written to.")
class LegacyConstant(ConvNet):
    def forward(self, x):
        gain = torch.Tensor([1.0])
        gain += x.detach().abs().mean()
        return self.head(self.stem(x)) * gain


@case(image, "A proxy has another type than a tensor, and prints differently.")
class TypeTests(ConvNet):
    def forward(self, x):
        x = x if f"{x.device}" == "cpu" and type(y := x + 1) is type(x) else -y
        return self.head(self.stem(x))


def is_recent_torch():
    try:
        return not torch.compiler.is_compiling()
    except AttributeError:
        return False


@case(image, "A version check catches exceptions, and a shape check has branches before it raises.")
class GuardedChecks(ConvNet):
    def forward(self, x):
        height, width = x.shape[-2:]
        if is_recent_torch() and (height < 2 or width < 2):
            raise ValueError("too low" if height < 2 else "too narrow")
        return self.head(F.relu(self.stem(x)))


def halved_if_even(y):
    try:
        return y.unflatten(0, (2, -1)).flatten(0, 1) / 2
    except RuntimeError:
        return y


@case(image, "Whether an op raises depends on the input, and the model catches that.")
class CaughtError(ConvNet):
    def forward(self, x):
        return self.head(halved_if_even(F.relu(self.stem(x))))
