"""A pretrained SmolLM2-135M as one ONNX file, which reads a prompt and goes on from its cache.

It is calibrated on quotations from Debian's `fortunes` package, and scored on others. The file is
then run by ONNX Runtime and NumPy alone. With --short, a small random model reads this text.
"""

import functools
from typing import Any

import numpy
import torch
import torch.nn.functional as F
import transformers
from common.data import fortunes
from common.decoding import File, cache_argument, next_cache
from common.outcome import Outcome, options_of, show, size_of
from torch import Tensor

import fxquant

NAME, PROMPT, LENGTH = "HuggingFaceTB/SmolLM2-135M", "The best way to learn a language is", 64
# These layers' inputs have outliers that one 8-bit range cannot hold.
CONFIG = fxquant.Config(overrides={"*.down_proj": {"activation_bits": None}})


def step(file: File, ids: Any, cache: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The logits for some new tokens, and the cache with those tokens in it."""
    past = next(iter(cache.values())).shape[2]
    mask = numpy.ones((len(ids), past + ids.shape[1]), "int64")
    outputs = file({"input_ids": ids, "attention_mask": mask} | cache)
    return outputs["logits"], next_cache(outputs)


def continuation(file: File, prompt: Any, count: int) -> list[int]:
    ids, cache, tokens = prompt, file.empty_cache(1), []
    for _ in range(count):
        logits, cache = step(file, ids, cache)
        tokens.append((ids := logits[:, -1:].argmax(-1)).item())
    return tokens


def streamed(file: File, ids: Tensor) -> Tensor:
    """The logits of each token: a quarter of them at once, and then one at a time."""
    cache, parts = file.empty_cache(len(ids)), []
    for piece in numpy.split(ids.numpy(), range(LENGTH // 4, LENGTH), 1):
        logits, cache = step(file, piece, cache)
        parts.append(torch.from_numpy(logits))
    return torch.cat(parts, 1)


def perplexity(logits: Tensor, ids: Tensor) -> float:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).exp().item()


@torch.no_grad()
def main() -> None:
    options = options_of(__doc__)
    if options.short:
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            vocab_size=128, num_hidden_layers=1, initializer_range=0.1, **sizes
        )
        model, text = transformers.LlamaForCausalLM(config), __doc__ * 16
        encode, decode = (lambda text: list(text.encode())), (lambda ids: bytes(ids).decode())
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        text = "\n\n".join(" ".join(each.split()) for each in fortunes("wisdom")[:150])
        encode, decode = tokenizer.encode, tokenizer.decode
    rows = torch.tensor(encode(text)[: 32 * LENGTH]).view(-1, LENGTH)
    batches = [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in rows[::2].split(4)]
    prepared = fxquant.auto_prepare(model.eval(), config=CONFIG)
    fxquant.calibrate(prepared, batches)
    converted = fxquant.convert(prepared)

    # An example that passes a filled cache gives the file its inputs and outputs for one.
    cache = {cache_argument(model): transformers.DynamicCache()}
    model(rows[:2, :6], **cache)
    example = {"input_ids": rows[:2, 6:9], "attention_mask": torch.ones(2, 9).long()} | cache
    path = options.out / "language_model.onnx"
    fxquant.export(
        converted, path, example, dynamic_batch=True, dynamic_size=True, output_names="auto"
    )

    file, prompt, test = File(path), torch.tensor([encode(PROMPT)]), rows[1::2]
    print(repr(PROMPT + decode(continuation(file, prompt.numpy(), 24))))
    in_float = functools.partial(
        model.generate, prompt, min_new_tokens=8, max_new_tokens=8, pad_token_id=0
    )
    float_size = sum(weight.nbytes for weight in model.parameters())
    in_file = functools.partial(continuation, file, prompt.numpy(), 8)
    outcomes = {
        "float, in torch": Outcome(perplexity(model(test).logits, test), float_size, in_float),
        "int8": Outcome(perplexity(streamed(file, test), test), size_of(path), in_file),
    }
    show("perplexity", outcomes)


if __name__ == "__main__":
    main()
