"""Each use case's example runs in its short mode, and its model survives quantization."""

import importlib
import re

import pytest

# What the float model must reach to have learned, the tolerated drop, and the least shrinkage.
EXPECTED = {
    "segmenter": (0.6, 0.03, 2),
    "detector": (0.62, 0.03, 3),
    "hardware": (50, 3, 2.5),
    "phone": (0.7, 0.03, 1.5),
    "guided": (85, 2, 7),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_it_ends_with_accuracy_size_and_latency_beside_float(name, tmp_path, monkeypatch, capsys):
    if name == "phone":
        pytest.importorskip("executorch")
        pytest.importorskip("ai_edge_litert")
    monkeypatch.setattr("sys.argv", [name, "--short", "--out", str(tmp_path)])
    importlib.import_module(f"example_{name}").main()
    rows = re.findall(r"([\d.]+)\W+([\d.]+) MB\W+[\d.]+ ms", capsys.readouterr().out)
    assert len(rows) == (4 if name == "phone" else 2)  # a pair for each runtime
    learned, drop, shrinkage = EXPECTED[name]
    for pair in zip(rows[::2], rows[1::2], strict=True):
        (exact, float_size), (score, size) = (map(float, row) for row in pair)
        assert exact > learned and score > exact - drop and float_size >= shrinkage * size


def test_distilbert_is_stopped_resumed_and_exported(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["distilbert", "--short", "--out", str(tmp_path)])
    importlib.import_module("example_distilbert").main()
    exact, score = map(float, re.findall(r"([\d.]+)\W+[\d.]+ MB", capsys.readouterr().out))
    assert exact > 85 and score > exact - 3


def test_a_language_models_file_keeps_its_perplexity(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["language_model", "--short", "--out", str(tmp_path)])
    importlib.import_module("example_language_model").main()
    exact, score = map(float, re.findall(r"([\d.]+)\W+[\d.]+ MB", capsys.readouterr().out))
    assert score == pytest.approx(exact, rel=0.02)


def test_yolo11n_learns_and_its_file_keeps_that(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["yolo", "--short", "--out", str(tmp_path)])
    importlib.import_module("example_yolo").main()
    exact, score = map(float, re.findall(r"([\d.]+)\W+[\d.]+\W+[\d.]+ MB", capsys.readouterr().out))
    assert exact > 0.8 and score > exact - 0.03
