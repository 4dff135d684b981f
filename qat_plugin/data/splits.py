"""Find the training and the validation examples behind a path."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from qat_plugin.data.arrays import open_arrays, pair_in, read_npz
from qat_plugin.data.folders import entries, is_image, open_folder
from qat_plugin.data.records import is_records, open_records
from qat_plugin.data.source import TRAINING, VALIDATION, Source
from qat_plugin.errors import QATError, some

Shape = tuple[int, ...]
Opener = Callable[[Shape], Source]


def open_split(path: Path, shape: Shape, *, training: bool) -> Source:
    """The split that is asked for or, where `path` has only the other, that one."""
    openers = _find(path)
    return _opened(next(filter(None, openers if training else reversed(openers))), shape)


def open_splits(path: Path, shape: Shape, validation: Path | None, share: float) -> tuple[Source, Source]:
    """Where there are no validation examples, `share` of each class is held out."""
    training, own = _find(path)
    if training is None:
        raise QATError(f"{path} has a validation or test split, but none for training. Put 'train' in that one's name.")
    source = _opened(training, shape)
    if validation is not None:
        return source, open_split(validation, shape, training=False)
    return (source, _opened(own, shape)) if own else _held_out(source, share)


def _opened(opener: Opener, shape: Shape) -> Source:
    if not len(source := opener(shape)):
        raise QATError(f"{source.path} holds no examples. Check the path.")
    return source


def _find(path: Path) -> list[Opener | None]:
    """The training and the validation split. Data without splits is all the first."""
    if not path.exists():
        raise QATError(f"There is no {path}. Give a folder of class folders, an .npz file or TFRecord files.")
    if path.is_dir():
        inside = entries(path)
        found = [_split_in(path, inside, names) for names in (TRAINING, VALIDATION)]
        return found if any(found) else [partial(_open_whole, path), None]
    if is_records(path):
        return [partial(open_records, path, [path]), None]
    arrays = read_npz(path)
    pairs = pair_in(arrays, (*TRAINING, "")), pair_in(arrays, VALIDATION)
    if not any(pairs):
        raise QATError(f"{path} has the arrays {list(arrays)}. Name them x and y, or x_train, y_train, x_val, y_val.")
    return [pair and partial(open_arrays, path, *pair) for pair in pairs]


def _words(path: Path) -> list[str]:
    return re.findall("[a-z]+", path.name.lower())


def _split_in(path: Path, inside: list[Path], names: tuple[str, ...]) -> Opener | None:
    folders = [entry for entry in inside if entry.is_dir()]
    others = [folder for folder in folders if not {*TRAINING, *VALIDATION}.intersection(_words(folder))]
    for name in names:
        if files := [entry for entry in inside if is_records(entry) and name in _words(entry)]:
            return partial(open_records, path, files)
        named = [f for f in folders if f.name.lower() == name] or [f for f in folders if name in _words(f)]
        # "train" and "test tube" are classes too. A split has folders in it, or nothing but splits beside it.
        named = [f for f in named if not others or any(e.is_dir() or is_records(e) for e in entries(f))]
        rivals = named[1:] + [other for other in others if named and any(map(is_image, entries(other)))]
        if rivals:
            raise QATError(
                f"{named[0]} looks like a split, but beside it are {some([rival.name for rival in rivals])}. Give "
                "the split's own folder or, if it is a class, rename it."
            )
        if named:
            return partial(_open_whole, named[0])
    return None


def _open_whole(folder: Path, shape: Shape) -> Source:
    inside = entries(folder)
    # An archive often unpacks into a second folder of its own name.
    if [entry.name for entry in inside if entry.is_dir()] == [folder.name]:
        return _open_whole(folder / folder.name, shape)
    files = list(filter(is_records, inside))
    return open_records(folder, files, shape) if files else open_folder(folder, shape)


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
