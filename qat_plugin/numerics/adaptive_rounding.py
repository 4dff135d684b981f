"""Choose a kernel's codes for the least error in the layer's output, not in each weight (Frantar et al. 2023)."""

import numpy as np

from qat_plugin.numerics.grid import Grid

_BLOCK = 128


def adaptive_codes(
    columns: np.ndarray,
    steps: np.ndarray,
    grid: Grid,
    moments: np.ndarray,
    rows: int,
    sweeps: int = 0,
    keeps_zeros: bool = False,
) -> np.ndarray:
    """Round one input's weights at a time, and let those still to come make up for the error.

    `columns` is (inputs, channels), and `moments` is (groups, inputs, inputs): the sum of each group's outer products
    over `rows` input vectors. `steps` broadcast against `columns`. Each of `sweeps` goes over the codes again.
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
    # The upper factor of `ridged`. Each column tells how much of the earlier weights' errors one weight makes up for.
    factor = np.linalg.cholesky(ridged[:, ::-1, ::-1])[:, ::-1, ::-1]
    shares = np.ascontiguousarray((factor / np.einsum("gii->gi", factor)[:, None]).transpose(0, 2, 1), np.float32)
    exact, steps = (np.ascontiguousarray(each[:, order], np.float32) for each in (exact, steps))
    free = (exact != 0) | (not keeps_zeros)
    codes, errors = np.empty_like(exact), np.empty_like(exact)
    for start in range(0, size, _BLOCK):
        block = slice(start, start + _BLOCK)
        wanted = exact[:, block] + shares[:, block, :start] @ errors[:, :start]
        for done, index in enumerate(range(size)[block]):
            recent = (shares[:, None, index, start:index] @ errors[:, start:index])[:, 0]
            codes[:, index] = grid.nearest((wanted[:, done] + recent) / steps[:, index]) * free[:, index]
            errors[:, index] = exact[:, index] - codes[:, index] * steps[:, index]
    for _ in range(sweeps):
        _sweep(codes, errors, steps, grid, ridged, free)
    return codes[:, np.argsort(order)].transpose(1, 0, 2).reshape(columns.shape)


def _sweep(
    codes: np.ndarray, errors: np.ndarray, steps: np.ndarray, grid: Grid, moments: np.ndarray, free: np.ndarray
) -> None:
    """Give each input in turn its best codes for the others as they are. This cannot raise the output's error."""
    shares = (moments / np.einsum("gii->gi", moments)[:, :, None]).astype(np.float32)
    for start in range(0, codes.shape[1], _BLOCK):
        block = slice(start, start + _BLOCK)
        pulls, moves = shares[:, block] @ errors, np.zeros_like(errors[:, block])
        for done, index in enumerate(range(codes.shape[1])[block]):
            pull = pulls[:, done] - (shares[:, None, index, start:index] @ moves[:, :done])[:, 0]
            best = grid.nearest(codes[:, index] + pull / steps[:, index]) * free[:, index]
            moves[:, done], codes[:, index] = (best - codes[:, index]) * steps[:, index], best
        errors[:, block] -= moves
