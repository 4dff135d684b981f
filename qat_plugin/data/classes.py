"""Number the classes as the model's outputs are, or say how they differ."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from qat_plugin.data.folders import Folder
from qat_plugin.data.layout import is_named
from qat_plugin.data.listing import plain_name
from qat_plugin.data.source import VALIDATION, Source
from qat_plugin.errors import QATError, some, warn

_NEW_HEAD = "Other classes need a new last layer: see recipes/transfer_learning.py or, for a model's name, --new-head."


def numbered(
    sources: Sequence[Source], count: int | None, order: Sequence[str] | None, first_label: int | None
) -> tuple[list[Source], list[str]]:
    """The sources with labels from 0, and the classes' names. `count` is the number of the model's outputs."""
    first = sources[0]
    if count:
        # A single score tells two classes apart.
        count = max(count, 2)
    for source in sources:
        if set(source.labels) == {""}:
            remedy = "Give each class a folder" + ("" if source is first else ", or pass the training folder alone")
            raise QATError(f"{source.path} has no class folders. {remedy}.")
    if order is None:
        _require_no_inner_classes(first, count)
        _require_plain_names(first)
    for source in sources[1:]:
        _require_same(first, source, first_label)
    if first.labels.dtype.kind != "U":
        if order is not None:
            raise QATError(f"The labels of {first.path} are numbers, which have their order. Leave out class_names.")
        labels = np.concatenate([source.labels for source in sources])
        start, count = _numbering(first, int(labels.min()), int(labels.max()), count, first_label)
        from_zero = [replace(source, labels=source.labels - start) for source in sources]
        return from_zero, [str(start + index) for index in range(count)]
    names = _names(first, order, order_matters=count is not None)
    if len(names) < 2:
        raise QATError(f"{first.path} has the one class {names[0]!r}. Give the folder that holds a folder for each.")
    if count not in (None, len(names)):
        raise QATError(
            f"The model tells {count} classes apart, but {first.path} has {len(names)}: {some(names)}. {_NEW_HEAD}"
        )
    number = {name: index for index, name in enumerate(names)}
    return [replace(s, labels=np.array([number[name] for name in s.labels])) for s in sources], names


def _require_no_inner_classes(source: Source, count: int | None) -> None:
    """Splits under unknown names look just like classes that are each sorted into the same folders."""
    if not isinstance(source, Folder) or len(source.inner_names) < 2:
        return
    outer = sorted(set(map(str, source.labels)))
    if any(is_named(Path(name), VALIDATION) for name in source.inner_names):
        doubt = "If those are splits, which would be mixed, move them above the classes, as in train/cat"
    elif count == len(outer) != len(source.inner_names):
        return
    else:
        doubt = (
            "If those are the classes, pass the training folder alone, and the validation folder as validation_data "
            "(--validation-data)"
        )
    raise QATError(
        f"The classes of {source.path} seem to be {some(outer)}, but each has the folders "
        f"{some(source.inner_names)}. {doubt}. If not, list the classes in class_names (--class-names)."
    )


def _require_plain_names(source: Source) -> None:
    """NumPy turns a list of mixed types into text, where 1 and 1.0 differ and a missing value is a name."""
    if isinstance(source, Folder) or source.labels.dtype.kind != "U":
        return
    names = sorted(set(map(str, source.labels)))
    meanings = [name.strip().removesuffix(".0") for name in names]
    repeated = {meaning for meaning, count in Counter(meanings).items() if count > 1}
    suspect = repeated | {"", "nan", "None"}
    if odd := [repr(name) for name, meaning in zip(names, meanings, strict=True) if meaning in suspect]:
        raise QATError(
            f"Each of the labels {some(odd)} in {source.path} would be a class of its own. Spell each class one way, "
            "and leave out the examples that have none. If they are classes, list all in class_names (--class-names)."
        )


def _require_same(training: Source, validation: Source, first_label: int | None) -> None:
    kinds = ["names" if source.labels.dtype.kind == "U" else "numbers" for source in (training, validation)]
    if kinds[0] != kinds[1]:
        raise QATError(
            f"The training labels in {training.path} are {kinds[0]}, but the validation labels in {validation.path} "
            f"are {kinds[1]}. Store both in one way."
        )
    ours, theirs = (set(map(str, np.unique(source.labels))) for source in (training, validation))
    sides = [("training", ours - theirs), ("validation", theirs - ours)]
    lines = [f"only the {side} data has {some(sorted(map(repr, only)))}" for side, only in sides if only]
    if not lines:
        return
    message = f"The classes differ: {', and '.join(lines)}."
    named = training.labels.dtype.kind == "U"
    are_named_apart = named and training.path != validation.path
    has_untrained_class = bool(theirs - ours) and (named or first_label is None)
    # A part of a large data set, or a class with a single example, is no mistake.
    if are_named_apart or has_untrained_class:
        raise QATError(f"{message} Give both the same classes.")
    warn(message)


def _names(source: Source, order: Sequence[str] | None, order_matters: bool) -> list[str]:
    found = sorted(set(map(str, source.labels)), key=_as_keras_sorts)
    if order is None:
        if order_matters and all(name.isdecimal() for name in found) and found != sorted(found, key=int):
            raise QATError(
                f"The classes of {source.path} are numbers, which Keras orders as text: {some(found)}. Say which "
                "order the model's outputs have, with class_names (--class-names)."
            )
        return found
    given = [plain_name(str(name)) for name in order]
    if sorted(given) != sorted(found):
        odd = sorted(set(given).symmetric_difference(found)) or [name for name in found if given.count(name) > 1]
        raise QATError(f"class_names must name each class of {source.path} once, and differs in {some(odd)}.")
    return given


def _as_keras_sorts(name: str) -> str:
    """`plain_name` spells out a byte that is no UTF-8, with a backslash that would sort it before the letters."""
    return re.sub(r"\\x([89a-f][0-9a-f])", lambda byte: chr(0xDC00 + int(byte[1], 16)), name)


def _numbering(source: Source, lowest: int, highest: int, count: int | None, start: int | None) -> tuple[int, int]:
    """The label of the first output, and the number of classes."""
    if start is None and lowest in (0, 1) and count in (None, highest - lowest + 1):
        start = lowest
    if start is not None and lowest >= start and (count is None or highest < start + count):
        return start, count or highest - start + 1
    raise QATError(
        f"The labels of {source.path} run from {lowest} to {highest}"
        + (f", but the model tells {count} classes apart. " if count else ". ")
        + "If they are some of its classes, say which label its first output has, with first_label (--first-label): "
        f"in ImageNet's TFRecords that is 1. {_NEW_HEAD}"
    )
