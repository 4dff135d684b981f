import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qat_plugin.analysis.knapsack import best_choice, pareto_front

pytestmark = pytest.mark.once


def total(options):
    return sum(cost for cost, _ in options), sum(error for _, error in options)


def total_of(items, choice):
    return total([options[index] for options, index in zip(items, choice, strict=True)])


OPTIONS = st.tuples(st.integers(1, 40), st.integers(0, 40))


@given(st.lists(st.lists(OPTIONS, min_size=1, max_size=3), min_size=1, max_size=4))
def test_the_front_has_every_choice_that_no_other_beats(items):
    every = set(map(total, itertools.product(*items)))
    unbeaten = [a for a in every if not any(b != a and b[0] <= a[0] and b[1] <= a[1] for b in every)]
    assert [total_of(items, choice) for choice in pareto_front(items)] == sorted(unbeaten)


@given(st.lists(st.tuples(st.floats(0, 1), st.integers(1, 50)), max_size=7), st.integers(0, 200))
def test_the_choice_is_the_best_that_fits(kernels, budget):
    items = [[(0, error), (cost, 0)] for error, cost in kernels]
    cost, error = total_of(items, best_choice(items, budget))
    assert cost <= budget
    assert error == pytest.approx(min(e for c, e in map(total, itertools.product(*items)) if c <= budget))


def test_a_large_budget_is_never_overrun():
    items = [[(0, 1), (cost, 0)] for cost in (5_000_001, 5_000_001, 17)]
    assert total_of(items, best_choice(items, 10_000_001)) == (5_000_018, 1)
