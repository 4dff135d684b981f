"""How far a file's outputs are from the expected ones."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from qat_plugin.errors import QATError
from qat_plugin.numerics.error import relative, squares

ALWAYS_ACCEPTED = 0.03
# Outputs that are further apart confirm nothing, however sensitive the model is.
NEVER_CONFIRMED = 0.25


class Errors:
    def __init__(self) -> None:
        self._sums: dict[int, Any] = defaultdict(float)

    @classmethod
    def between(cls, expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> float:
        errors = cls()
        errors.add(expected, actual)
        return errors.worst

    def add(self, expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> None:
        for index, (ours, theirs) in enumerate(zip(expected, actual, strict=True)):
            if ours.shape != theirs.shape:
                raise QATError(f"The export's output {index} has the shape {theirs.shape}, not {ours.shape}.")
            self._sums[index] += squares(ours, theirs)

    @property
    def worst(self) -> float:
        return float(np.max([relative(sums) for sums in self._sums.values()], initial=0))
