"""Tell a folder's splits from its classes, and refuse one whose images would go unread."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from qat_plugin.data.folders import subfolders
from qat_plugin.data.listing import Walk, check_link, entries, is_image, is_records, plain_name
from qat_plugin.data.source import TEST, TRAINING, VALIDATION
from qat_plugin.errors import QATError, some

IF_CLASSES = "If the folders in {} are the classes, list them all in class_names (--class-names)."


@dataclass(frozen=True)
class Location:
    """The TFRecords of one split in `folder` or, with none, its class folders."""

    folder: Path
    records: list[Path] = field(default_factory=list)


@dataclass(frozen=True)
class Layout:
    training: Location | None
    validation: Location | None
    # What lies beside the two.
    unread: list[Path]


def layout_of(path: Path, class_names: Sequence[str] | None) -> Layout:
    """Data without splits is all for training. `class_names` settle that the folders in `path` are no splits."""
    inside = _checked_entries(path)
    folders = subfolders(path)
    if class_names and {plain_name(str(name)) for name in class_names} == {plain_name(f.name) for f in folders}:
        return Layout(Location(path), None, [])
    splits = [_split_in(path, folders, names) for names in (TRAINING, VALIDATION)]
    if not any(splits):
        location, unread = _whole(path)
        return Layout(location, None, unread)
    taken = {entry for split in splits for entry in split}
    # Beside a validation split, a test split is kept apart on purpose.
    spare = TEST if splits[1] and not is_named(splits[1][0], TEST) else ()
    unread = [entry for entry in inside if entry not in taken and not is_named(entry, spare)]
    locations: list[Location | None] = []
    for split in splits:
        if split and split[0].is_dir():
            location, beside = _whole(split[0])
            locations.append(location)
            unread += beside
        else:
            locations.append(Location(path, split) if split else None)
    return Layout(locations[0], locations[1], unread)


def require_all_read(path: Path, unread: Iterable[Path], read: Sequence[Path]) -> None:
    """`read` holds the paths that the examples came from, such as a validation folder that was given apart."""
    walk = Walk(path)
    used = {place.resolve() for place in read}
    left = [entry for entry in unread if walk.finds_examples(entry) and entry.resolve() not in used]
    if not left:
        return
    names = some([plain_name(str(entry.relative_to(path))) for entry in left])
    raise QATError(
        f"The examples in {path} would be read without {names}. To use those, move them into a class or a split, or "
        "pass a validation split as validation_data (--validation-data). Otherwise move them away, or pass the "
        "training folder alone." + (f" {IF_CLASSES.format(path)}" if any(entry.is_dir() for entry in left) else "")
    )


def _checked_entries(folder: Path) -> list[Path]:
    inside = entries(folder)
    for entry in inside:
        check_link(entry)
    return inside


def is_named(path: Path, names: Sequence[str]) -> bool:
    """As `train`, `seg_train` and `TrainSet` are."""
    return any(re.search(f"(?<![a-z]){name}(data|images)?(set)?(?![a-z])", path.name.lower()) for name in names)


def _split_in(path: Path, folders: list[Path], names: tuple[str, ...]) -> list[Path]:
    """The split's files of records or its one folder, if it has either."""
    others = [folder for folder in folders if not is_named(folder, TRAINING + VALIDATION)]
    records = list(filter(is_records, entries(path)))
    for name in names:
        if files := [file for file in records if is_named(file, [name])]:
            return files
        named = [f for f in folders if f.name.lower() == name] or [f for f in folders if is_named(f, [name])]
        # "train" and "test tube" are classes too. A split has folders in it, or nothing but splits beside it.
        named = [f for f in named if not others or any(e.is_dir() or is_records(e) for e in entries(f))]
        if not named:
            continue
        rivals = named[1:] + [other for other in others if any(map(is_image, entries(other)))]
        if rivals:
            raise QATError(
                f"{named[0]} looks like a split, but beside it are {some([rival.name for rival in rivals])}. If it is "
                f"one, pass it alone, and any other as validation_data (--validation-data). {IF_CLASSES.format(path)}"
            )
        return named
    return []


def _whole(folder: Path) -> tuple[Location, list[Path]]:
    """All of `folder` as one split, and what that leaves unread."""
    inside = _checked_entries(folder)
    inner = folder / folder.name
    # An archive often unpacks into a second folder of its own name.
    if [entry for entry in inside if entry.is_dir()] == [inner] and inner.resolve() != folder.resolve():
        location, unread = _whole(inner)
        return location, unread + [entry for entry in inside if entry != inner]
    records = list(filter(is_records, inside))
    unread = sorted(set(inside).difference(records)) if records else []
    return Location(folder, records), unread
