import numpy as np

from qat_plugin.numerics.adaptive_rounding import AdaptiveRounding, Moments
from qat_plugin.numerics.grid import Grid

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4000, 300)) @ (np.eye(300) + RANDOM.normal(size=(300, 300)) / 20)
KERNEL, STEPS = RANDOM.normal(size=(300, 16)), np.full(16, 0.3)


def squared_error(codes, steps, x=X):
    return np.square(x @ (codes * steps) - X @ KERNEL).sum()


def test_each_sweep_lowers_the_error_of_the_output_and_so_do_chosen_steps():
    rounding = AdaptiveRounding(KERNEL, Grid(4), Moments((X.T @ X)[None], len(X)))
    errors = [squared_error(rounding.codes(STEPS, sweeps), STEPS) for sweeps in range(3)]
    assert errors[2] < errors[1] < 0.98 * errors[0]
    assert squared_error(*rounding.codes_and_steps(STEPS, 2)) < 0.95 * errors[2]


def test_codes_make_up_for_inputs_that_rounding_has_shrunk():
    x = X * np.linspace(0.7, 1, 300)
    shortfalls = None, (x.T @ (X - x) @ KERNEL)[None]
    plain, corrected = (AdaptiveRounding(KERNEL, Grid(8), Moments((x.T @ x)[None], len(x), s)) for s in shortfalls)
    assert squared_error(corrected.codes(0.04), 0.04, x) < 0.05 * squared_error(plain.codes(0.04), 0.04, x)
