"""What programs written against a release rely on. A line of api.txt never changes."""

import inspect
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import pytest
from support.checks import Small, images, step

import fxquant
from fxquant.cli.main import _parser
from fxquant.cli.quantize.main import _parser as quantize_parser


def without_types(function):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return signature.replace(parameters=parameters, return_annotation=signature.empty)


def surface():
    for name in fxquant.__all__:
        value = getattr(fxquant, name)
        if isinstance(value, type) and issubclass(value, Exception):
            yield f"{name}({', '.join(base.__name__ for base in value.__bases__)})"
            continue
        yield f"{name}{without_types(value)}"
        for member in sorted(vars(value)) if isinstance(value, type) else ():
            if not member.startswith("_") and callable(getattr(value, member)):
                yield f"{name}.{member}{without_types(getattr(value, member))}"
    yield from (f"flag {flag}" for flag in sorted(_parser()._option_string_actions))
    yield from (
        f"quantize flag {flag}" for flag in sorted(quantize_parser()._option_string_actions)
    )
    report = fxquant.inspect(Small(), images()).to_dict()
    for part, fields in {
        "": report,
        "summary.": report["summary"],
        "op.": report["ops"][0],
    }.items():
        yield from (f"json {part}{field}" for field in sorted(fields))


def parameters(line):
    return inspect.signature(
        eval(f"lambda {line.partition('(')[2][:-1].replace('<factory>', '...')}: 0")
    ).parameters


def keeps(pinned, current):
    """Whether a line is as it was pinned, but for new keyword arguments that have defaults."""
    if (
        pinned == current
        or "(" not in pinned
        or pinned.partition("(")[0].endswith(("Error", "Warning"))
    ):
        return pinned == current
    old, new = list(parameters(pinned).values()), list(parameters(current).values())
    added = [p for p in new if p.name not in {each.name for each in old}]
    positional = [p for p in old if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return (
        [repr(p) for p in new if p not in added] == [repr(p) for p in old]
        and [p.kind for p in new if p not in added] == [p.kind for p in old]
        and [p.name for p in new[: len(positional)]] == [p.name for p in positional]
        and all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in added)
    )


@pytest.mark.parametrize(
    ("current", "is_kept"),
    [
        ("f(a, b=1, *, c=2, d=3)", True),
        ("f(a, b=1, d=3, *, c=2)", True),
        ("f(a, b=1, *, c=2, **options)", True),
        ("f(a, d=3, b=1, *, c=2)", False),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, b=True, *, c=2)", False),
        ("f(a, b=1, *, c=3)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(x, b=1, *, c=2)", False),
        ("f(a, b=1)", False),
    ],
)
def test_only_new_keyword_arguments_keep_a_pinned_line(current, is_kept):
    assert keeps("f(a, b=1, *, c=2)", current) == is_kept


def test_the_public_names_signatures_flags_and_fields_are_pinned():
    lines = (Path(__file__).with_name("fixtures") / "api.txt").read_text().splitlines()
    pinned, current = (
        {line.partition("(")[0]: line for line in each} for each in (lines, surface())
    )
    assert list(current) == list(pinned)  # a new name is pinned on purpose
    assert [line for name, line in pinned.items() if not keeps(line, current[name])] == []


def test_the_main_job_uses_nothing_deprecated(tmp_path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        prepared = fxquant.auto_prepare(Small(), x := images())
        fxquant.calibrate(prepared, [x])
        step(prepared, (x,))
        fxquant.freeze(prepared)
        fxquant.export(converted := fxquant.convert(prepared), tmp_path / "m.onnx", x)
        fxquant.lower(converted, x)(x)
    assert [f"{w.filename}: {w.message}" for w in caught] == []


def test_the_core_imports_no_extra():
    code = (
        "import sys, torch, fxquant; p = fxquant.auto_prepare(torch.nn.Linear(2, 2));"
        "fxquant.calibrate(p, [torch.ones(1, 2)]); fxquant.convert(p); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fxquant.conversion" in modules
    assert not {"onnx", "onnxruntime", "torchvision", "executorch", "openvino"} & set(modules)


def test_the_package_and_the_commands_give_the_version(capsys):
    from fxquant.cli.arguments import Parser

    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    with pytest.raises(SystemExit):
        Parser("command", "", "").parse(["--version"])
    assert capsys.readouterr().out.strip() == fxquant.__version__ == project["version"]
