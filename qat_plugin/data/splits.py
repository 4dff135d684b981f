"""Find the training and the validation examples behind a path."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from qat_plugin.data.arrays import open_arrays, read_npz, splits_in
from qat_plugin.data.decoding import allow_large_photos
from qat_plugin.data.folders import open_folder
from qat_plugin.data.layout import IF_CLASSES, Location, layout_of, require_all_read
from qat_plugin.data.listing import check_link, is_records
from qat_plugin.data.records import open_records
from qat_plugin.data.source import Source
from qat_plugin.errors import QATError

Shape = tuple[int, ...]
Opener = Callable[[Shape], Source]


def open_split(path: Path, shape: Shape, class_names: Sequence[str] | None, *, training: bool) -> Source:
    """The split that is asked for or, where `path` has only the other, that one."""
    openers, unread = _find(path, class_names)
    preferred_first = openers if training else openers[::-1]
    opener = next(filter(None, preferred_first))
    source = _opened(opener, shape)
    require_all_read(path, unread + source.ignored, [])
    return source


def open_splits(
    path: Path, shape: Shape, class_names: Sequence[str] | None, validation: Path | None, share: float
) -> tuple[Source, Source]:
    """Where there are no validation examples, `share` of each class is held out."""
    (training, own), unread = _find(path, class_names)
    if training is None:
        raise QATError(
            f"{path} has a validation or test split, but none for training. Put 'train' in that one's name."
            + (f" {IF_CLASSES.format(path)}" if path.is_dir() else "")
        )
    source = _opened(training, shape)
    if validation is not None:
        require_all_read(path, unread + source.ignored, [validation])
        return source, open_split(validation, shape, class_names, training=False)
    other = _opened(own, shape) if own else None
    require_all_read(path, unread + source.ignored + (other.ignored if other else []), [])
    return (source, other) if other else _held_out(source, share)


def _opened(opener: Opener, shape: Shape) -> Source:
    allow_large_photos()
    source = opener(shape)
    if not len(source):
        raise QATError(f"{source.path} holds no examples. Check the path.")
    return source


def _find(path: Path, class_names: Sequence[str] | None) -> tuple[list[Opener | None], list[Path]]:
    """The training and the validation split, and what belongs to neither. Data without splits is all the first."""
    if not path.exists():
        check_link(path)
        raise QATError(f"There is no {path}. Give a folder of class folders, an .npz file or TFRecord files.")
    if path.is_dir():
        layout = layout_of(path, class_names)
        locations = layout.training, layout.validation
        return [partial(_open_location, location) if location else None for location in locations], layout.unread
    if is_records(path):
        return [partial(open_records, path, [path]), None], []
    pairs = splits_in(path, read_npz(path))
    return [partial(open_arrays, path, *pair) if pair else None for pair in pairs], []


def _open_location(location: Location, shape: Shape) -> Source:
    if location.records:
        return open_records(location.folder, location.records, shape)
    return open_folder(location.folder, shape)


def _held_out(source: Source, share: float) -> tuple[Source, Source]:
    if not 0 < share < 1:
        raise QATError(f"validation_split must lie between 0 and 1, such as 0.1, but is {share}.")
    # The same examples under every seed, so that runs compare.
    order = np.random.default_rng(0).permutation(len(source))
    order = order[np.argsort(source.labels[order], kind="stable")]
    held = np.zeros(len(source), bool)
    _, class_starts = np.unique(source.labels[order], return_index=True)
    for members in np.split(order, class_starts[1:]):
        wanted = max(round(share * len(members)), 1)
        count = min(wanted, len(members) - 1)
        held[members[:count]] = True
    if not held.any():
        raise QATError(f"{source.path} has one example a class, so none can be held out for validation. Add more.")
    return source.subset(np.flatnonzero(~held)), source.subset(np.flatnonzero(held))
