"""Write a file or a folder whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from qat_plugin.errors import QATError


def check_destination(path: Path, is_folder: bool) -> None:
    if path.is_dir() and not is_folder:
        raise QATError(f"{path} is a folder, but this format is one file. Add a file name.")
    if is_folder and path.exists():
        if not path.is_dir():
            raise QATError(f"{path} is a file, but this format is a folder. Choose another path.")
        # Replacing a folder deletes what is in it.
        own = {"saved_model.pb", "fingerprint.pb", "variables", "assets", "debug", ".DS_Store"}
        if foreign := sorted(entry.name for entry in path.iterdir() if entry.name not in own):
            raise QATError(
                f"{path} holds files that are no part of a SavedModel, such as {foreign[0]}. Choose a new folder."
            )


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A place to write beside `path`. It takes `path`'s place if the block ends without an error."""
    path = path.resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".qat-", dir=path.parent) as folder:
            draft, earlier = Path(folder, "draft"), Path(folder, "earlier")
            yield draft
            try:
                if path.is_dir():
                    path.rename(earlier)
                os.replace(draft, path)
            except BaseException:
                if earlier.exists() and not path.exists():
                    earlier.rename(path)
                raise
    except OSError as error:
        raise QATError(f"Cannot write {path}: {error}. Choose a writable place with enough room.") from error


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
