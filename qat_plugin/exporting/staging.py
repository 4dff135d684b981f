"""Write a file or a folder whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from qat_plugin.errors import QATError


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise QATError(f"Cannot write {path}: {reason}. Choose a writable place with enough room.") from error


def check_destination(path: Path, is_folder: bool) -> None:
    with _writing(path):
        _check_destination(path, is_folder)


def _check_destination(path: Path, is_folder: bool) -> None:
    if path.is_dir() and not is_folder:
        raise QATError(f"{path} is a folder, but this format is one file. Add a file name.")
    if is_folder and path.exists():
        if not path.is_dir():
            raise QATError(f"{path} is a file, but this format is a folder. Choose another path.")
        if os.path.ismount(path.resolve()):
            raise QATError(f"{path} is a mount point, which cannot be replaced. Choose a new folder inside it.")
        # Replacing a folder deletes what is in it.
        own = {"saved_model.pb", "fingerprint.pb", "variables", "assets", "debug", ".DS_Store"}
        if foreign := sorted(entry.name for entry in path.iterdir() if entry.name not in own):
            raise QATError(
                f"{path} holds files that are no part of a SavedModel, such as {foreign[0]}. Choose a new folder."
            )


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A place to write beside `path`. It takes `path`'s place if the block ends without an error.

    So does its `data_file`, if there is one.
    """
    path = path.resolve()
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".qat-", dir=path.parent) as folder:
            draft = Path(folder, "draft", path.name)
            draft.parent.mkdir()
            yield draft
            moves = [(data_file(draft), data_file(path))] if data_file(draft).exists() else []
            _put_in_place([*moves, (draft, path)], Path(folder, "earlier"))


def data_file(path: Path) -> Path:
    """Where a file that is too large for its format has its weights."""
    return path.with_name(f"{path.name}.data")


def _put_in_place(moves: list[tuple[Path, Path]], earlier: Path) -> None:
    """Make all the moves or none. The last is atomic if it moves a file, and a failure undoes those before it."""
    with contextlib.ExitStack() as undo:
        for index, (draft, path) in enumerate(moves, 1):
            if path.is_dir() or (index < len(moves) and path.exists()):
                undo.callback(_put_back, earlier, path)
                path.rename(earlier)
            os.replace(draft, path)
            undo.callback(os.replace, path, draft)
        undo.pop_all()


def _put_back(earlier: Path, path: Path) -> None:
    if earlier.exists() and not path.exists():
        earlier.rename(path)


@contextlib.contextmanager
def trial_place(path: Path) -> Iterator[Path]:
    """A temporary stand-in for `path`, with the same disk and permissions. Errors name `path` instead of it."""
    path = path.resolve()
    with _writing(path):
        nearest = next(folder for folder in path.parents if folder.exists())
        with tempfile.TemporaryDirectory(prefix=".qat-", dir=nearest) as folder:
            try:
                yield folder / path.relative_to(nearest)
            except QATError as error:
                error.args = (str(error).replace(folder + os.sep, os.path.join(nearest, "")),)
                raise


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
