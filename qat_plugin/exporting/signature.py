"""The inputs and batch sizes that a file takes. This module needs no Keras."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qat_plugin.errors import QATError
from qat_plugin.ir.program import Shape

Run = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


@dataclass(frozen=True)
class BatchSizes:
    smallest: int
    usual: int
    largest: int

    @classmethod
    def parse(cls, value: Any) -> "BatchSizes":
        sizes = list(value) if isinstance(value, Sequence) else [value] * 3
        whole = all(isinstance(size, int | np.integer) and not isinstance(size, bool) for size in sizes)
        if len(sizes) != 3 or not whole or not 1 <= sizes[0] <= sizes[1] <= sizes[2]:
            raise QATError(f"batch_size is a positive number, or a rising (min, opt, max), but got {value!r}.")
        return cls(*map(int, sizes))

    @property
    def fixed(self) -> int | None:
        return self.largest if self.smallest == self.largest else None

    def require_fit(self, fixed: int | None) -> None:
        """`fixed` is the batch size that a file was exported with, if any."""
        if fixed not in (None, self.fixed):
            raise QATError(f"The export's batch size is fixed at {fixed}. For {self}, export it without batch_size.")

    def __str__(self) -> str:
        return str(self.fixed or f"{self.smallest} to {self.largest}, tuned for {self.usual}")


@dataclass(frozen=True)
class Input:
    name: str
    shape: Shape
    dtype: str

    # The smallest, usual and largest size of each free axis but the batch's, if those were given.
    ranges: tuple[tuple[int, int, int], ...] = ()

    @property
    def has_ranges(self) -> bool:
        return len(self.ranges) == self.shape[1:].count(None)

    def sized(self, batch_size: int, which: int) -> tuple[int, ...]:
        """The shape with each free axis at its smallest, usual or largest size, for `which` of 0, 1 or 2."""
        ranges = iter(self.ranges)
        return batch_size, *(size or next(ranges)[which] for size in self.shape[1:])

    def zeros(self, batch_size: int) -> np.ndarray:
        shape = self.sized(batch_size, -1) if self.has_ranges else (batch_size, *filter(None, self.shape[1:]))
        return np.zeros(shape, self.dtype)


def resized(inputs: Sequence[np.ndarray], count: int) -> list[np.ndarray]:
    return [array[np.arange(count) % len(array)] for array in inputs]


def in_allowed_batches(run: Run, sizes: BatchSizes | None) -> Run:
    if sizes is None:
        return run

    def split(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = []
        for start in range(0, len(inputs[0]), sizes.largest):
            part = [array[start : start + sizes.largest] for array in inputs]
            count = len(part[0])
            results.append([output[:count] for output in run(resized(part, max(count, sizes.smallest)))])
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    return split
