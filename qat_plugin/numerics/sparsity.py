"""Tell the zeros that pruning made from those that wait to be learned.

A *slice* is all weights with one index on one axis: a row of a table, an input channel, a class, or a row of taps.
An empty slice waits to be learned, unless the pruning of the other slices explains it.
"""

from collections.abc import Sequence

import numpy as np
from keras import ops

from qat_plugin.numerics.channels import as_columns

# For each axis of a kernel, the [start, stop] of each run of slices.
Runs = Sequence[Sequence[Sequence[int]]]

_LEAST_SHARE = 0.1
# Enough channels to see whether the weights are multiples of a scale.
_CHANNELS = 16
# Chance does not explain what it makes less likely than this.
_UNLIKELY = 0.02


def waiting_runs(kernel: np.ndarray, channel_axes: Sequence[int]) -> Runs:
    """The empty slices that pruning does not explain."""
    nonzero = kernel != 0
    used = [np.asarray(_by_slice(nonzero, axis).any(axis=1)) for axis in range(kernel.ndim)]
    if not nonzero.any() or all(map(np.all, used)):
        return [[] for _ in used]
    core = nonzero[np.ix_(*used)]
    runs = []
    for axis in range(kernel.ndim):
        empty = ~used[axis]
        if axis == kernel.ndim - 2 and axis not in np.mod(channel_axes, kernel.ndim):
            empty &= ~_in_two_of_four(_by_slice(nonzero, axis))
        runs.append(_unexplained(empty, _by_slice(core, axis)))
    return runs


def masks_of(runs: Runs, shape: Sequence[int]) -> list[np.ndarray]:
    """For each axis that has runs, a mask of them that broadcasts against the kernel."""
    masks = []
    for axis, own in enumerate(runs):
        mask = np.zeros(shape[axis], bool)
        for start, stop in own:
            mask[start:stop] = True
        if own:
            masks.append(mask.reshape(-1, *[1] * (len(shape) - axis - 1)))
    return masks


def is_pruned(kernel: np.ndarray, channel_axes: Sequence[int], waiting: Runs) -> bool:
    """Waiting slices do not count. A kernel that was rounded before, or starts as zeros or an identity, is not."""
    counted = np.ones(kernel.shape, bool)
    for mask in masks_of(waiting, kernel.shape):
        counted &= ~mask
    if np.count_nonzero(kernel) > (1 - _LEAST_SHARE) * np.count_nonzero(counted):
        return False
    columns = ops.convert_to_numpy(as_columns(kernel, channel_axes))
    sizes = np.abs(columns[:, columns.any(axis=0)][:, :_CHANNELS].astype(np.float64))
    multiples = sizes / np.where(sizes > 0, sizes, np.inf).min(axis=0)
    # Twelfths, since the smallest integer value of a short channel may be 2, 3 or 4.
    twelfths = 12 * multiples
    return bool(np.any(np.abs(twelfths - np.round(twelfths)) > 0.01))


def _by_slice(values: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)


def _in_two_of_four(inputs: np.ndarray) -> np.ndarray:
    """Which inputs are in a group of a 2:4 pattern. A weak one loses in every channel, and must not come back."""
    padded = np.pad(inputs, [(0, -len(inputs) % 4), (0, 0)])
    counts = padded.reshape(-1, 4, inputs.shape[1]).sum(axis=1, dtype=np.int8)
    used = counts.any(axis=1)
    has_pattern = used.sum() > 1 and counts.max() == 2 and np.median(counts[counts > 0]) == 2
    return np.repeat(used & has_pattern, 4)[: len(inputs)]


def _unexplained(empty: np.ndarray, others: np.ndarray) -> list[list[int]]:
    """The runs of `empty` slices that are too many or too long, given the nonzero weights of the `others`."""
    runs = np.flatnonzero(np.diff(empty, prepend=False, append=False)).reshape(-1, 2).tolist()
    # How often a slice would be empty if it were pruned again at its own density. That is high for nearly empty ones.
    length = others.shape[1]
    chance = np.mean((1 - others.mean(axis=1)) ** length)
    # Slices of one weight tell nothing of their density.
    if length > 1 and chance < _UNLIKELY * empty.mean():
        return runs
    count = np.count_nonzero(empty)

    def is_unlikely(start: int, stop: int) -> bool:
        size = stop - start
        share_elsewhere = (count - size) / (len(empty) - size)
        # New slices come at an end. Chance could have put a run anywhere.
        places = 2 if start == 0 or stop == len(empty) else len(empty)
        return bool(places * max(chance, share_elsewhere) ** size < _UNLIKELY / 4)

    return [run for run in runs if is_unlikely(*run)]
