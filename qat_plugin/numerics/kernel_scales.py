"""Scales for the columns of a kernel."""

from typing import Any

import numpy as np
from keras import ops

from qat_plugin.numerics.qtype import MIN_SCALE, QType
from qat_plugin.numerics.tracking import peak

_SEARCH_ROWS = 256


def covering_scales(columns: Any, qtype: QType, per_channel: bool, axis: int | None = 0) -> Any:
    """The smallest scales that clip nothing. Each channel's weights lie along `axis`."""
    return ops.maximum(peak(columns, axis if per_channel else None) / qtype.high, MIN_SCALE)


def _sample_of(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some weights of each column, and how many each row of them stands for.

    Both ends of a column are kept whole, because clipping a few large weights can cost more than all the rounding.
    """
    rows = max(_SEARCH_ROWS, 2**18 // columns.shape[1])
    size = len(columns)
    if size <= rows:
        return columns, np.ones(size, np.float32)
    ends = rows // 8
    middle = np.linspace(ends, size - ends - 1, rows - 2 * ends).astype(int)
    each_stands_for = (size - 2 * ends) / len(middle)
    counts = np.full(len(middle), each_stands_for, np.float32)
    counts = np.pad(counts, ends, constant_values=1)
    return np.sort(columns, axis=0)[np.r_[:ends, middle, size - ends : size]], counts


def least_error_scales(columns: np.ndarray, qtype: QType, per_channel: bool) -> np.ndarray:
    """The scales with the least squared error."""
    if not per_channel:
        return least_error_scales(columns.reshape(-1, 1), qtype, True)[0]
    peaks = np.abs(columns).max(axis=0)
    # A channel of zeros may come alive in training, so it starts with a usable scale.
    peaks = np.where(peaks > MIN_SCALE * qtype.high, peaks, peaks.max() or 0.1)
    sample, counts = _sample_of(columns)
    sample = sample / peaks
    candidates = (np.geomspace(1, 0.25, 24) / qtype.high).astype(np.float32)
    errors = []
    for scale in candidates:
        rounded = np.clip(np.round(sample / scale), qtype.low, qtype.high) * scale
        errors.append(counts @ np.square(rounded - sample))
    return np.maximum(peaks * candidates[np.argmin(errors, axis=0)], MIN_SCALE).astype(np.float32)
