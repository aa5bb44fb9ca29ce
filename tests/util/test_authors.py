import contextlib
import runpy
import sysconfig

from fxquant.util import authors


def test_the_standard_library_is_known_when_sysconfig_names_a_symlink(tmp_path, monkeypatch):
    (link := tmp_path / "lib").symlink_to(sysconfig.get_path("stdlib"))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(link))
    author = runpy.run_path(authors.__file__)["author"]
    assert author(contextlib.contextmanager.__code__.co_filename).name == "LIBRARY"
    assert author(__file__).name == "USER"
