"""Pretrained models, run from their files at other shapes: check_pretrained.py PHOTOS [NAME ...]

PHOTOS is a folder or zip of photographs, as for bench_imagenet.py. Whisper listens to the program
espeak-ng, and texts come from Debian's `fortunes`. example_language_model.py has a decoder alone.
"""

import argparse
import io
import subprocess
import tempfile
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.nn.functional as F
import transformers
from common.data import fortunes, photographs
from common.decoding import File, cache_argument, next_cache
from torch import Tensor, nn

import fxquant

FREE: dict[str, Any] = {"dynamic_batch": True, "dynamic_size": True, "output_names": "auto"}
SENTENCES = (
    "The train leaves the station at seven in the morning.",
    "Please close the window before you go to bed.",
    "My brother works in a small shop near the river.",
    "We had soup and fresh bread for dinner.",
    "It is going to rain all day tomorrow.",
    "She found her keys under the kitchen table.",
)


def quantized(model: nn.Module, batches: list[Any], config: fxquant.Config | None = None) -> Any:
    prepared = fxquant.auto_prepare(model.eval(), config=config)
    fxquant.calibrate(prepared, batches)
    return fxquant.convert(prepared)


def compare(what: str, exact: Tensor, simulated: Tensor, from_file: Any) -> None:
    def sqnr(got: Tensor) -> float:
        assert got.shape == exact.shape
        return 20 * (exact.norm() / (got - exact).norm()).log10().item()

    print(
        f"{what}: SQNR against float is {sqnr(torch.from_numpy(from_file)):.1f} dB from the file, "
        f"and {sqnr(simulated):.1f} dB from the converted model",
        flush=True,
    )


def distilbert(folder: Path, _: Path) -> None:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(name), fortunes("people")

    def batch(start: int, count: int, length: int) -> dict[str, Tensor]:
        sizes = {"padding": "max_length", "truncation": True, "max_length": length}
        encoded = tokenizer(texts[start : start + count], return_tensors="pt", **sizes)
        return {key: encoded[key] for key in ("input_ids", "attention_mask")}

    converted = quantized(model, [batch(start, 8, 32) for start in range(0, 64, 8)])
    fxquant.export(converted, path := folder / "distilbert.onnx", batch(0, 2, 16), **FREE)
    for count, length in ((64, 48), (5, 9)):
        x = batch(100, count, length)
        outputs = model(**x).logits, converted(**x).logits, File(path)(x)["logits"]
        compare(f"DistilBERT, {count} texts of {length} tokens", *outputs)


def spoken(text: str) -> Any:
    with wave.open(io.BytesIO(subprocess.check_output(["espeak-ng", "--stdout", text]))) as sound:
        samples = numpy.frombuffer(sound.readframes(sound.getnframes()), "int16") / 2**15
        times = numpy.arange(0, len(samples), sound.getframerate() / 16000)
    return numpy.interp(times, numpy.arange(len(samples)), samples)


def whisper(folder: Path, _: Path) -> None:
    """Three files: the encoder, the first step, which makes the cache, and each later step."""
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    processor = transformers.WhisperProcessor.from_pretrained(name)
    processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")
    sounds = processor(list(map(spoken, SENTENCES)), sampling_rate=16000, return_tensors="pt")
    features = sounds.input_features
    ids = processor.tokenizer(list(SENTENCES), padding=True, return_tensors="pt").input_ids
    batches = [{"input_features": features[[i]], "decoder_input_ids": ids[[i]]} for i in range(3)]
    # These layers' inputs have outliers that one 8-bit range cannot hold.
    config = fxquant.Config(overrides={"*.fc2": {"activation_bits": None}})
    converted = quantized(model, batches, config)

    paths = [folder / f"whisper_{part}.onnx" for part in ("encoder", "first", "later")]
    encoder = converted.get_encoder()
    fxquant.export(encoder, paths[0], features[:1], dynamic_batch=True, output_names="auto")
    heard = {"encoder_outputs": (encoder(features[:1]).last_hidden_state,)}
    cache = transformers.EncoderDecoderCache(*(transformers.DynamicCache() for _ in range(2)))
    first = heard | {"decoder_input_ids": ids[:1, :4], cache_argument(model): cache}
    fxquant.export(converted, paths[1], first, **FREE)
    converted(**first)
    fxquant.export(converted, paths[2], first | {"decoder_input_ids": ids[:1, 4:5]}, **FREE)

    encode, begin, go_on = map(File, paths)
    features, ids = features[3:], ids[3:]
    states = encode({"input_features": features})["last_hidden_state"]
    exact, simulated = (m.get_encoder()(features).last_hidden_state for m in (model, converted))
    compare("Whisper's encoder, 3 clips", exact, simulated, states)

    def decode(choose: Callable[[int, Any], Any]) -> Any:
        feed = {"encoder_outputs_0": states, "decoder_input_ids": ids[:, :4]}
        logits = [(outputs := begin(feed))["logits"]]
        for position in range(4, ids.shape[1]):
            feed |= next_cache(outputs) | {"decoder_input_ids": choose(position, logits[-1])}
            logits.append((outputs := go_on(feed))["logits"])
        return numpy.concatenate(logits, 1)

    exact, simulated = (m(features, decoder_input_ids=ids).logits for m in (model, converted))
    forced = decode(lambda position, _: ids[:, [position]])
    compare(f"Whisper's decoder, 3 clips, {ids.shape[1] - 3} steps", exact, simulated, forced)
    greedy = decode(lambda _, logits: logits[:, -1:].argmax(-1))[:, 3:].argmax(-1)
    for said, row in zip(SENTENCES[3:], greedy, strict=True):
        print(f"  {said!r} is heard as {processor.decode(row).partition('<|endoftext|>')[0]!r}")


def detr(folder: Path, photos: Path) -> None:
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    images = (photographs(photos).images[::50] / 255 - 0.45) / 0.226

    def batch(start: int, count: int, *size: int) -> dict[str, Tensor]:
        return {"pixel_values": F.interpolate(images[start : start + count], size, mode="bilinear")}

    batches = [batch(start, 2, 320, 320) for start in range(0, 16, 2)]
    # Transformers drops a mask that hides nothing, and a file keeps it. So one batch has padding.
    batches[0]["pixel_mask"] = F.pad(torch.ones(2, 320, 256), (0, 64)).long()
    converted = quantized(model, batches)
    fxquant.export(converted, path := folder / "detr.onnx", batch(0, 1, 256, 320), **FREE)
    for count, height, width in ((3, 384, 288), (1, 300, 455)):
        x = batch(16, count, height, width)
        exact, simulated, got = model(**x), converted(**x), File(path)(x)
        for key in ("logits", "pred_boxes"):
            what = f"DETR's {key}, {count} of {height}x{width}"
            compare(what, exact[key], simulated[key], got[key])


MODELS = {"distilbert": distilbert, "whisper": whisper, "detr": detr}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(MODELS)}; by default all")
    options = parser.parse_args()
    for name in options.names or MODELS:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            MODELS[name](Path(folder), options.photos)


if __name__ == "__main__":
    main()
