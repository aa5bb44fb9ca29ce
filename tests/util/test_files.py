"""Every write is whole or absent, keeps modes, and spares what the user has not named."""

import contextlib
import json
import os
import resource
import signal

import pytest
import safetensors.torch
import torch
from support.checks import Small, calibrated, images

import fxquant
from fxquant.util import files


@contextlib.contextmanager
def full_disk(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def exporter(target):
    def write(path):
        x = images()
        fxquant.export(fxquant.convert(calibrated(Small(), x, target=target)), path, x)

    return write


WRITERS = {
    "m.toml": lambda path: fxquant.Config().to_toml(path),
    "m.html": lambda path: fxquant.inspect(Small()).to_html(path),
    "m.png": lambda path: fxquant.compare(calibrated(Small(), images()), [images()]).plot(path),
    "m.pt": exporter("x86"),
    "m.onnx": exporter("onnxruntime"),
    "m.xml": exporter("openvino"),
    "m.json": exporter("reference"),
    "m.safetensors": exporter("reference"),
}
each_file = pytest.mark.parametrize("name", WRITERS)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@each_file
def test_a_full_disk_leaves_the_earlier_files(name, tmp_path):
    WRITERS[name](tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises((OSError, fxquant.ExportError)) as error, full_disk(60):
        WRITERS[name](tmp_path / name)
    assert contents(tmp_path) == before
    assert (error.type is OSError) == name.endswith(("toml", "html", "png"))


@each_file
def test_new_files_get_the_usual_mode_and_replaced_ones_keep_theirs(name, tmp_path, monkeypatch):
    def modes():
        return {file.stat().st_mode & 0o777 for file in tmp_path.glob("m.*")}

    WRITERS[name](tmp_path / name)
    (tmp_path / "usual").touch()
    assert modes() == {(tmp_path / "usual").stat().st_mode & 0o777}
    for file in tmp_path.iterdir():
        file.chmod(0o660)
    inode = (tmp_path / name).stat().st_ino
    monkeypatch.setenv("HOME", str(tmp_path))
    WRITERS[name](f"~/{name}")
    assert modes() == {0o660} and (tmp_path / name).stat().st_ino != inode


@pytest.mark.parametrize(
    ("name", "beside"),
    [("m.json", "m.safetensors"), ("m.safetensors", "m.json"), ("m.xml", "m.bin")],
)
@pytest.mark.parametrize("was_exported", [False, True])
def test_a_file_of_the_users_beside_the_named_one_is_spared(name, beside, was_exported, tmp_path):
    if was_exported:
        WRITERS[name](tmp_path / name)
    own = safetensors.torch.save(Small().state_dict())
    (tmp_path / beside).write_bytes(b'{"layers": 3}' if beside.endswith("json") else own)
    before = contents(tmp_path)
    with pytest.raises(fxquant.ExportError, match=f"would replace {beside}.*another name"):
        WRITERS[name](tmp_path / name)
    assert contents(tmp_path) == before


def test_the_unmarked_tensors_of_a_version_1_export_are_replaced(tmp_path):
    WRITERS["m.json"](tmp_path / "m.json")
    tensors = safetensors.torch.load((path := tmp_path / "m.safetensors").read_bytes())
    path.write_bytes(earlier := safetensors.torch.save(tensors))
    WRITERS["m.json"](tmp_path / "m.json")
    assert path.read_bytes() != earlier and json.loads((tmp_path / "m.json").read_text())["nodes"]


def test_a_link_is_written_through_and_a_pipe_is_written_to(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    files.write_text(tmp_path / "link", "text")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_text() == "text"
    reader, writer = os.pipe()
    files.write_text(f"/dev/fd/{writer}", "text")
    assert os.read(reader, 9) == b"text"


def test_if_the_last_move_fails_the_others_are_undone(tmp_path, monkeypatch):
    for name in ("a", "b"):
        (tmp_path / name).write_text("old")

    def fail(*_):
        raise PermissionError

    monkeypatch.setattr(type(tmp_path), "replace", fail)
    with pytest.raises(PermissionError), files.staged(tmp_path / "a", lambda _: True) as place:
        for name in ("a", "b", "c"):
            place.with_name(name).write_text("new")
    assert contents(tmp_path) == {"a": b"old", "b": b"old"}


def test_a_tilde_is_the_home_folder_when_reading(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    WRITERS["m.pt"]("~/m.pt")
    fxquant.Config(4).to_toml("~/c.toml")
    (tmp_path / "t.toml").write_text('extends = "x86"')
    (tmp_path / "p.py").write_text("import fxquant, torch\nr = fxquant.rule(torch.nn.ELU, 'float')")
    report = fxquant.inspect(Small(), target="~/t.toml", config="~/c.toml")
    assert (report.summary["target"], report.ops[0].weight_bits) == ("t", 4)
    assert len(fxquant.load_patterns("~/p.py")) == 1
    assert fxquant.load("~/m.pt", Small())(images()).dtype == torch.float32


def test_a_link_cannot_part_a_file_from_its_companion(tmp_path):
    (tmp_path / "runs").mkdir()
    exporter("reference")(real := tmp_path / "runs" / "model.json")
    (link := tmp_path / "latest.json").symlink_to(real)
    earlier = real.read_bytes()
    with pytest.raises(fxquant.ExportError, match="it is a link"):
        exporter("reference")(link)
    assert real.read_bytes() == earlier and not (tmp_path / "latest.safetensors").exists()


def test_a_companion_may_be_a_folder(tmp_path):
    for text in ("first", "second"):
        with files.staged(tmp_path / "m.acme", lambda _: True) as place:
            place.touch()
            (folder := place.with_name("weights")).mkdir()
            (folder / text).touch()
    assert os.listdir(tmp_path / "weights") == ["second"]


def test_a_plot_without_a_suffix_replaces_only_an_earlier_plot(tmp_path):
    comparison = fxquant.compare(calibrated(Small(), x := images()), [x])
    comparison.plot(tmp_path / "errors")
    comparison.plot(tmp_path / "errors")
    (photo := tmp_path / "photo.png").write_text("the user's")
    with pytest.raises(FileExistsError, match="name it in full"):
        comparison.plot(tmp_path / "photo")
    assert photo.read_text() == "the user's"
