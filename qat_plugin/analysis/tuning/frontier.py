"""The choices that no other beats in both cost and error."""

from collections.abc import Sequence

import numpy as np

# Of the choices whose costs lie within this share of each other, one is kept. That bounds their number.
_ALIKE = 0.002


def frontier(ladders: Sequence[Sequence[tuple[float, float]]]) -> np.ndarray:
    """A rung is (cost, error). Gives a row per choice, cheapest first, with its rung's index in each ladder."""
    totals, rungs = np.zeros((1, 2)), np.zeros((1, 0), np.int8)
    for ladder in ladders:
        totals = (totals[:, None] + np.array(ladder, float)).reshape(-1, 2)
        costs, errors = totals.T
        order = np.lexsort((costs, errors, np.ceil(np.log1p(costs) / _ALIKE)))
        is_better = errors[order] < np.minimum.accumulate(np.append(np.inf, errors[order][:-1]))
        earlier, own = np.divmod(kept := order[is_better], len(ladder))
        totals, rungs = totals[kept], np.column_stack([rungs[earlier], own.astype(np.int8)])
    return rungs
