import numpy as np
import pytest

from qat_plugin.numerics.adaptive_rounding import AdaptiveRounding, Moments
from qat_plugin.numerics.qtype import QType

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4000, 300)) @ (np.eye(300) + RANDOM.normal(size=(300, 300)) / 20)
KERNEL, SCALES = RANDOM.normal(size=(300, 16)), np.full(16, 0.3)


def squared_error(qvalues, scales, x=X):
    return np.square(x @ (qvalues * scales) - X @ KERNEL).sum()


def test_each_sweep_lowers_the_error_of_the_output_and_so_do_chosen_scales():
    rounding = AdaptiveRounding(KERNEL, QType(4), Moments((X.T @ X)[None], len(X)))
    errors = [squared_error(rounding.qvalues(SCALES, sweeps), SCALES) for sweeps in range(3)]
    assert errors[2] < errors[1] < 0.98 * errors[0]
    assert squared_error(*rounding.qvalues_and_scales(SCALES, 2)) < 0.95 * errors[2]


@pytest.mark.parametrize(("rows", "least", "most"), [(400_000, 0, 0.05), (4000, 0.05, 0.2), (1000, 1, 1)])
def test_integer_values_make_up_for_shrunken_inputs_as_far_as_there_are_rows(rows, least, most):
    x, share = X * np.linspace(0.7, 1, 300), rows / len(X)
    shortfalls = None, share * (x.T @ (X - x) @ KERNEL)[None]
    roundings = (AdaptiveRounding(KERNEL, QType(8), Moments(share * (x.T @ x)[None], rows, s)) for s in shortfalls)
    plain, corrected = (squared_error(rounding.qvalues(0.04), 0.04, x) for rounding in roundings)
    assert least <= corrected / plain <= most
