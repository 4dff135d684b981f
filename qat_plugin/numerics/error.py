"""The relative error: the L2 norm of the difference divided by that of the expected values."""

import numpy as np


def squares(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """The sums of the squared differences and of the squared expected values. They add up over batches."""
    expected = expected.astype(float)
    return np.array([np.square(expected - actual).sum(), np.square(expected).sum()])


def relative(sums: np.ndarray) -> np.ndarray:
    """The relative error, from the two sums of `squares` on the last axis."""
    return np.sqrt(sums[..., 0] / np.maximum(sums[..., 1], 1e-30))
