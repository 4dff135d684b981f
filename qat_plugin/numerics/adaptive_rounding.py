"""Round a kernel for the least error in the layer's output, not in each weight (Frantar et al. 2023)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from qat_plugin.numerics.qtype import QType

_BLOCK = 128
# A kernel makes up for the rounding of earlier layers only if it has more calibration rows per input than this.
_ROWS_PER_INPUT = 4
# Factors to try on the scale that suits plain rounding. Most enlarge it, as adapting makes up little for clipping.
_SCALE_FACTORS = 0.85, 1.0, 1.12, 1.25, 1.4


@dataclass
class Moments:
    """Sums over `rows` input vectors of a layer, for each group of its channels."""

    # The sum of each vector's outer product with itself: (groups, inputs, inputs).
    squares: Any = 0.0
    rows: int = 0
    # The sum of its outer product with the output error that earlier rounding causes: (groups, inputs, channels).
    shortfall: Any = None


def in_groups(columns: np.ndarray, groups: int) -> np.ndarray:
    """From (inputs, channels) to (groups, inputs, channels of a group)."""
    return columns.reshape(len(columns), groups, -1).transpose(1, 0, 2)


class AdaptiveRounding:
    """Rounds one input's weights at a time, and lets those still to come make up for the error."""

    def __init__(self, columns: np.ndarray, qtype: QType, moments: Moments, keeps_zeros: bool = False) -> None:
        self._qtype = qtype
        self._shape = columns.shape
        self._groups, size, _ = moments.squares.shape
        power = np.einsum("gii->gi", moments.squares)
        # The strongest inputs go first, while the most weights are left to absorb their errors.
        self._order = order = np.argsort(-power.sum(axis=0), kind="stable")
        mean_power = power.mean(axis=1)[:, None, None]
        mean_power = np.where(mean_power > 0, mean_power, 1)
        # With few rows, errors in rarely seen directions seem harmless. A larger ridge then favours plain rounding.
        ridge = 0.01 + size / moments.rows / 4
        ridged = moments.squares[:, order[:, None], order] / mean_power + ridge * np.eye(size)
        self._wanted = self._arranged(columns)
        self._free = (self._wanted != 0) | (not keeps_zeros)
        # Fitted to few rows, the correction shrinks the layer's outputs, and that adds up over the layers.
        trust = 1 - _ROWS_PER_INPUT * size / moments.rows
        if moments.shortfall is not None and trust > 0:
            # The float weights that come nearest to the float model's output, given the inputs as they now are.
            self._wanted += trust * np.linalg.solve(ridged, moments.shortfall[:, order] / mean_power)
        # The upper Cholesky factor. Each column tells how much of the earlier weights' errors one weight makes up for.
        factor = np.linalg.cholesky(ridged[:, ::-1, ::-1])[:, ::-1, ::-1]
        factor /= np.einsum("gii->gi", factor)[:, None].copy()
        self._shares = np.ascontiguousarray(factor.transpose(0, 2, 1), np.float32)
        self._squares = ridged.astype(np.float32)

    def qvalues(self, scales: np.ndarray, sweeps: int = 0) -> np.ndarray:
        """`scales` broadcast against the columns. Each of `sweeps` goes over the integer values again."""
        scales = self._arranged(scales)
        qvalues = self._in_one_pass(scales)
        for _ in range(sweeps):
            self._sweep(qvalues, scales)
        return self._as_columns(qvalues)

    def qvalues_and_scales(self, scales: np.ndarray, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        """Also chooses each channel's scale, near the given one."""
        given = scales.astype(np.float32).reshape(self._groups, 1, -1)
        qvalues = np.zeros_like(self._wanted)
        best = given
        least = np.full(given.shape, np.inf)
        for factor in _SCALE_FACTORS:
            tried = self._in_one_pass(np.broadcast_to(factor * given, qvalues.shape))
            fitted, error = self._fitted(tried, factor * given)
            qvalues = np.where(error < least, tried, qvalues)
            best = np.where(error < least, fitted, best)
            least = np.minimum(error, least)
        for _ in range(sweeps):
            self._sweep(qvalues, np.broadcast_to(best, qvalues.shape))
            best, _ = self._fitted(qvalues, best)
        return self._as_columns(qvalues), best.ravel()

    def _arranged(self, values: np.ndarray) -> np.ndarray:
        grouped = in_groups(np.broadcast_to(values, self._shape), self._groups)
        return np.ascontiguousarray(grouped[:, self._order], np.float32)

    def _as_columns(self, qvalues: np.ndarray) -> np.ndarray:
        return qvalues[:, np.argsort(self._order)].transpose(1, 0, 2).reshape(self._shape)

    def _fitted(self, qvalues: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's best scale for `qvalues`, and the squared error with it, minus that of a kernel of zeros."""
        outputs = self._squares @ qvalues
        own, shared = ((outputs * x).sum(axis=1, keepdims=True, dtype=float) for x in (qvalues, self._wanted))
        best = np.divide(shared, own, out=scales.astype(float), where=own > 0)
        best = np.clip(best, scales / 2, scales * 2)
        return best.astype(np.float32), best * (best * own - 2 * shared)

    def _in_one_pass(self, scales: np.ndarray) -> np.ndarray:
        exact = self._wanted
        shares = self._shares
        free = self._free
        size = self._shape[0]
        qvalues = np.empty_like(exact)
        errors = np.empty_like(exact)
        for start in range(0, size, _BLOCK):
            block = slice(start, start + _BLOCK)
            wanted = exact[:, block] + shares[:, block, :start] @ errors[:, :start]
            for done, index in enumerate(range(size)[block]):
                recent = (shares[:, None, index, start:index] @ errors[:, start:index])[:, 0]
                qvalues[:, index] = self._qtype.nearest((wanted[:, done] + recent) / scales[:, index]) * free[:, index]
                errors[:, index] = exact[:, index] - qvalues[:, index] * scales[:, index]
        return qvalues

    def _sweep(self, qvalues: np.ndarray, scales: np.ndarray) -> None:
        """Round each input's weights in turn to suit the others as they are. This cannot raise the output's error."""
        errors = self._wanted - qvalues * scales
        size = self._shape[0]
        power = np.einsum("gii->gi", self._squares)[:, :, None]
        for start in range(0, size, _BLOCK):
            block = slice(start, start + _BLOCK)
            shares = self._squares[:, block] / power[:, block]
            pulls = shares @ errors
            moves = np.zeros_like(errors[:, block])
            for done, index in enumerate(range(size)[block]):
                pull = pulls[:, done] - (shares[:, None, done, start:index] @ moves[:, :done])[:, 0]
                best = self._qtype.nearest(qvalues[:, index] + pull / scales[:, index]) * self._free[:, index]
                moves[:, done] = (best - qvalues[:, index]) * scales[:, index]
                qvalues[:, index] = best
            errors[:, block] -= moves
