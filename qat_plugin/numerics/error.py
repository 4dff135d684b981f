"""The relative error: the root of the squared difference over the squared expected values."""

import numpy as np


def squares(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Both sums, which add up over batches."""
    expected = expected.astype(float)
    return np.array([np.square(expected - actual).sum(), np.square(expected).sum()])


def relative(sums: np.ndarray) -> np.ndarray:
    """From `squares` on the last axis."""
    return np.sqrt(sums[..., 0] / np.maximum(sums[..., 1], 1e-30))
