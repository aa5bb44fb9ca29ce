"""Configs and targets, in Python and in TOML."""

import pytest
from support.checks import Small, rows
from torch import nn

import fxquant
from fxquant import Config, Target

CONFIG = """\
# Réglages
weight_bits = 6
keep_float = ["head"]

[overrides]
"bod*" = { weight_bits = 4, activation_bits = "none" }
"""
TARGET = """\
name = "chip"
extends = "reference"
signed_activations = true

[ops]
add = { support = "float", reason = "no adder" }
"""


def widths(config):
    return {
        name: row["weight_bits"]
        for name, row in rows(Small(), config=config).items()
        if row["weight"]
    }


def test_overrides_by_glob_and_by_type_with_the_later_one_winning():
    config = Config(
        overrides={nn.Conv2d: {"weight_bits": 4}, "b*": {"weight_bits": 3}, "type:Linear": "float"}
    )
    assert widths(config) == {"stem": 4, "body": 3, "head": None}
    assert rows(Small(), config=Config(keep_float="add"))["add"]["reason"].startswith(
        "kept in float by the config"
    )


@pytest.mark.parametrize(
    "data",
    [
        CONFIG.encode(),
        CONFIG.encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.encode("cp1252"),
        CONFIG.replace("\n", "\r\n").encode(),
        CONFIG.replace("\n", "\r").encode(),
        CONFIG.upper().encode(),
        CONFIG.replace(" =", "\N{NO-BREAK SPACE}=").encode(),
        CONFIG.replace("_", "-").encode(),
    ],
)
def test_files_read_alike_however_they_were_saved(data, tmp_path):
    (path := tmp_path / "config.toml").write_bytes(data)
    assert widths(path) == {"stem": 6, "body": 4, "head": None}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["tête", "größe_€", "ÿ", "[" * 40, "a." * 40, "#'"])
def test_names_are_read_exactly_and_count_against_no_limit(name, encoding, tmp_path):
    text = f'# {name}\nkeep_float = ["{name}", """{name}"""]'
    (path := tmp_path / "config.toml").write_bytes(text.encode(encoding))
    assert Config.from_toml(path).keep_float == (name, name)


def test_a_config_round_trips(tmp_path):
    config = Config(
        4, None, keep_python=["stem"], overrides={"a.b": "float", "type:Linear": {"weight_bits": 2}}
    )
    config.to_toml(tmp_path / "c.toml")
    assert Config.from_toml(tmp_path / "c.toml") == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("weight_bit = 4", "unknown key 'weight_bit'. Did you mean 'weight_bits'"),
        ('weight_bits = "four"', "'weight_bits' must be a whole number"),
        ("weight_bits = true", "'weight_bits' must be a whole number"),
        ("weight_bits = 9", "weight_bits is 9"),
        ('keep_float = ["haed"]', "'haed' matches no layer or op. Did you mean 'head'"),
        ('keep_float = ["type:Linaer"]', "Did you mean 'type:Linear'"),
        ("[overrides]\nhead = { bits = 4 }", "overrides.head: unknown key 'bits'"),
        ("[overrides.head.inner]\nweight_bits = 4", "in quotes"),
        ("weight_bits = 4\nWeight_Bits = 5", "given twice"),
        ("", "is empty"),
        ("weight_bits 4", "not valid TOML.*line 1"),
        pytest.param("a = " + "[" * 5000 + "]" * 5000, "more than 16 levels", id="brackets"),
        pytest.param("a = " + "{b = " * 5000, "more than 16 levels", id="braces"),
        pytest.param('"a".' * 500_000 + "a = 1", "more than 16 levels", id="dots"),
        pytest.param("weight_bits = 0x" + "f" * 5000, "over 1000 characters", id="digits"),
        pytest.param("#" * (4 << 20) + "\n", "larger than 4 MiB", id="size"),
    ],
)
def test_a_bad_config_names_the_file_and_the_key(text, message, tmp_path):
    (path := tmp_path / "config.toml").write_text(text)
    with pytest.raises(fxquant.ConfigError, match=rf"config\.toml.*{message}"):
        fxquant.auto_prepare(Small(), config=path)


def test_a_target_extends_a_built_in_one(tmp_path):
    (path := tmp_path / "chip.toml").write_text(TARGET)
    ops = {"add": {"support": "float", "reason": "no adder"}}
    assert Target.from_toml(path) == Target.named("reference").extend(
        "chip", signed_activations=True, ops=ops
    )
    found = rows(Small(), target=path)
    assert found["add"]["reason"].startswith("no adder") and found["body"]["status"] == "quantized"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("reference", "referense", "Did you mean 'reference'"),
        ("signed_activations", "signed", "unknown key 'signed'"),
        ("add =", "conv2 =", "Did you mean 'conv2d'"),
        ('"float"', '"flaot"', "ops.add: 'support' cannot be 'flaot'. Did you mean 'float'"),
        ("signed_activations = true", 'runtime = "openvion"', "Did you mean 'openvino'"),
        ("signed_activations = true", "version = 2", "reads version 1"),
        ("signed_activations = true", "weight_limit = 200", "between 1 and 127"),
    ],
)
def test_a_bad_target_names_the_file_and_the_key(old, new, message, tmp_path):
    (path := tmp_path / "chip.toml").write_text(TARGET.replace(old, new))
    with pytest.raises(fxquant.ConfigError, match=rf"chip\.toml.*{message}"):
        Target.from_toml(path)


def test_aliases_and_letter_case():
    assert Target.named("FBGEMM") is Target.named("x86")
    assert Target.named("qnnpack") is Target.named("xnnpack")
