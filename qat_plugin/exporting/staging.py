"""Write a file or a folder whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from qat_plugin.errors import QATError
from qat_plugin.exporting.earlier_export import foreign_entry, is_exported_file, mentions


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise QATError(f"Cannot write {path}: {reason}. Choose a writable place with enough room.") from error


def check_destination(path: Path, is_folder: bool) -> None:
    """Raises unless the place is free, or holds only an earlier export."""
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
        if foreign := foreign_entry(path):
            raise QATError(
                f"{path} holds files that are no part of an earlier export, such as {foreign}. Choose a new folder."
            )
    elif path.exists() and not is_exported_file(path):
        raise _in_the_way(path)


def _in_the_way(path: Path) -> QATError:
    return QATError(f"{path} exists, and qat-plugin did not export it. Choose another path, or delete that file.")


@contextlib.contextmanager
def staged(path: Path, *, is_owned: bool = False) -> Iterator[Path]:
    """A place to write beside `path`. It takes `path`'s place if the block ends without an error.

    So does its `data_file`, if there is one. It replaces only an earlier export, unless the file `is_owned`, as those
    of a run's folder are.
    """
    path = path.resolve()
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".qat-", dir=path.parent) as folder:
            draft = Path(folder, "draft", path.name)
            draft.parent.mkdir()
            yield draft
            if not is_owned:
                # Writing takes minutes, in which something else may have been put there.
                _check_destination(path, draft.is_dir())
            moves = [(data_file(draft), data_file(path))] if data_file(draft).exists() else []
            had_data = _has_data_file(path)
            if moves and data_file(path).exists() and not had_data:
                raise _in_the_way(data_file(path))
            _put_in_place([*moves, (draft, path)], Path(folder, "earlier"))
            if had_data and not moves:
                data_file(path).unlink()


def data_file(path: Path) -> Path:
    """Where a file that is too large for its format has its weights."""
    return path.with_name(f"{path.name}.data")


def _has_data_file(path: Path) -> bool:
    return data_file(path).is_file() and mentions(path, os.fsencode(data_file(path).name))


def remove_export(path: Path) -> None:
    """Delete an earlier export, with its `data_file`. Anything else at `path` stays, and so does a link."""
    if path.is_symlink():
        return
    if path.is_dir() and foreign_entry(path) is None:
        shutil.rmtree(path)
    elif is_exported_file(path):
        if _has_data_file(path):
            data_file(path).unlink()
        path.unlink()


def _put_in_place(moves: list[tuple[Path, Path]], earlier: Path) -> None:
    """Make all the moves or none. The last is atomic if it moves a file, and a failure undoes those before it."""
    with contextlib.ExitStack() as undo:
        for index, (draft, path) in enumerate(moves, 1):
            if path.exists() and (draft.is_dir() or index < len(moves)):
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
