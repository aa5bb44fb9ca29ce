"""What programs written against a release rely on. Lines may be added to api.txt, never changed."""

import inspect
import subprocess
import sys
import warnings
from pathlib import Path

from support.checks import Small, images, step

import fxquant
from fxquant.cli.main import _parser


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
    report = fxquant.inspect(Small(), images()).to_dict()
    for part, fields in {
        "": report,
        "summary.": report["summary"],
        "op.": report["ops"][0],
    }.items():
        yield from (f"json {part}{field}" for field in sorted(fields))


def test_the_public_names_signatures_flags_and_fields_are_pinned():
    pinned = Path(__file__).with_name("fixtures") / "api.txt"
    assert list(surface()) == pinned.read_text().splitlines()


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
