"""Choose a step from a stream of values, in memory that does not grow with the stream."""

import numpy as np

from qat_plugin.numerics.grid import MIN_STEP, Grid

METHODS = ("max", "percentile", "mse")
_BINS = 2**16


class Histogram:
    """Counts by the upper 16 bits of a float32: bins under 0.8% wide at any magnitude, fixed in advance."""

    def __init__(self) -> None:
        self.peak = 0.0
        self._bins = np.zeros(0, np.uint32)
        self._counts = np.zeros(0, np.int64)

    def add(self, values: np.ndarray, peak: float) -> None:
        """Count `values`, a sample of a tensor whose largest magnitude is `peak`."""
        self.peak = max(self.peak, peak)
        counts = np.bincount(values.astype(np.float32).ravel().view(np.uint32) >> 16, minlength=_BINS)
        counts[self._bins] += self._counts
        # Zero is exact on every grid, so it says nothing about the range.
        counts[[0, _BINS // 2]] = 0
        self._bins = np.flatnonzero(counts).astype(np.uint32)
        self._counts = counts[self._bins]

    def step(self, grid: Grid, method: str, percentile: float = 100.0) -> float:
        limit = self.peak or 1.0
        if self._bins.size and method != "max":
            centres = np.clip(((self._bins << 16) | 0x8000).view(np.float32).astype(float), -limit, limit)
            if method == "mse":
                limit = self._least_error(centres, grid)
            elif percentile < 100:
                limit = self._percentile(np.abs(centres), percentile)
        return max(grid.step_for(limit), MIN_STEP)

    def _percentile(self, magnitudes: np.ndarray, percentile: float) -> float:
        order = np.argsort(magnitudes)
        below = np.cumsum(self._counts[order])
        return float(magnitudes[order][np.searchsorted(below, below[-1] * percentile / 100)])

    def _least_error(self, centres: np.ndarray, grid: Grid) -> float:
        limits = self.peak * np.geomspace(1, 2**-8, 257)
        steps = limits[:, None] / grid.high
        errors = np.clip(np.round(centres / steps), grid.low, grid.high) * steps - centres
        return float(limits[np.argmin(errors**2 @ self._counts)])
