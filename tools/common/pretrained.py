"""The benchmarks' pretrained models, each from one tensor to one, and their inputs."""

import torch
from torch import Tensor, nn

from common.data import fortunes

VISION = ("resnet18", "resnet18-uneven", "resnet50", "vit", "dinov2")
TRANSFORMERS = ("vit", "dinov2")
LANGUAGE_MODEL, WINDOW = "HuggingFaceTB/SmolLM2-135M", 256
# Settings are chosen on the topics "education" and "law", which are in neither list.
CALIBRATION_TOPICS = ("people", "science", "work", "literature")
SCORED_TOPICS = ("wisdom", "computers", "politics", "humorists")
_MEAN, _DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


class OneOutput(nn.Module):
    """A Hugging Face model that returns one of its outputs."""

    def __init__(self, model: nn.Module, field: str) -> None:
        super().__init__()
        self.model, self.field = model, field

    def forward(self, x: Tensor) -> Tensor:
        return getattr(self.model(x), self.field)


def vision_model(case: str) -> nn.Module:
    if case in TRANSFORMERS:
        import transformers

        if case == "dinov2":
            model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
            return OneOutput(model, "last_hidden_state").eval()
        name = "google/vit-base-patch16-224"
        model = transformers.ViTForImageClassification.from_pretrained(name)
        return OneOutput(model, "logits").eval()
    import timm

    model = timm.create_model(f"{case.partition('-')[0]}.a1_in1k", pretrained=True).eval()
    if case.endswith("-uneven"):
        _make_uneven(model)
    return model


@torch.no_grad()
def _make_uneven(resnet: nn.Module) -> None:
    """Every 32nd channel inside each block is 100 times as large. The function stays the same."""
    for block in (*resnet.layer1, *resnet.layer2, *resnet.layer3, *resnet.layer4):
        block.bn1.weight[::32] *= 100
        block.bn1.bias[::32] *= 100
        block.conv2.weight[:, ::32] /= 100


def normalized(case: str, photos: Tensor) -> Tensor:
    """uint8 images, as that model was trained to take them."""
    mean, deviation = (0.5, 0.5) if case == "vit" else (_MEAN, _DEVIATION)
    return ((photos / 255 - mean) / deviation).contiguous()


def language_model(layers: int | None = None) -> nn.Module:
    """From token ids to logits, with no cache. ``layers`` keeps only the first blocks."""
    import transformers

    options = {"num_hidden_layers": layers} if layers else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        LANGUAGE_MODEL, dtype=torch.float32, use_cache=False, **options
    )
    return OneOutput(model, "logits").eval()


def windows(topics: tuple[str, ...], count: int) -> Tensor:
    """``count`` rows of tokens from the start of Debian's `fortunes`, taking the topics in turn."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    each, rows = -(-count // len(topics)), []
    for topic in topics:
        text = "\n\n".join(" ".join(quotation.split()) for quotation in fortunes(topic))
        tokens = tokenizer.encode(text[: 10 * each * WINDOW], verbose=False)
        rows.append(torch.tensor(tokens[: each * WINDOW]).view(each, WINDOW))
    return torch.stack(rows, 1).flatten(0, 1)[:count]
