"""A folder of images, with one folder a class."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qat_plugin.data.cache import content_hashes, stamp
from qat_plugin.data.checking import require_readable
from qat_plugin.data.decoding import decode, require_image_shape
from qat_plugin.data.listing import Walk, entries, is_image, plain_name
from qat_plugin.data.source import Source
from qat_plugin.errors import QATError, some


@dataclass(frozen=True, eq=False, kw_only=True)
class Folder(Source):
    """Its items are paths as text, which take a tenth of the time and memory of `Path` objects."""

    # The names of the subfolders that every class has. They could be the real classes.
    inner_names: list[str]

    def read(self, item: str) -> np.ndarray:
        return decode(item, self.shape[-1])

    def check(self) -> None:
        require_readable(self.path, list(map(stamp, self.items)), lambda at: (self.items[at],) * 2, self.shape[-1])

    def content(self) -> Iterator[bytes]:
        # Both splits may lie in one folder, so the first file tells their caches apart.
        hashes = content_hashes(self.items.tolist(), self.path.resolve(), *self.items[:1])
        yield np.array(hashes, "<i8").tobytes()


def subfolders(path: Path) -> list[Path]:
    return [entry for entry in entries(path) if entry.is_dir() and not _is_a_run(entry)]


def open_folder(path: Path, shape: tuple[int, ...]) -> Folder:
    """Without class folders, the images are all of one class, which is enough to calibrate on."""
    require_image_shape(shape, path)
    loose = [str(entry) for entry in entries(path) if not entry.is_dir()]
    walk = Walk(path)
    classes: dict[str, list[str]] = {}
    for folder in subfolders(path):
        # Two spellings of an accented letter make two folders of one name.
        classes.setdefault(plain_name(folder.name), []).extend(walk.files(folder))
    if not classes:
        classes, loose = {"": loose}, []
    images = {name: list(filter(is_image, files)) for name, files in classes.items()}
    if empty := [str(path / name) for name, files in images.items() if not files]:
        raise QATError(f"There is no image in {some(empty)}. Each folder in {path} is a class: fill or remove it.")
    items = [file for files in images.values() for file in files]
    labels = np.repeat(list(images), list(map(len, images.values())))
    all_files = set(loose).union(*classes.values())
    others = sorted(map(Path, all_files.difference(items)))
    shared = sorted(set.intersection(*(_inner_names(path, files) for files in images.values())))
    return Folder(path, shape, np.array(items, object), labels, others, inner_names=shared)


def _inner_names(path: Path, files: list[str]) -> set[str]:
    """The names of the folders between a class's folder and its files."""
    folders = map(Path, set(map(os.path.dirname, files)))
    return {plain_name(name) for folder in folders for name in folder.relative_to(path).parts[1:]}


def _is_a_run(folder: Path) -> bool:
    """`qat-plugin train` may be run from among the images."""
    return (folder / "metrics.json").exists() and (folder / "settings.json").exists()
