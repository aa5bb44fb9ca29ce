import argparse
import re
import types

import numpy
import pytest
import torch
import torchvision
from PIL import Image
from support.checks import run_onnx, skip_unless_installed
from torch import nn

from fxquant import ConfigError
from fxquant.cli.quantize import data
from fxquant.cli.quantize.main import _parser, main

SOURCE = """
from torch import nn

def small():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3))

class Stream(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("total", self.bias.detach() * 0)

    def forward(self, x):
        self.total.copy_(0.9 * self.total + super().forward(x).mean((0, 1, 2)))
        return self.total * 1

class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(6, 16), nn.Linear(3, 16)

    def forward(self, features, extra):
        return self.left(features) + self.right(extra)
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models.py").write_text(SOURCE)
    numpy.save("x.npy", numpy.random.default_rng(0).normal(size=(40, 3, 8, 8)))

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def samples(line, model=None):
    said, options = [], _parser().parse(line.split())
    assert isinstance(options, argparse.Namespace)
    found = data.read(options, model or nn.Identity(), said.append)
    return [row[0] for row in found.rows], "\n".join(said)


def photo(width=24, height=16):
    ramp = numpy.add.outer(numpy.arange(height) * 5 % 128, numpy.arange(width) * 3 % 128)
    return Image.fromarray(ramp.astype("uint8"))


@pytest.mark.parametrize(
    ("suffix", "target"),
    [(".onnx", "onnxruntime"), (".TFLITE", "litert"), (".pt", "x86"), (".json", "reference")],
)
def test_the_suffix_picks_the_target_and_the_table_has_real_figures(run, tmp_path, suffix, target):
    skip_unless_installed(target)
    status, out, err = run(f"models.py:small --data x.npy --out m{suffix} --html page.html")
    assert status == 0 and f"Quantizing for {target}" in err, err
    assert 25 < float(re.search(r"SQNR on 10 held-out samples +([\d.]+) dB", out)[1]) < 60
    size = sum(file.stat().st_size for file in tmp_path.glob("m.*"))
    assert re.search(rf"Size +0.00206 MB +{size / 1e6:.3g} MB", out)
    assert re.search(r"Latency.* ms .* ms", out) and re.search(r"in integers +0% +100", out)
    assert "<script" in (tmp_path / "page.html").read_text()


def test_the_status_tells_a_missed_goal_from_a_failure(run, tmp_path):
    assert run("models.py:small --data x.npy --out m.onnx --min-sqnr 20dB")[0] == 0
    status, _, err = run("models.py:small --data x.npy --out n.onnx --min-sqnr 190")
    assert status == 1 and "below the goal" in err and (tmp_path / "n.onnx").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data empty --out m.onnx", "it is empty"),
        ("--data nowhere --out m.onnx", "does not exist"),
        ("--data x.npy", "give --out"),
        ("--data x.npy --out m.onxx", "Did you mean '.onnx'"),
        ("--data x.npy --out no/m.onnx", "folder that exists"),
        ("--data x.npy --out m.pt --weights m.pt", "would overwrite"),
        ("--data x.npy --out m.onnx --html models.py", "would overwrite"),
        ("--data . --out m.onnx --html x.npy", "part of --data"),
        ("--data x.npy --out m.onnx --mean 0.5", "are for images"),
        ("--data x.npy --out m.pt --opset 17", "do not take the option opset"),
        ("--data x.npy --out m.pte --target onnxruntime", "simulates onnxruntime"),
        ("--data x.npy --out m.onnx --input 1x3x9x9", r"\(40, 3, 8, 8\), and a sample's is"),
        ("--data x.npy --out m.onnx --input 1x8x8", "rejects an input of 1x8x8"),
        ("--data x.npy --out m.onnx --min-sqrn 3", "Did you mean '--min-sqnr'"),
    ],
)
def test_what_cannot_run_says_why(run, tmp_path, flags, message):
    (tmp_path / "empty").mkdir()
    status, out, err = run(f"models.py:small {flags}")
    assert status == 2 and not out and re.search(message, err) and "Traceback" not in err
    assert not list(tmp_path.glob("m.*"))


def test_named_arrays_reach_their_inputs_and_the_export_options_the_file(run, tmp_path):
    arrays = {
        "labels": numpy.arange(30),
        "extra": torch.randn(30, 3),
        "features": torch.randn(30, 6),
    }
    numpy.savez("pair.npz", **arrays)
    options = "--input-names a,b --dynamic-axes a=0:n --dynamic-axes b=0:n --opset 18"
    status, _, err = run(f"models.py:Pair --data pair.npz --out m.onnx {options}")
    assert status == 0, err
    assert run_onnx(tmp_path / "m.onnx", torch.ones(5, 6), torch.ones(5, 3))[0][0].shape == (5, 16)


def test_a_model_with_state_starts_where_its_file_does(run):
    status, _, errors = run("models.py:Stream --data x.npy --out m.onnx --min-sqnr 25")
    assert status == 0, errors


SAVED = {
    "batches": lambda x: list(x.split(4)),
    "samples": lambda x: list(x),
    "pairs": lambda x: [(each, torch.tensor(1)) for each in x],
    "dicts": lambda x: [{"label": torch.ones(len(each)), "image": each} for each in x.split(4)],
    "with labels": lambda x: (x, torch.arange(len(x))),
    "doubles": lambda x: x.double(),
}


@pytest.mark.parametrize("flags", ["", "--input 1x3x4x4", "--input 2x3x4x4"])
@pytest.mark.parametrize("form", SAVED)
def test_tensors_as_people_save_them_give_the_same_samples(tmp_path, form, flags):
    torch.save(SAVED[form](x := torch.randn(10, 3, 4, 4)), tmp_path / "data.pt")
    numpy.save(tmp_path / "labels.npy", numpy.arange(10))
    rows, said = samples(f"m.py:N --data {tmp_path} {flags}", nn.Conv2d(3, 2, 1))
    assert sorted(row.tolist() for row in rows) == sorted(x.tolist()) and "labels.npy" in said


def test_sequences_stay_whole_and_unsigned_ids_are_read(tmp_path):
    numpy.save(tmp_path / "x.npy", x := numpy.arange(60, dtype="uint16").reshape(4, 5, 1, 3))
    rows, _ = samples(f"m.py:N --data {tmp_path} --input 5x1x3:int64")
    assert sorted(row.tolist() for row in rows) == x.tolist()
    assert samples(f"m.py:N --data {tmp_path}", nn.Embedding(60, 2))[0][0].dtype is torch.int64


def test_a_vector_of_tokens_is_one_sample(tmp_path):
    for index in range(3):
        numpy.save(tmp_path / f"{index}.npy", numpy.arange(8) + index)
    rows, said = samples(f"m.py:N --data {tmp_path}", nn.Embedding(60, 2))
    assert [row.shape for row in rows] == [(8,)] * 3 and "an input of 1x8" in said


def test_photographs_as_people_have_them_give_the_same_input(tmp_path):
    (inner := tmp_path / "Trip 1" / "día[2]").mkdir(parents=True)
    grey, exif = photo(), Image.Exif()
    exif[274] = 6  # the orientation
    grey.save(tmp_path / "grey.PNG", "png")
    grey.convert("RGBA").save(inner / "opaque.png")
    grey.convert("P").save(inner / "palette.gif")
    grey.convert("CMYK").save(inner / "print.tiff")
    grey.convert("RGB").rotate(90, expand=True).save(inner / "turned.png", exif=exif)
    Image.fromarray(numpy.array(grey).astype("uint16") * 257).save(inner / "deep.png")
    (inner / "cut.JPG").write_bytes((tmp_path / "grey.PNG").read_bytes()[:45])
    (inner / "._grey.png").write_bytes(b"")
    (tmp_path / "labels.txt").write_text("cat")
    (inner / "loop").symlink_to(tmp_path)
    rows, said = samples(f"m.py:N --data {tmp_path} --input 1x3x16x24 --mean 0.5 --std 0.5,0.5,0.5")
    wanted = torch.tensor(numpy.array(grey)).expand(3, -1, -1) / 127.5 - 1
    assert len(rows) == 6 and all(torch.allclose(row, wanted, atol=1e-6) for row in rows)
    assert "cut.JPG" in said and "labels.txt" in said and "._grey" not in said


def test_what_is_transparent_is_white(tmp_path):
    for name in "ab":
        Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(tmp_path / f"{name}.png")
    assert samples(f"m.py:N --data {tmp_path} --input 1x3x4x4")[0][0].eq(1).all()


def test_preprocessing_is_that_of_the_weights(tmp_path):
    for name in "ab":
        (image := photo().resize((800, 600)).convert("RGB")).save(tmp_path / f"{name}.png")
    (row, _), said = samples(f"torchvision:resnet50 --data {tmp_path}")
    wanted = torchvision.models.ResNet50_Weights.DEFAULT.transforms()(image)
    assert (row - wanted).abs().mean() < 0.005 and "ResNet50_Weights.IMAGENET1K_V2" in said


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_in_any_encoding_gives_the_same_windows(tmp_path, encoding):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "café": 1, "au": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "words")
    (tmp_path / "a.txt").write_bytes(("café au\r\n" * 7).encode(encoding))
    line = f"m.py:N --data {tmp_path}/a.txt --tokenizer {tmp_path}/words --input 1x4:int64"
    assert [row.tolist() for row in samples(line)[0]] == [[1, 2, 1, 2]] * 3
    for index in range(6):  # each is too short for a window
        (tmp_path / "words" / f"{index}.txt").write_bytes("café au".encode(encoding))
    assert [row.tolist() for row in samples(line.replace("a.txt", "words"))[0]] == [
        [1, 2, 1, 2]
    ] * 3


def test_text_for_an_encoder_decoder_is_refused_with_the_next_step(tmp_path):
    (tmp_path / "a.txt").write_text("some words")
    (model := torch.nn.Identity()).config = types.SimpleNamespace(is_encoder_decoder=True)
    with pytest.raises(ConfigError, match=r"npz file with input_ids and decoder_input_ids"):
        samples(f"hf:t5 --data {tmp_path}/a.txt", model)
