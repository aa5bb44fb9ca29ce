"""Cuts text into windows of tokens."""

import argparse
import inspect
import random
from pathlib import Path

import torch
from torch import nn

from fxquant.cli.loading import package
from fxquant.cli.quantize.reader import Reader, Row, UnreadableError, inputs_of
from fxquant.errors import ConfigError, first_line
from fxquant.util.text import decoded
from fxquant.util.values import Arguments

MOST_BYTES = 4 << 20  # of each file
_LENGTH = 128


class Texts(Reader):
    noun = "text"
    advice = " For little text, give a shorter --input, such as 1x32:int64."
    short = ""  # the texts so far that fill no window

    def __init__(
        self, options: argparse.Namespace, model: nn.Module, example: Arguments | None
    ) -> None:
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            raise ConfigError(
                "--data holds text, which gives an encoder-decoder's decoder no input. Give an "
                ".npz file with input_ids and decoder_input_ids. To generate with a cache, it "
                "takes three files, which fxquant.export writes: see docs/export.md."
            )
        source, _, name = options.model.rpartition(":")
        self.name = options.tokenizer or (name if source.lower() == "hf" else None)
        if self.name is None:
            raise ConfigError(
                "--data holds only text, and the model has no tokenizer. Name one with "
                "--tokenizer, or give images or tensors."
            )
        try:
            self.tokenizer = package("transformers").AutoTokenizer.from_pretrained(self.name)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"{self.name} gives no tokenizer ({first_line(error)}). Name one with --tokenizer."
            ) from error
        if example is None:
            ids = torch.ones(1, min(_LENGTH, self.tokenizer.model_max_length), dtype=torch.long)
            taken = inspect.signature(model.forward).parameters
            names = [name for name in self.tokenizer.model_input_names if name in taken]
            example = Arguments((), dict.fromkeys(names, ids)) if names else Arguments((ids,), {})
        super().__init__(options, model, example)
        self.inputs = inputs_of(example)
        self.length = self.inputs[0].shape[-1]
        self.keys = list(example.kwargs) or ["input_ids", "attention_mask"][: len(self.inputs)]
        known = {"input_ids", "attention_mask", "token_type_ids"}
        self.keys = self.keys if len(self.keys) > 1 else ["input_ids"]
        are_ids = all(x.shape[1:] == (self.length,) for x in self.inputs)
        if not (are_ids and known >= set(self.keys) and len(self.keys) == len(self.inputs)):
            raise ConfigError(
                "--data holds text, so each --input is input_ids, attention_mask or "
                "token_type_ids, with one shape, as in input_ids=1x128:int64."
            )
        if self.inputs[0].is_floating_point():
            raise ConfigError("--data holds text, so --input takes ids. Write 1x128:int64.")

    @staticmethod
    def takes(file: Path) -> bool:
        return file.suffix.lower() in (".txt", ".text", ".md", ".raw", "")

    def description(self) -> str:
        return (
            f"The tokenizer of {self.name} has cut it into windows of {self.length} tokens. The "
            "ranges and the SQNR hold for such running text: for pairs, short texts or prompts in "
            "a template, give their tokens in an .npz file."
        )

    def rows(self, file: Path, most: int) -> list[Row]:
        try:
            with file.open("rb") as stream:
                raw = stream.read(MOST_BYTES)
        except OSError as error:
            raise UnreadableError(error.strerror) from error
        if len(raw) == MOST_BYTES:  # or the cut might fall inside a character
            raw = raw[: raw.rfind(b" ") & ~1 if b" " in raw else None]
        if "\0" in (text := decoded(raw)):
            raise UnreadableError("it is not text")
        windows = self.tokenizer(
            text := f"{self.short}{text}",
            truncation=True,
            max_length=self.length,
            return_overflowing_tokens=True,
            return_attention_mask=True,
            return_token_type_ids=True,
        )
        columns = [windows[key] for key in self.keys]
        rows = [row for row in zip(*columns, strict=True) if len(row[0]) == self.length]
        self.short = "" if rows else f"{text}\n"
        return [
            tuple(torch.tensor(ids, dtype=x.dtype) for ids, x in zip(row, self.inputs, strict=True))
            for row in random.Random(0).sample(rows, min(most, len(rows)))
        ]
