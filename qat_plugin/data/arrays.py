"""An .npz file of inputs and labels."""

import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qat_plugin.data.faintness import picture_is_in_alpha
from qat_plugin.data.listing import plain_name
from qat_plugin.data.source import TEST, TRAINING, VALIDATION, Source
from qat_plugin.errors import QATError, some

Pair = tuple[np.ndarray, np.ndarray]
_INPUT_KEYS = ("x", "images", "arr_0")
_LABEL_KEYS = ("y", "labels", "arr_1")


@dataclass(frozen=True, eq=False, kw_only=True)
class Arrays(Source):
    """Its items are row numbers, so that a subset copies nothing."""

    rows: np.ndarray

    def read(self, item: int) -> np.ndarray:
        return self.rows[item]

    def content(self) -> Iterator[bytes]:
        return (self.rows[item].astype("<f4").tobytes() for item in self.items)


def read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            stored = np.lib.npyio.NpzFile(file, allow_pickle=False)
            return {key: _array(path, stored, key) for key in stored}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise QATError(f"Cannot read {path}: {error}. Write it with numpy.savez(path, x=inputs, y=labels).") from error
    except MemoryError as error:
        raise QATError(f"{path} does not fit in memory: {error}. Store fewer examples, or image files.") from error


def _array(path: Path, stored: np.lib.npyio.NpzFile, key: str) -> np.ndarray:
    try:
        return np.asarray(stored[key])
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise QATError(
            f"Cannot read {key!r} in {path}: it holds Python objects, and loading those could run code. Give "
            "numpy.savez arrays of one type, such as labels.astype(str), and images of one size."
        ) from error


def splits_in(path: Path, arrays: dict[str, np.ndarray]) -> tuple[Pair | None, Pair | None]:
    """The training and the validation split."""
    training, validation = pair_in(arrays, (*TRAINING, "")), pair_in(arrays, VALIDATION)
    if not (first := training or validation):
        raise QATError(f"{path} has the arrays {list(arrays)}. Name them x and y, or x_train, y_train, x_val, y_val.")
    # A test split is kept apart on purpose.
    known = {id(x) for pair in (training, validation, pair_in(arrays, TEST)) for x in pair or ()}
    example_shape = first[0].shape[1:]
    others = {key: x for key, x in arrays.items() if id(x) not in known}
    unread = [key for key, x in others.items() if x.ndim > 1 and x.shape[1:] == example_shape]
    if unread:
        raise QATError(
            f"The examples in {path} would be read without {some(unread)}. To use those, join them to the training "
            "arrays, or name them x_val with labels y_val. Otherwise leave them out."
        )
    return training, validation


def pair_in(arrays: dict[str, np.ndarray], splits: tuple[str, ...]) -> Pair | None:
    """The inputs and labels of the first of `splits` that has both. The split "" is that of the bare names."""
    by_key = {key.lower(): array for key, array in arrays.items()}
    for split in splits:
        forms = [f"{{}}_{split}", f"{split}_{{}}"] if split else ["{}"]
        x = _first_named(by_key, _INPUT_KEYS, forms)
        y = _first_named(by_key, _LABEL_KEYS, forms)
        if x is not None and y is not None:
            return x, y
    return None


def _first_named(arrays: dict[str, np.ndarray], words: tuple[str, ...], forms: list[str]) -> np.ndarray | None:
    keys = (form.format(word) for word in words for form in forms)
    return next((arrays[key] for key in keys if key in arrays), None)


def open_arrays(path: Path, x: np.ndarray, y: np.ndarray, shape: tuple[int, ...]) -> Arrays:
    if not (x.ndim and y.ndim and len(x) == len(y)):
        raise QATError(f"{path} has inputs of shape {x.shape} and labels of shape {y.shape}. Give one label to each.")
    if x.dtype.kind not in "biuf" or not np.isfinite(x).all():
        raise QATError(f"{path} holds NaN, infinity or text among its inputs. Remove or repair those examples.")
    return Arrays(path, shape, np.arange(len(x)), _labels(path, y), rows=_fitted(path, x, shape))


def _fitted(path: Path, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    rows = x[..., None] if x.ndim == len(shape) else x
    if rows.shape[1:] == shape:
        return rows
    # (1024, 3) is a flattened colour image, not a gray one that is three pixels wide.
    flattened = x.ndim == 3 and min(x.shape[1:]) <= 4 < max(x.shape[1:]) and x.shape[1:] != shape[:2]
    are_images = rows.ndim == 4 and len(shape) == 3 and not flattened
    if are_images and (rows.shape[-1], shape[-1]) in ((1, 1), (1, 3), (3, 3), (4, 3), (4, 4)):
        if rows.shape[-1] > shape[-1]:
            _require_colour(path, rows)
        return np.broadcast_to(rows[..., : shape[-1]], (*rows.shape[:-1], shape[-1]))
    raise QATError(f"{path} has examples of shape {x.shape[1:]}, but the input takes {shape}. Store them like that.")


def _require_colour(path: Path, rgba: np.ndarray) -> None:
    spans = rgba.max(axis=(1, 2)).astype(float) - rgba.min(axis=(1, 2))
    if 2 * sum(picture_is_in_alpha(span[:3].max(), span[3]) for span in spans) > len(spans):
        raise QATError(
            f"The images in {path} have their picture in the alpha channel, which the input lacks. Store them on the "
            "background that the model was trained with: 255 - x[..., 3] is black ink on white."
        )


def _labels(path: Path, y: np.ndarray) -> np.ndarray:
    numbers = y.dtype.kind in "biuf"
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and numbers and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        y = y.argmax(axis=1)
    if y.ndim != 1 or (numbers and not (np.isfinite(y) & (y == np.round(y.astype(float)))).all()):
        raise QATError(f"The labels in {path} are not classes. Give each example one number, name or one-hot row.")
    if numbers:
        return y.astype(int)
    try:
        names = np.array([plain_name(name.decode() if isinstance(name, bytes) else str(name)) for name in y])
    except UnicodeError as error:
        raise QATError(
            f"The label {error.args[1]!r} in {path} is not UTF-8. Save the labels as text, for example as "
            'numpy.char.decode(labels, "latin-1").'
        ) from error
    return names
