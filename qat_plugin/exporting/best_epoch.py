"""Keep a run's best epoch on disk while it trains, so that the run still knows it after a stop and a resume."""

import contextlib
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qat_plugin.exporting.staging import staged


class Best(NamedTuple):
    # Lower is better.
    score: float
    weights: list[np.ndarray]


class BestEpochFolder:
    """`figure` tells what the scores are of."""

    def __init__(self, path: Path, figure: str) -> None:
        self.path = path
        self._figure = figure
        self._best = path / "best.npz"
        self._epochs = path / "epochs.txt"

    def write(self, best: Best) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with staged(self._best, is_owned=True) as draft, draft.open("wb") as file:
            np.savez(file, *best.weights, score=best.score, figure=self._figure)

    def read(self) -> Best | None:
        """None if there is none, or it was chosen by another figure."""
        if not self._best.is_file():
            return None
        with np.load(self._best) as arrays:
            if arrays["figure"] != self._figure:
                return None
            return Best(float(arrays["score"]), [arrays[key] for key in arrays if key.startswith("arr_")])

    def add_epoch(self, weights: Sequence[np.ndarray]) -> None:
        with self._epochs.open("a", encoding="ascii") as file:
            print(_fingerprint(weights), file=file)

    def has_epoch(self, weights: Sequence[np.ndarray]) -> bool:
        """Whether an epoch of its run ended with these weights."""
        return self._epochs.is_file() and _fingerprint(weights) in self._epochs.read_text(encoding="ascii").split()

    def remove(self) -> None:
        for file in self._best, self._epochs:
            file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.path.rmdir()


def _fingerprint(weights: Sequence[np.ndarray]) -> str:
    checksum = 0
    for array in weights:
        checksum = zlib.crc32(np.ravel(array).view(np.uint8).data, checksum)
    return str(checksum)
