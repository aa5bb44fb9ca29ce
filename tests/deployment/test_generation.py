"""Hugging Face models that generate on the runtime, with their caches."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers
from support.checks import sqnr

import fxquant

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.AccuracyWarning")
IDS = torch.randint(4, 99, (3, 9), generator=torch.Generator().manual_seed(0))
OPTIONS = {"min_new_tokens": 4, "max_new_tokens": 4, "pad_token_id": 0, "do_sample": False}


def converted(model, example):
    prepared = fxquant.auto_prepare(model.eval(), example)
    fxquant.calibrate(prepared, [example])
    return fxquant.convert(prepared)


def generated_on_the_runtime(lowered, monkeypatch):
    """At another batch and length than the first call's, with no new session and no torch layer."""
    lowered.generate(IDS[:1, :3], **OPTIONS)
    with monkeypatch.context() as patch:
        patch.setattr(onnxruntime.InferenceSession, "__init__", None)
        patch.setattr(F, "linear", None)
        made = lowered.generate(
            IDS[:2, :6], output_logits=True, return_dict_in_generate=True, **OPTIONS
        )
    return made.sequences, torch.stack(made.logits, 1)


def test_a_decoder_generates_with_its_cache(monkeypatch):
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    config = transformers.GPT2Config(vocab_size=100, bos_token_id=1, eos_token_id=2, **sizes)
    model = converted(transformers.GPT2LMHeadModel(config), {"input_ids": IDS})
    tokens, logits = generated_on_the_runtime(fxquant.lower(model, IDS), monkeypatch)
    assert sqnr(model(tokens[:, :-1]).logits[:, 5:], logits) > 20


@pytest.mark.skipif(
    transformers.__version__.startswith("5.6."), reason="its T5 takes another path in an export"
)
def test_an_encoder_and_a_decoder_do_too(monkeypatch):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=100, decoder_start_token_id=0, **sizes)
    example = {"input_ids": IDS, "decoder_input_ids": IDS[:, :5]}
    model = converted(transformers.T5ForConditionalGeneration(config), example)
    tokens, logits = generated_on_the_runtime(fxquant.lower(model, example), monkeypatch)
    assert sqnr(model(IDS[:2, :6], decoder_input_ids=tokens[:, :-1]).logits, logits) > 20
