"""Choose a kernel's codes for the least error in the layer's output, not in each weight (Frantar et al. 2023)."""

import numpy as np

from qat_plugin.numerics.grid import Grid

_BLOCK = 128


def adaptive_codes(columns: np.ndarray, steps: np.ndarray, grid: Grid, moments: np.ndarray, rows: int) -> np.ndarray:
    """Round one input's weights at a time, and let those still to come make up for the error.

    `columns` is (inputs, channels), and `moments` is (groups, inputs, inputs): the sum of each group's outer products
    over `rows` input vectors. `steps` broadcast against `columns`.
    """
    groups, size, _ = moments.shape
    exact, steps = (
        np.broadcast_to(each, columns.shape).reshape(size, groups, -1).transpose(1, 0, 2) for each in (columns, steps)
    )
    power = np.einsum("gii->gi", moments)
    # The strongest inputs go first, while the most weights are left to absorb their errors.
    order = np.argsort(-power.sum(axis=0), kind="stable")
    # Few rows make weak directions look free. The ridge then leans towards plain rounding.
    scale = power.mean(axis=1)[:, None, None]
    ridged = moments[:, order[:, None], order] / np.where(scale > 0, scale, 1) + (0.01 + size / rows / 4) * np.eye(size)
    spill = np.linalg.cholesky(np.linalg.inv(ridged)).astype(np.float32)
    left, steps = exact[:, order].astype(np.float32), steps[:, order]
    for start in range(0, size, _BLOCK):
        stop = min(start + _BLOCK, size)
        errors = np.empty_like(left[:, start:stop])
        for done, index in enumerate(range(start, stop)):
            wanted = left[:, index] - (spill[:, None, index, start:index] @ errors[:, :done])[:, 0]
            left[:, index] = grid.nearest(wanted / steps[:, index])
            errors[:, done] = (wanted - left[:, index] * steps[:, index]) / spill[:, index, index, None]
        left[:, stop:] -= spill[:, stop:, start:stop] @ errors
    return left[:, np.argsort(order)].transpose(1, 0, 2).reshape(columns.shape)
