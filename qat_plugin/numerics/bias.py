"""The int32 grid of a bias, whose step is the input's step times the kernel's."""

from typing import Any

import numpy as np
from keras import ops

from qat_plugin.numerics.shared_trace import traced_once

# Half of int32, which leaves the other half to the sum of products.
_LARGEST_CODE = 2.0**30
_SMALLEST_STEP = 1e-30


def steps_that_hold(bias: np.ndarray, steps: np.ndarray, input_step: float, all_zero: np.ndarray) -> np.ndarray:
    """Kernel steps on which no bias overflows. A channel whose weights are `all_zero` gets a step to suit its bias.

    Only a channel whose weights are negligible beside its bias needs a larger step than it has.
    """
    least = np.maximum(np.abs(bias) / _LARGEST_CODE, _SMALLEST_STEP) / input_step
    steps = np.where(all_zero & (bias != 0), np.minimum(steps, least * 2**10), steps)
    return np.maximum(steps, least).astype(np.float32)


@traced_once
def rounding_shift(bias: Any, steps: Any) -> Any:
    """What rounding adds to `bias`. Nothing in a dead channel, whose grid is yet to be chosen."""
    codes = bias / steps
    return ops.where(ops.abs(codes) < _LARGEST_CODE, (ops.round(codes) - codes) * steps, 0.0)


def bias_codes(bias: np.ndarray, steps: np.ndarray, input_step: float) -> tuple[np.ndarray, np.ndarray]:
    """The int32 codes, and their float32 steps."""
    bias_steps = steps.astype(np.float32) * np.float32(input_step)
    return np.round(bias.astype(np.float64) / bias_steps).astype(np.int32), bias_steps
