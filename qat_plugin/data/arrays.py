"""An .npz file of inputs and labels."""

import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qat_plugin.data.folders import plain_name
from qat_plugin.data.source import Source
from qat_plugin.errors import QATError

_KEYS = ("x", "images", "arr_0"), ("y", "labels", "arr_1")


@dataclass(frozen=True, eq=False, kw_only=True)
class Arrays(Source):
    """Its items are row numbers, so that a subset copies nothing."""

    rows: np.ndarray

    def read(self, item: int) -> np.ndarray:
        return self.rows[item]


def read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            return dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise QATError(f"Cannot read {path}: {error}. Write it with numpy.savez(path, x=inputs, y=labels).") from error


def pair_in(arrays: dict[str, np.ndarray], splits: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray] | None:
    """The inputs and labels of the first of `splits` that has both. The split "" is that of the bare names."""
    by_key = {key.lower(): array for key, array in arrays.items()}
    for split in splits:
        forms = [f"{{}}_{split}", f"{split}_{{}}"] if split else ["{}"]
        x, y = ([key for word in words for form in forms if (key := form.format(word)) in by_key] for words in _KEYS)
        if x and y:
            return by_key[x[0]], by_key[y[0]]
    return None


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
    if rows.ndim == 4 and len(shape) == 3 and (rows.shape[-1], shape[-1]) in ((1, 1), (1, 3), (3, 3), (4, 3), (4, 4)):
        return np.broadcast_to(rows[..., : shape[-1]], (*rows.shape[:-1], shape[-1]))
    raise QATError(f"{path} has examples of shape {x.shape[1:]}, but the input takes {shape}. Store them like that.")


def _labels(path: Path, y: np.ndarray) -> np.ndarray:
    numbers = y.dtype.kind in "biuf"
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and numbers and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        y = y.argmax(axis=1)
    if y.ndim != 1 or (numbers and not (y == np.round(y.astype(float))).all()):
        raise QATError(f"The labels in {path} are not classes. Give each example one number, name or one-hot row.")
    if numbers:
        return y.astype(int)
    return np.array([plain_name(name.decode() if isinstance(name, bytes) else str(name)) for name in y])
