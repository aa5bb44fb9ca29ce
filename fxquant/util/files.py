"""The one way in which files are written: whole, or not at all."""

import contextlib
import errno
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

FilePath = str | os.PathLike[str]


def user_path(path: FilePath) -> Path:
    """A path as a user typed it, in which ``~`` is the home folder."""
    return Path(os.path.expanduser(path))


class TemporaryFolder:
    """It is removed when nothing refers to it any more."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="fxquant-"))
        self.remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


@contextlib.contextmanager
def staged(path: FilePath, may_replace: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """Yields a place to write ``path``, and moves what is written there once the block succeeds.

    Files written beside that place move too. The user has not named those, so an existing one
    is replaced only if ``may_replace`` says so. A replaced file keeps its mode, and a link
    keeps pointing to it. Any ``OSError`` leaves all earlier files as they were.
    """
    path = user_path(path)
    is_stream = path.exists() and not (path.is_file() or path.is_dir())  # such as /dev/stdout
    # On the file's own file system, so that moving is atomic.
    home = None if is_stream else os.path.dirname(os.path.realpath(path))
    with tempfile.TemporaryDirectory(prefix=".fxquant-", dir=home) as name:
        (folder := Path(name, "new")).mkdir()
        yield folder / path.name
        if is_stream:
            path.write_bytes((folder / path.name).read_bytes())
            return
        # The named file goes last, so that it never refers to one that is not there yet.
        written = sorted(folder.iterdir(), key=lambda file: file.name == path.name)
        moves = {file: Path(os.path.realpath(path.with_name(file.name))) for file in written}
        if path.is_symlink() and not all(path.with_name(f.name).is_symlink() for f in written):
            problem = f"it is a link, and {written[0].name} belongs beside the file itself"
            raise OSError(errno.EINVAL, problem, str(path))
        for file, destination in moves.items():
            if destination.exists():
                is_allowed = file.name == path.name or may_replace(path.with_name(file.name))
                _check_replaceable(destination, is_allowed, file.is_dir())
            if file.is_file():
                _finish(file, destination, Path(name, "mode"))
        _move_all(moves, Path(name))


def write_text(path: FilePath, text: str) -> None:
    with staged(path) as place:
        place.write_text(text, encoding="utf-8")


def _check_replaceable(file: Path, is_allowed: bool, by_folder: bool) -> None:
    if file.is_dir() and not by_folder:
        raise IsADirectoryError(errno.EISDIR, f"{file.name} is a folder", str(file))
    if not is_allowed:
        problem = f"it would replace {file.name} beside it, which is not part of an earlier export"
        raise FileExistsError(errno.EEXIST, problem, str(file))
    if not os.access(file, os.W_OK):
        raise PermissionError(errno.EACCES, f"{file.name} is read-only", str(file))


def _finish(file: Path, destination: Path, probe: Path) -> None:
    with file.open("r+b") as stream:
        os.fsync(stream.fileno())
    probe.touch()  # shows the mode of a new file, which some writers narrow to the owner
    shutil.copymode(destination if destination.exists() else probe, file)


def _move_all(moves: dict[Path, Path], spare: Path) -> None:
    *companions, (last, last_destination) = moves.items()
    with contextlib.ExitStack() as undo:
        for file, destination in companions:
            if destination.exists():
                earlier = shutil.move(destination, spare / f"earlier-{file.name}")
                undo.callback(shutil.move, earlier, destination)
            if file.is_dir():
                undo.callback(shutil.rmtree, destination, ignore_errors=True)
            else:
                undo.callback(destination.unlink, missing_ok=True)
            shutil.move(file, destination)
        last.replace(last_destination)
        undo.pop_all()
