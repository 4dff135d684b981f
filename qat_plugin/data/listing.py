"""What lies in a folder, following links."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from qat_plugin.errors import QATError, warn

# Pillow reads no HEIC. It is listed so that a phone's photos are named in an error, and not passed over.
_IMAGE_SUFFIX = re.compile(r"\.(avif|bmp|gif|hei[cf]|jfif|jpe?g|jpe|p[gp]m|png|tiff?|webp)", re.IGNORECASE)
# Compressed TFRecords match too, so that they get an error and are not passed over.
_RECORDS = re.compile(r"(.*[-_]\d+-of-\d+|.+\.tfrec\w*)(?P<packing>\.(gz|gzip|zlib|zz))?", re.IGNORECASE)
_SYSTEM_FILES = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini"}


def plain_name(name: str) -> str:
    """macOS stores an accented letter as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def is_image(file: str | Path) -> bool:
    return bool(_IMAGE_SUFFIX.fullmatch(os.path.splitext(file)[1]))


def is_records(path: Path) -> bool:
    """An archive that lies beside its unpacked file does not count."""
    name = _RECORDS.fullmatch(path.name)
    return bool(name and path.is_file() and not (name["packing"] and path.with_suffix("").exists()))


def entries(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _scan(folder)]


def _scan(folder: Path) -> list[os.DirEntry[str]]:
    """In the order of their names, without what systems and editors leave behind."""
    try:
        found = [x for x in os.scandir(folder) if not x.name.startswith(".") and x.name.lower() not in _SYSTEM_FILES]
    except OSError as error:
        raise QATError(f"Cannot read {folder}: {error.strerror}. Check its permissions.") from error
    return sorted(found, key=lambda entry: plain_name(entry.name))


def check_link(entry: Path) -> None:
    """A dead link may have been a whole class or split, unless it is named like a file of another type."""
    if not entry.is_symlink() or os.path.exists(entry):
        return
    message = f"{entry} is a link to {entry.readlink()}, which leads nowhere. Restore its target, or remove the link."
    if not entry.suffix or is_image(entry) or _RECORDS.fullmatch(entry.name):
        raise QATError(message)
    warn(message)


class Walk:
    """Goes through folders below `root`, and through none of them twice."""

    def __init__(self, root: Path) -> None:
        # The path by which each real folder was reached. Those above the root would lead back to it.
        self._reached = {folder: folder for folder in (root.resolve(), *root.resolve().parents)}

    def files(self, folder: Path) -> Iterator[str]:
        """Raises at a link that is dead, or that would have images read again."""
        if (earlier := self._reach(folder)) is not None:
            link = next((p for path in (folder, earlier) for p in (path, *path.parents) if p.is_symlink()), folder)
            raise QATError(
                f"{folder} and {earlier} are one folder, so its images would be read more than once. "
                f"Remove the link {link}."
            )
        # The listing tells each entry's type, so only links cost a call to the disk.
        for entry in _scan(folder):
            if entry.is_symlink():
                check_link(Path(entry))
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            yield from self.files(Path(entry)) if is_folder else [entry.path]

    def finds_examples(self, path: Path) -> bool:
        """Whether `path` holds examples. It will not be read, so a bad link or an unreadable folder is no error."""
        if not os.path.isdir(path):
            return is_image(path) or is_records(path)
        readable = os.access(path, os.R_OK | os.X_OK)
        return readable and self._reach(path) is None and any(map(self.finds_examples, entries(path)))

    def _reach(self, folder: Path) -> Path | None:
        """The path by which it was reached before, if it was."""
        real = folder.resolve()
        earlier = self._reached.get(real)
        self._reached.setdefault(real, folder)
        return earlier
