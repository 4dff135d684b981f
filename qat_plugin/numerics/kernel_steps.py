"""Steps for the columns of a kernel."""

from typing import Any

import numpy as np
from keras import ops

from qat_plugin.numerics.grid import MIN_STEP, Grid

_SEARCH_ROWS = 256


def covering_steps(columns: Any, grid: Grid, per_channel: bool, axis: int | None = 0) -> Any:
    """The smallest steps that clip nothing. Each channel's weights lie along `axis`."""
    axis = axis if per_channel else None
    # Two reductions, to spare a copy of the kernel for its magnitudes.
    peak = ops.maximum(ops.max(columns, axis=axis), -ops.min(columns, axis=axis))
    return ops.maximum(peak / grid.high, MIN_STEP)


def least_error_steps(columns: np.ndarray, grid: Grid, per_channel: bool) -> np.ndarray:
    """The steps with the least squared error, searched on an evenly spaced sample of each column's weights."""
    if not per_channel:
        return least_error_steps(columns.reshape(-1, 1), grid, True)[0]
    peaks = np.abs(columns).max(axis=0)
    # A channel of zeros may come alive in training, so it starts with a usable step.
    peaks = np.where(peaks > MIN_STEP * grid.high, peaks, peaks.max() or 0.1)
    rows = max(_SEARCH_ROWS, 2**18 // columns.shape[1])
    sample = columns[np.linspace(0, len(columns) - 1, min(rows, len(columns))).astype(int)] / peaks
    candidates = (np.geomspace(1, 0.25, 24) / grid.high).astype(np.float32)
    errors = [
        np.square(np.clip(np.round(sample / step), grid.low, grid.high) * step - sample).sum(axis=0)
        for step in candidates
    ]
    return np.maximum(peaks * candidates[np.argmin(errors, axis=0)], MIN_STEP).astype(np.float32)
