"""A folder of images, with one folder a class."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from qat_plugin.data.decoding import decode, require_image_shape, require_readable
from qat_plugin.data.source import Source
from qat_plugin.errors import QATError, some

# Pillow reads no HEIC. It is listed so that a phone's photos are named in an error, and not passed over.
_IMAGE_SUFFIX = re.compile(r"\.(avif|bmp|gif|hei[cf]|jfif|jpe?g|jpe|p[gp]m|png|tiff?|webp)", re.IGNORECASE)
_LITTER = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini"}


class Folder(Source):
    def read(self, item: Path) -> np.ndarray:
        return decode(item, self.shape[-1])

    def check(self) -> None:
        require_readable(((str(path), path) for path in self.items), len(self))


def plain_name(name: str) -> str:
    """macOS stores an accented letter as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def is_image(file: Path) -> bool:
    return bool(_IMAGE_SUFFIX.fullmatch(file.suffix))


def entries(folder: Path) -> list[Path]:
    """In the order of their names, without what systems and editors leave behind."""
    try:
        names = [name for name in os.listdir(folder) if not name.startswith(".") and name.lower() not in _LITTER]
    except OSError as error:
        raise QATError(f"Cannot read {folder}: {error.strerror}. Check its permissions.") from error
    return [folder / name for name in sorted(names, key=plain_name)]


def open_folder(path: Path, shape: tuple[int, ...]) -> Folder:
    """Without class folders, the images are all of one class, which is enough to calibrate on."""
    require_image_shape(shape, path)
    inside = [entry for entry in entries(path) if not _is_a_run(entry)]
    classes = {plain_name(entry.name): list(_files(entry)) for entry in inside if entry.is_dir()}
    loose = [entry for entry in inside if not entry.is_dir()]
    if not classes:
        classes, loose = {"": loose}, []
    images = {name: list(filter(is_image, files)) for name, files in classes.items()}
    if empty := [str(path / name) for name, files in images.items() if not files]:
        raise QATError(f"There is no image in {some(empty)}. Each folder in {path} is a class: fill or remove it.")
    items = [file for files in images.values() for file in files]
    labels = np.repeat(list(images), list(map(len, images.values())))
    others = sorted({*loose, *(file for files in classes.values() for file in files)}.difference(items))
    return Folder(path, shape, np.array(items, object), labels, others)


def _is_a_run(folder: Path) -> bool:
    """`qat-plugin train` may be run from among the images."""
    return (folder / "metrics.json").exists() and (folder / "settings.json").exists()


def _files(folder: Path) -> Iterator[Path]:
    for entry in entries(folder):
        yield from _files(entry) if entry.is_dir() else [entry]
