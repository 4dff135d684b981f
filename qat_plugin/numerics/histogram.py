"""Choose a scale from a stream of values, in memory that does not grow with the stream."""

from typing import Any

import numpy as np

from qat_plugin.numerics.qtype import MIN_SCALE, QType

METHODS = ("max", "percentile", "mse")
_BINS = 2**16
_SHRINKS = np.geomspace(1, 2**-8, 257)
# A peak is an outlier if it exceeds `_OUTLIER` times the percentile `_BULK`. Convolutional networks reach twice that
# percentile.
_OUTLIER = 4.0
_BULK = 99.9
_PEAKS_KEPT = 8


class Histogram:
    """Counts by the upper 16 bits of a float32: bins under 0.8% wide at any magnitude, fixed in advance."""

    def __init__(self) -> None:
        # The largest per-example peaks, negative in row 0 and positive in row 1: rising magnitudes, and positions.
        self._reach = np.zeros((2, _PEAKS_KEPT))
        self._places = np.zeros((2, _PEAKS_KEPT))
        self._bins = np.zeros(0, np.uint32)
        self._counts = np.zeros(0, np.int64)

    @property
    def lowest(self) -> float:
        return 0.0 - float(self._reach[0, -1])

    @property
    def highest(self) -> float:
        return float(self._reach[1, -1])

    @property
    def peak(self) -> float:
        return max(self.highest, -self.lowest)

    def add(self, values: np.ndarray, lowest: np.ndarray, highest: np.ndarray, places: Any = None) -> None:
        """Count `values`, a sample of a batch. `lowest` and `highest` are each example's extremes, at `places`."""
        reach = np.hstack([self._reach, [-lowest, highest]])
        places = np.hstack([self._places, np.full((2, len(lowest)), np.nan) if places is None else places])
        furthest = np.argsort(reach)[:, -_PEAKS_KEPT:]
        self._reach, self._places = (np.take_along_axis(each, furthest, 1) for each in (reach, places))
        bits = values.astype(np.float32).ravel().view(np.uint32)
        counts = np.bincount(bits >> 16, minlength=_BINS)
        counts[self._bins] += self._counts
        # Zero is exact in every number format, so it says nothing about the range.
        counts[[0, _BINS // 2]] = 0
        self._bins = np.flatnonzero(counts).astype(np.uint32)
        self._counts = counts[self._bins]

    def scale(self, qtype: QType, method: str, percentile: float = 100.0) -> float:
        limit = self.peak or 1.0
        covers_the_peak = method == "max" or (method == "mse" and qtype.covers_the_peak)
        if self._bins.size and not covers_the_peak:
            centres = self._centres(-limit, limit)
            if method == "mse":
                limit = max(self._least_error(centres, qtype), *self._reach_of_outliers(qtype))
            elif percentile < 100:
                limit = self._percentile(np.abs(centres), percentile)
        return max(qtype.scale_for(limit), MIN_SCALE)

    def scale_and_zero_point(self, qtype: QType, method: str, percentile: float = 100.0) -> tuple[float, int]:
        if not qtype.asymmetric or not self.peak:
            return self.scale(qtype, method, percentile), 0
        lowest = self.lowest
        highest = self.highest
        if self._bins.size and method == "mse":
            lowest, highest = self._least_error_ends(qtype)
            below, above = self._reach_of_outliers(qtype)
            lowest = min(lowest, -below)
            highest = max(highest, above)
        elif self._bins.size and method == "percentile" and percentile < 100:
            limit = self._percentile(np.abs(self._centres(lowest, highest)), percentile)
            lowest = max(lowest, -limit)
            highest = min(highest, limit)
        scale, zero_point = qtype.covering(lowest, highest)
        return max(scale, MIN_SCALE), round(zero_point)

    def _centres(self, lowest: float, highest: float) -> np.ndarray:
        return np.clip(((self._bins << 16) | 0x8000).view(np.float32).astype(float), lowest, highest)

    def _reach_of_outliers(self, qtype: QType) -> list[float]:
        """How far below and above zero an 8-bit range must reach for a position that towers over all others.

        Least squared error would clip it for a finer scale, above all in a large tensor. But peaks that keep
        to one place are no accident: they are a class token's large channel, or a sparse feature. Peaks that wander
        are a long tail, and covering those doubles the error of a vision transformer.
        """
        bulk = self._percentile(np.abs(self._centres(self.lowest, self.highest)), _BULK)
        ends = []
        for reach, places in zip(self._reach, self._places, strict=True):
            is_outlier = (reach > _OUTLIER * bulk) & (not qtype.is_coarse)
            at_same_place = ((places[:, None] == places) & is_outlier).sum(1)
            recurs = at_same_place >= max(2, is_outlier.sum() / 3)
            ends.append(float(reach[is_outlier & recurs].max(initial=0)))
        return ends

    def _least_error_ends(self, qtype: QType) -> tuple[float, float]:
        """Searches one end at a time."""
        extremes = (self.lowest, self.highest)
        centres = self._centres(self.lowest, self.highest)
        ends = np.array(extremes)
        only_side = 1 if self.highest > 0 else 0
        sides = (1, 0, 1) if all(extremes) else (only_side,)
        for side in sides:
            candidates = np.tile(ends, (len(_SHRINKS), 1))
            candidates[:, side] = extremes[side] * _SHRINKS
            scales, zeros = qtype.covering(candidates[:, :1], candidates[:, 1:])
            zeros = np.round(zeros)
            qvalues = np.clip(np.round(centres / scales), -zeros, qtype.high - zeros)
            ends = candidates[np.argmin((qvalues * scales - centres) ** 2 @ self._counts)]
        return float(ends[0]), float(ends[1])

    def _percentile(self, magnitudes: np.ndarray, percentile: float) -> float:
        order = np.argsort(magnitudes)
        below = np.cumsum(self._counts[order])
        return float(magnitudes[order][np.searchsorted(below, below[-1] * percentile / 100)])

    def _least_error(self, centres: np.ndarray, qtype: QType) -> float:
        limits = self.peak * _SHRINKS
        scales = limits[:, None] / qtype.high
        errors = np.clip(np.round(centres / scales), qtype.low, qtype.high) * scales - centres
        return float(limits[np.argmin(errors**2 @ self._counts)])
