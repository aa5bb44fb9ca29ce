"""Tiny models, each written in a way that trips a naive quantization rewriter.

``build()`` returns a fresh, seeded model in train mode. ``inputs(v)`` returns the
positional arguments of variant 0, 1 or 2. Judge each output tensor on its own: some
faults only show in one of several outputs. A few traps leave eval outputs intact and
show only in train mode, in gradients or in module state; their ``trap`` says so.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

ModuleT = TypeVar("ModuleT", bound=type[nn.Module])


Inputs = Callable[[int], tuple]


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], nn.Module]
    inputs: Inputs
    trap: str


CASES: list[Case] = []

# --- Inputs ---------------------------------------------------------------------------

BATCH = (4, 3, 5)
SIZE = ((8, 8), (12, 10), (9, 11))
LENGTH = (6, 9, 4)
WIDTH = 8
VOCAB = 600


def _generator(variant: int, stream: int = 0) -> torch.Generator:
    return torch.Generator().manual_seed(1000 + 10 * stream + variant)


def _noise(variant: int, *shape: int, stream: int = 0) -> Tensor:
    """Unit-variance uniform noise, so every variant spans the same range."""
    unit = torch.rand(BATCH[variant], *shape, generator=_generator(variant, stream))
    return (2 * unit - 1) * math.sqrt(3)


def image(v: int) -> tuple[Tensor]:
    return (_noise(v, 3, *SIZE[v]),)


def sequence(v: int) -> tuple[Tensor]:
    return (_noise(v, LENGTH[v], WIDTH),)


def square_sequence(v: int) -> tuple[Tensor]:
    return (_noise(v, WIDTH, WIDTH),)


def shifted_image(v: int) -> tuple[Tensor]:
    """Mean close to +1, -1 and 0 for the three variants."""
    return (0.5 * image(v)[0] + (1.0, -1.0, 0.0)[v],)


def image_and_optional_map(v: int) -> tuple[Tensor, ...]:
    extra = (_noise(v, 3, *SIZE[v], stream=1),) if v == 1 else ()
    return image(v) + extra


def image_dict(v: int) -> tuple[dict[str, Tensor]]:
    return ({"rgb": image(v)[0], "depth": _noise(v, 1, *SIZE[v], stream=1)},)


def token_ids(v: int) -> tuple[Tensor]:
    shape = (BATCH[v], LENGTH[v])
    return (torch.randint(VOCAB // 2, shape, generator=_generator(v)),)


def sequence_and_mask(v: int) -> tuple[Tensor, Tensor]:
    mask = torch.full((LENGTH[v], LENGTH[v]), -math.inf).triu(1)
    return sequence(v)[0], mask


# --- Registration ---------------------------------------------------------------------


def _settle_batch_norms(model: nn.Module, inputs: Inputs) -> None:
    """Give BatchNorms uneven affine values and statistics near the data's own."""
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d)
    norms = [m for m in model.modules() if isinstance(m, kinds)]
    if not norms:
        return
    model.eval()
    for bn in norms:
        if bn.affine:
            bn.weight.mul_(torch.empty_like(bn.weight).uniform_(0.6, 1.6))
            bn.weight[1].neg_()
            bn.bias.uniform_(-0.4, 0.8)
        bn.train()
        bn.momentum = None
    for variant in range(3):
        model(*inputs(variant))
    for bn in norms:
        bn.momentum = 0.1
        if bn.track_running_stats:
            bn.running_mean.add_(torch.empty(bn.num_features).uniform_(-0.15, 0.15))
            bn.running_var.mul_(torch.empty(bn.num_features).uniform_(0.8, 1.3))


def _build(cls: type[nn.Module], inputs: Inputs) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = cls()
        with torch.no_grad():
            _settle_batch_norms(model, inputs)
    return model.train()


def case(inputs: Inputs, trap: str) -> Callable[[ModuleT], ModuleT]:
    """Register a model class under the snake_case form of its name."""

    def register(cls: ModuleT) -> ModuleT:
        name = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()
        CASES.append(Case(name, partial(_build, cls, inputs), inputs, trap))
        return cls

    return register


def conv(cin: int = WIDTH, cout: int = WIDTH) -> nn.Conv2d:
    return nn.Conv2d(cin, cout, 3, padding=1)


def linear(cin: int = WIDTH, cout: int = WIDTH) -> nn.Linear:
    return nn.Linear(cin, cout)


class ConvNet(nn.Module):
    """Supplies a stem and a head to put the interesting part between."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = conv(3)
        self.head = conv(cout=4)


class ConvNormNet(ConvNet):
    """Stem, norm, ReLU, head; subclasses swap the stem or the norm."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(WIDTH)
        self.act = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.act(self.norm(self.stem(x))))


# --- Python that symbolic tracing cannot follow ---------------------------------------


@case(shifted_image, "A trace keeps one of three branches chosen by a tensor's value.")
class DataBranch(ConvNet):
    def __init__(self) -> None:
        super().__init__()
        self.bright = conv(3)
        self.dark = conv(3)

    def forward(self, x: Tensor) -> Tensor:
        level = x.mean()
        if level > 0.5:
            y = self.bright(x)
        elif level < -0.5:
            y = self.dark(x)
        else:
            y = self.stem(x)
        return self.head(F.relu(y))


@case(image, "An assert and a resize needed only for odd sizes both test a shape.")
class ShapeBranch(ConvNet):
    def forward(self, x: Tensor) -> Tensor:
        assert x.dim() == 4, "expected a batch of images"
        skip = F.relu(self.stem(x))
        up = F.interpolate(F.max_pool2d(skip, 2), scale_factor=2.0)
        if up.shape[-2:] != skip.shape[-2:]:
            up = F.interpolate(up, size=skip.shape[-2:])
        return self.head(up + skip)


@case(image, "len(), int() and star-unpacking of shapes fail or freeze the size.")
class LenAndStarShape(ConvNet):
    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.stem(x))
        y = y[..., : int(y.shape[-1] * 0.75)]
        y = y.reshape(len(y), 2, -1, *y.shape[2:]).transpose(1, 2).flatten(1, 2)
        return self.head(y)


@case(sequence, "Iterating over a tensor fails, or is unrolled for a single length.")
class LoopOverFrames(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.read = linear()
        self.carry = linear()

    def forward(self, x: Tensor) -> Tensor:
        state = torch.zeros(x.size(0), WIDTH, device=x.device)
        states = []
        for frame in x.unbind(1):
            state = torch.tanh(self.read(frame) + self.carry(state))
            states.append(state)
        return torch.stack(states, dim=1)


class _AutoPadConv(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        pads = []
        for axis in (1, 0):
            size, stride = x.shape[2 + axis], self.stride[axis]
            covered = (math.ceil(size / stride) - 1) * stride + self.kernel_size[axis]
            total = max(covered - size, 0)
            pads += [total // 2, total - total // 2]
        return super().forward(F.pad(x, pads))


@case(image, "A Conv2d subclass pads in its own forward, which a module swap drops.")
class ConvSubclass(ConvNormNet):
    def __init__(self) -> None:
        super().__init__()
        self.stem = _AutoPadConv(3, WIDTH, 3, stride=2)


@case(image_and_optional_map, "A proxy is never None, so one arm of the test is lost.")
class OptionalArgument(ConvNet):
    def __init__(self) -> None:
        super().__init__()
        self.guide = conv(3)

    def forward(self, x: Tensor, hint: Tensor | None = None) -> Tensor:
        y = self.stem(x)
        if hint is not None:
            y = y + self.guide(hint)
        return self.head(F.relu(y))


class Taps(NamedTuple):
    rgb: Tensor
    depth: Tensor


@dataclass
class Prediction:
    logits: Tensor
    taps: Taps
    extras: dict[str, Tensor]
    loss: Tensor | None = None


@case(image_dict, "Dict inputs and dataclass or namedtuple outputs lose their types.")
class StructuredIo(ConvNet):
    def __init__(self) -> None:
        super().__init__()
        self.depth = conv(1)

    def forward(self, batch: dict[str, Tensor]) -> Prediction:
        taps = Taps(self.stem(batch["rgb"]), self.depth(batch["depth"]))
        mixed = F.relu(taps.rgb + taps.depth)
        return Prediction(self.head(mixed), taps, {"mixed": mixed})


@case(image, "predict(), class_names and an unused layer vanish from the new module.")
class CustomMethod(ConvNet):
    def __init__(self) -> None:
        super().__init__()
        self.class_names = ["sky", "road", "tree", "wall"]
        self.projector = linear()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(F.relu(self.stem(x)))

    def predict(self, x: Tensor) -> list[str]:
        return [self.class_names[i] for i in self(x).mean((2, 3)).argmax(1)]


@case(image, "A ramp cached per width and device is baked in, or left as a proxy.")
class CachedGrid(ConvNet):
    def __init__(self) -> None:
        super().__init__()
        self.ramp: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        if self.ramp is None or self.ramp.shape[0] != width:
            device = next(self.parameters()).device
            self.ramp = torch.arange(width, device=device) / width
        return self.head(F.relu(self.stem(x) + self.ramp))


# --- Modes, state and gradients -------------------------------------------------------


@case(image, "self.training is read once, so eval keeps the training-time output.")
class TrainingBranch(ConvNet):
    def forward(self, x: Tensor) -> Tensor:
        logits = self.head(F.relu(self.stem(x)))
        return logits if self.training else logits.softmax(dim=1)


@case(image, "F.dropout's training flag becomes a constant in the graph.")
class FunctionalDropout(ConvNet):
    def forward(self, x: Tensor) -> Tensor:
        return self.head(F.dropout(F.relu(self.stem(x)), 0.3, self.training))


@case(image, "Buffer updates in train mode run once while tracing, or also in eval.")
class BufferMutation(ConvNet):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centre", torch.full((WIDTH, 1, 1), -0.5))
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def forward(self, x: Tensor) -> Tensor:
        y = self.stem(x)
        if self.training:
            self.steps += 1
            self.centre.lerp_(y.detach().mean((0, 2, 3))[:, None, None], 0.1)
        return self.head(F.relu(y - self.centre))


@case(image, "Tracing drops no_grad, so gradients reach the frozen stem.")
class NoGradBlock(ConvNet):
    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            y = F.relu(self.stem(x))
        return self.head(y)


@case(image, "Checkpointing is dropped, or its rerun in backward moves the observers.")
class CheckpointedBlock(ConvNet):
    def __init__(self) -> None:
        super().__init__()
        self.block = nn.Sequential(conv(), nn.ReLU(), conv())

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.stem(x))
        return self.head(y + checkpoint(self.block, y, use_reentrant=False))


# --- Mutation and aliasing ------------------------------------------------------------


@case(image, "Assignment to a slice is untraceable, or is removed as dead code.")
class SliceAssignment(ConvNet):
    def forward(self, x: Tensor) -> Tensor:
        y = self.head(F.relu(self.stem(x)))
        y[:, :2] = y[:, :2].sigmoid()
        return y


@case(image, "+= is traced out of place, so an earlier alias misses the update.")
class InplaceAlias(ConvNet):
    def __init__(self) -> None:
        super().__init__()
        self.side = conv(3)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y = self.stem(x)
        flat = y.flatten(2)
        y += self.side(x)
        return self.head(y), flat


@case(sequence, "A fresh zeros tensor becomes a constant that grows with every call.")
class ConstantAccumulator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.experts = nn.ModuleList([linear(), linear()])

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        load = torch.zeros(WIDTH)
        for expert in self.experts:
            x = expert(x)
            load.add_(x.detach().abs().mean((0, 1)))
        return x, load


# --- Hooks and weights that are not plain parameters ----------------------------------


def _halve_input(_module: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    return (0.5 * args[0],)


def _flip_output(_module: nn.Module, _args: tuple[Tensor], out: Tensor) -> Tensor:
    return out.flip(1)


@case(image, "Hooks on the root and on a fused conv are dropped or moved.")
class ForwardHooks(ConvNormNet):
    def __init__(self) -> None:
        super().__init__()
        self.register_forward_pre_hook(_halve_input)
        self.stem.register_forward_hook(_flip_output)


@case(image, "A pruned weight is rebuilt by a hook and makes copy.deepcopy raise.")
class PrunedConv(ConvNet):
    def __init__(self) -> None:
        super().__init__()
        prune.l1_unstructured(self.stem, "weight", amount=0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(F.relu(self.stem(x)))


@case(image, "Folding into a weight two convs share corrupts one or unties them.")
class TiedWeights(ConvNormNet):
    def __init__(self) -> None:
        super().__init__()
        self.twin = nn.Conv2d(3, WIDTH, 3, padding=2, dilation=2)
        self.twin.weight = self.stem.weight

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.act(self.norm(self.stem(x))) + self.twin(x))


@case(sequence, "A layer's weight is also read directly, after the layer is swapped.")
class DirectWeightAccess(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode = linear(cout=16)

    def forward(self, x: Tensor) -> Tensor:
        code = F.relu(self.encode(x))
        return F.linear(input=code, weight=self.encode.weight.t())


# --- Fusion ---------------------------------------------------------------------------


@case(image, "Folding BatchNorm also changes the conv output's second consumer.")
class ConvFeedsBnAndSkip(ConvNormNet):
    def forward(self, x: Tensor) -> Tensor:
        y = self.stem(x)
        return self.head(self.act(self.norm(y)) + y)


@case(image, "One conv is called with and without a ReLU, on very different ranges.")
class ModuleCalledTwice(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.shared = conv(3)
        self.act = nn.ReLU()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.act(self.shared(x * 40.0)), self.shared(x)


@case(image, "The fold reads a scale and shift that affine=False does not have.")
class BnNoAffine(ConvNormNet):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(WIDTH, affine=False)


@case(image, "A BatchNorm without running statistics cannot be folded at all.")
class BnBatchStats(ConvNormNet):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(WIDTH, track_running_stats=False)


@case(image, "Dividing the conv output by the folded scale gives NaN for zero gamma.")
class BnZeroGamma(ConvNormNet):
    def __init__(self) -> None:
        super().__init__()
        nn.init.zeros_(self.norm.weight[::3])


@case(square_sequence, "BatchNorm1d acts on tokens, not on the Linear's features.")
class LinearBnTokenAxis(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = linear()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.head = linear()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(F.relu(self.norm(self.project(x))))


@case(image, "A grouped transposed conv's output channels span two weight axes.")
class GroupedDeconvBn(ConvNormNet):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.ConvTranspose2d(WIDTH, WIDTH, 4, stride=2, padding=1, groups=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.act(self.norm(self.up(self.stem(x)))))


@case(image, "padding='same' is a string, and is asymmetric for an even kernel.")
class SamePadding(ConvNormNet):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, WIDTH, (3, 4), padding="same")


# --- Arithmetic that only looks quantizable -------------------------------------------


@case(image, "+ and * on sizes are taken for tensor operations and observed.")
class ShapeArithmetic(ConvNet):
    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.stem(x))
        y = F.interpolate(y, size=(y.size(2) * 2, y.size(3) + x.size(3)))
        y = self.head(y)
        return y.reshape(y.shape[:2] + (y.size(2) * y.size(3),))


@case(token_ids, "A sum of integer index tensors is quantized or cast to float.")
class IntegerIndices(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.head = linear()

    def forward(self, ids: Tensor) -> Tensor:
        positions = torch.ones_like(ids).cumsum(1)
        return self.head(self.embed(ids + positions * 2))


@case(sequence_and_mask, "Observing scores plus a -inf mask ruins the scale.")
class AdditiveMask(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = linear(cout=3 * WIDTH)
        self.head = linear()

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = q @ k.transpose(1, 2) * WIDTH**-0.5 + mask
        return self.head(scores.softmax(dim=-1) @ v)


@case(image, "One scale for a final cat of pixels and probabilities erases the latter.")
class CatMixedRanges(ConvNet):
    def __init__(self) -> None:
        super().__init__()
        self.classify = conv(cout=2)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y = F.relu(self.stem(x))
        boxes = self.head(y).sigmoid() * 640.0
        table = torch.cat([boxes, self.classify(y).sigmoid()], dim=1)
        return table[:, :4], table[:, 4:]


# --- Stock layers with unusual calling conventions ------------------------------------


@case(sequence, "An LSTM returns nested tuples, which an observer cannot take.")
class LstmTuple(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = linear()
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.head = linear()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y, (hidden, _) = self.lstm(self.project(x))
        return self.head(y), hidden[-1]


@case(sequence, "A stock encoder layer reads its Linears' weights behind their backs.")
class StockTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = linear()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0, batch_first=True)
        self.head = linear()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layer(self.project(x)))
