"""Each public name says what it takes and raises, with an example that runs."""

import doctest
import inspect
import re
import tempfile

import pytest

import fxquant

each_name = pytest.mark.parametrize("name", fxquant.__all__)


def methods_of(value):
    names = [name for name in vars(value) if not name.startswith("_")]
    return [getattr(value, name) for name in names if inspect.isroutine(getattr(value, name))]


@each_name
def test_its_arguments_and_errors_are_described(name):
    value = getattr(fxquant, name)
    if isinstance(value, type) and issubclass(value, Exception):
        return
    assert re.search(r"\b[Rr]aises\b", value.__doc__) or name == "BackendJob"
    for each in (value, *(methods_of(value) if isinstance(value, type) else ())):
        described = re.findall(r"^ +(\w+): ", each.__doc__, re.MULTILINE)
        parameters = inspect.signature(each).parameters
        assert [p for p in parameters if p not in (*described, "self") and p[0] != "_"] == [], each


@each_name
def test_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    text = getattr(fxquant, name).__doc__
    test, output = doctest.DocTestParser().get_doctest(text, {}, name, None, None), []
    failed, attempted = doctest.DocTestRunner().run(test, out=output.append)
    assert attempted and not failed, "".join(output)
