"""Move a batch norm's mean and variance, so that they survive a bad batch."""

import math
from typing import Any

from keras import ops

from qat_plugin.numerics.shared_trace import traced_once

# Caps a batch's variance relative to the moving one, which can still grow by a third per step at momentum 0.99.
_MAX_VARIANCE_RATIO = 32.0


@traced_once
def next_moments(old: tuple[Any, ...], batch: tuple[Any, ...], momentum: float, epsilon: float) -> tuple[Any, Any]:
    """A batch norm's moving mean and variance after this batch."""
    new = tuple(kept * momentum + own * (1 - momentum) for kept, own in zip(old, batch, strict=True))
    return contain(old, new, momentum, epsilon)


def contain(old: tuple[Any, ...], new: tuple[Any, ...], momentum: float, epsilon: float) -> tuple[Any, Any]:
    """The `new` mean and variance, limited to what one sane batch could make of `old`."""
    mean, variance = old
    # At momentum 0 the user asks for one batch's statistics, however far off the old ones are.
    rate = max(1 - momentum, 1e-9) if momentum else math.inf
    # Statistics that are still at their initial values say nothing about what is sane.
    untouched = ops.logical_and(ops.equal(mean, 0.0), ops.equal(variance, 1.0))
    ceiling = ops.where(untouched, math.inf, (variance + epsilon) * _MAX_VARIANCE_RATIO)
    reach = ops.sqrt(ceiling + mean * mean * _MAX_VARIANCE_RATIO) * rate
    finite = ops.isfinite(new[0] + new[1])
    return (
        ops.where(finite, ops.clip(new[0], mean - reach, mean + reach), mean),
        ops.where(finite, ops.minimum(new[1], variance + ceiling * rate), variance),
    )
