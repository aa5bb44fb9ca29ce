"""Pickles hold data under stored names, so that the code is free to move."""

import os
import pickle
import pickletools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.checks import Small, images, sqnr, step
from support.stored_models import CASES

import fxquant
from fxquant import stored
from fxquant.stored_names import NAMES

PINNED = Path(__file__).with_name("fixtures") / "stored.txt"
TORCHS_FIELDS = set(vars(torch.nn.Module()))


class WithHardLines(torch.nn.Linear):
    def forward(self, x):
        print(end="")
        y = super().forward(x)
        return super().forward(y + y if int(x.size(0)) == 1 else y)


@pytest.fixture(scope="module")
def everything():
    torch.manual_seed(0)
    values = []
    for case in CASES.values():
        x = torch.randn(case.shape)
        fxquant.calibrate(prepared := case.prepare(x), [x])
        converted = fxquant.convert(prepared)
        values += [prepared, converted, fxquant.inspect(prepared), fxquant.compare(prepared, [x])]
        values += [fxquant.lower(converted, x)] if "target" in case.options else []
    fxquant.calibrate(hard := fxquant.auto_prepare(WithHardLines(4, 4)), [torch.randn(8, 4)])
    values.append(fxquant.convert(hard))
    wrapped = fxquant.auto_prepare(torch.nn.DataParallel(Small()))
    return [*values, wrapped, fxquant.GuidedTraining(Small()), fxquant.Schedule()]


def test_a_pickle_names_two_functions_of_ours_and_no_class(everything):
    steps = pickletools.genops(pickle.dumps(everything, protocol=2))
    names = {name for step, name, _ in steps if step.name == "GLOBAL"}
    assert {n for n in names if n.startswith("fxquant")} == {
        "fxquant.stored blank",
        "fxquant.stored named",
    }


def test_each_stored_name_means_something():
    assert all(stored.name_of(stored.named(name)) == name for name in NAMES)


def test_the_names_and_their_fields_are_pinned(everything, monkeypatch):
    """A released line never changes. A new field needs a default for files that lack it."""
    fields, reduce = {name: set() for name in NAMES}, stored.Stored.__reduce_ex__

    def noting(value, protocol):
        _, (name,), (_, data) = result = reduce(value, protocol)
        fields[name] |= data.keys() - TORCHS_FIELDS
        return result

    monkeypatch.setattr(stored.Stored, "__reduce_ex__", noting)
    pickle.dumps(everything)
    for name in ("refusal code", "reason code"):
        fields[name] = set(stored.named(name).__members__)
    lines = [f"{name}: {' '.join(sorted(each))}".strip() for name, each in fields.items()]
    assert lines == PINNED.read_text().splitlines()


def test_a_pickle_opens_after_classes_are_renamed_and_moved(tmp_path):
    prepared = fxquant.auto_prepare(Small())
    step(prepared, (x := images(),))
    models = prepared.eval(), fxquant.convert(prepared)
    torch.save((models, x), tmp_path / "models.pickle")
    package = shutil.copytree(Path(fxquant.__file__).parent, tmp_path / "fxquant")
    (package / "layers").rename(package / "arithmetic")
    for file in package.rglob("*.py"):
        text = re.sub(r"\b(Quantizer|Region|Store|IntegerLayer|Root)\b", r"New\1", file.read_text())
        file.write_text(re.sub(r'(fxquant\.|": ")layers\b', r"\1arithmetic", text))
    program = (
        "import torch; models, x = torch.load('models.pickle', weights_only=False);"
        "assert type(models[0].fxquant).__name__ == 'NewStore';"
        "torch.save([model(x) for model in models], 'outputs.pt')"
    )
    path = os.pathsep.join([str(tmp_path), str(Path(__file__).parent)])
    environment = os.environ | {"PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
    assert sqnr([model(x) for model in models], torch.load(tmp_path / "outputs.pt")) > 100
