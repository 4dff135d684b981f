"""Find the training and the validation examples behind a path."""

import re
from pathlib import Path

import numpy as np

from qat_plugin.data.arrays import open_arrays
from qat_plugin.data.folders import entries, open_folder
from qat_plugin.data.records import open_records
from qat_plugin.data.source import Source
from qat_plugin.errors import QATError

_TRAINING, _VALIDATION = ("train", "training"), ("val", "valid", "validation", "test")
_RECORDS = re.compile(r".*(\.tfrec(ords?)?|[-_]\d+-of-\d+)", re.IGNORECASE)


def open_split(path: Path, shape: tuple[int, ...], *, training: bool) -> Source:
    """The split that is asked for or, where `path` has only one, that one."""
    found = _open(path, shape, [_TRAINING, _VALIDATION] if training else [_VALIDATION, _TRAINING], just_one=True)
    return found[0]


def open_splits(path: Path, shape: tuple[int, ...], validation: Path | None, share: float) -> tuple[Source, Source]:
    """Where there are no validation examples, `share` of each class is held out."""
    if validation is not None:
        return open_split(path, shape, training=True), open_split(validation, shape, training=False)
    found = _open(path, shape, [_TRAINING, _VALIDATION], just_one=False)
    return (found[0], found[1]) if len(found) == 2 else _held_out(found[0], share)


def _open(path: Path, shape: tuple[int, ...], splits: list[tuple[str, ...]], just_one: bool) -> list[Source]:
    if not path.exists():
        raise QATError(f"There is no {path}. Give a folder of class folders, an .npz file or TFRecord files.")
    found: list[Source]
    if path.is_dir():
        inside = entries(path)
        groups = [group for names in splits if (group := _entries_of(names, inside))]
        groups = groups[: 1 if just_one else 2] or [list(filter(_is_records, inside)) or [path]]
        found = [_source(path, group, shape) for group in groups]
    elif _is_records(path):
        found = [open_records(path, [path], shape)]
    else:
        found = [source for source in open_arrays(path, shape, splits) if source is not None]
    for source in found:
        if not len(source):
            raise QATError(f"{source.path} holds no examples. Check the path.")
    return found


def _is_records(path: Path) -> bool:
    return path.is_file() and bool(_RECORDS.fullmatch(path.name))


def _entries_of(names: tuple[str, ...], inside: list[Path]) -> list[Path]:
    """The split's folder, or its TFRecord files."""
    folders = {entry.name.lower(): entry for entry in inside if entry.is_dir()}
    # CIFAR-100 has a class called "train". Beside a split, few folders are anything but splits.
    others = folders.keys() - {*_TRAINING, *_VALIDATION}
    for name in names:
        if name in folders and (len(others) < len(folders) - 1 or _holds_a_split(folders[name])):
            return [folders[name]]
        if files := [e for e in inside if _is_records(e) and name in re.findall("[a-z]+", e.name.lower())]:
            return files
    return []


def _holds_a_split(folder: Path) -> bool:
    return any(entry.is_dir() or _is_records(entry) for entry in entries(folder))


def _source(path: Path, group: list[Path], shape: tuple[int, ...]) -> Source:
    if not group[0].is_dir():
        return open_records(path, group, shape)
    files = list(filter(_is_records, entries(group[0])))
    return open_records(group[0], files, shape) if files else open_folder(group[0], shape)


def _held_out(source: Source, share: float) -> tuple[Source, Source]:
    if not 0 < share < 1:
        raise QATError(f"validation_split must lie between 0 and 1, such as 0.1, but is {share}.")
    # The same examples under every seed, so that runs compare.
    order = np.random.default_rng(0).permutation(len(source))
    order = order[np.argsort(source.labels[order], kind="stable")]
    held = np.zeros(len(source), bool)
    for members in np.split(order, np.unique(source.labels[order], return_index=True)[1][1:]):
        held[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
    if not held.any():
        raise QATError(f"{source.path} has one example a class, so none can be held out for validation. Add more.")
    return source.subset(np.flatnonzero(~held)), source.subset(np.flatnonzero(held))
