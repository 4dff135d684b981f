import numpy as np

from qat_plugin.numerics.adaptive_rounding import adaptive_codes
from qat_plugin.numerics.grid import Grid


def test_each_sweep_lowers_the_error_of_the_output():
    random = np.random.default_rng(0)
    x = random.normal(size=(4000, 300)) @ (np.eye(300) + random.normal(size=(300, 300)) / 20)
    kernel, steps = random.normal(size=(300, 16)), np.full(16, 0.3)
    errors = [
        np.square(x @ (adaptive_codes(kernel, steps, Grid(4), (x.T @ x)[None], len(x), sweeps) * steps - kernel)).sum()
        for sweeps in range(3)
    ]
    assert errors[2] < errors[1] < 0.98 * errors[0]
