"""Spend bytes where they remove the most error: a multiple-choice knapsack.

Each item, a kernel or a quantizer, has a few options, and a choice takes one of them for each item. The costs of
its options add up, and so do their errors.
"""

import math
from collections.abc import Sequence

import numpy as np

# A cost and an error.
Option = tuple[float, float]

# Of the choices whose costs lie within this share of each other, one is kept. That bounds their number.
_COARSE, _FINE = 2e-3, 1e-4


def pareto_front(
    items: Sequence[Sequence[Option]], budget: float = math.inf, resolution: float = _COARSE
) -> np.ndarray:
    """The choices within the budget that no other beats in both cost and error.

    Gives a row for each, cheapest first, with the index of each item's option.
    """
    totals = np.zeros((1, 2))
    choices = np.zeros((1, 0), np.int8)
    for options in items:
        totals = (totals[:, None] + np.array(options, float)).reshape(-1, 2)
        costs, errors = totals.T
        kept = _unbeaten(costs, errors, budget, resolution)
        earlier, own = np.divmod(kept, len(options))
        totals = totals[kept]
        choices = np.column_stack([choices[earlier], own.astype(np.int8)])
    return choices


def best_choice(items: Sequence[Sequence[Option]], budget: float) -> list[int]:
    """The index of each item's option, for the least error within the budget. Options are listed cheapest first."""
    if sum(options[-1][0] for options in items) <= budget:
        return [len(options) - 1 for options in items]
    return pareto_front(items, budget, _FINE)[-1].tolist()


def _unbeaten(costs: np.ndarray, errors: np.ndarray, budget: float, resolution: float) -> np.ndarray:
    """The indices, cheapest first, of those that have less error than all cheaper ones."""
    buckets = np.ceil(np.log1p(costs) / resolution)
    order = np.lexsort((costs, errors, buckets))
    order = order[costs[order] <= budget]
    least_before = np.minimum.accumulate(np.append(np.inf, errors[order][:-1]))
    return order[errors[order] < least_before]
