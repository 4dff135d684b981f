"""Tell a pruned kernel from one that merely has zeros."""

import numpy as np

_LEAST_SHARE = 0.1
# Enough channels to see whether the weights are multiples of a scale.
_CHANNELS = 16


def is_pruned(columns: np.ndarray) -> bool:
    """`columns` is (inputs, channels). A kernel that was rounded before, or starts as zeros or an identity, is not."""
    if np.count_nonzero(columns) > (1 - _LEAST_SHARE) * columns.size:
        return False
    sizes = np.abs(columns[:, columns.any(axis=0)][:, :_CHANNELS].astype(np.float64))
    multiples = sizes / np.where(sizes > 0, sizes, np.inf).min(axis=0)
    # Twelfths, since the smallest integer value of a short channel may be 2, 3 or 4.
    twelfths = 12 * multiples
    return bool(np.any(np.abs(twelfths - np.round(twelfths)) > 0.01))
