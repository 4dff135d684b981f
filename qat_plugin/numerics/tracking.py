"""Follow a tensor's range and moments from batch to batch, inside the training graph."""

import math
from typing import Any

from keras import ops

from qat_plugin.numerics.grid import MIN_STEP, Grid
from qat_plugin.numerics.shared_trace import traced_once

# The moving average spans about this many batches.
MEMORY = 100.0
# A batch whose range is off by more than this factor is an outlier, unless `_PATIENCE` in a row are.
_OUTLIER_FACTOR = 8.0
_PATIENCE = 3.0
# A lasting change still gets through, growing a variance by a third per step at momentum 0.99.
_MAX_VARIANCE_RATIO = 32.0


def sample(x: Any, per_example: int) -> Any:
    """About `per_example` values of each example, from the same places in each, as a float32 vector."""
    sizes = [size or 32 for size in x.shape[1:]]
    stride = math.prod(sizes) // per_example
    if stride > 1:
        # A stride that shares a factor with an axis would keep hitting the same channels or columns.
        while math.gcd(stride, math.prod(sizes)) > 1:
            stride += 1
        size = math.prod(ops.shape(x)[1:])
        x = ops.take(ops.reshape(x, (-1, size)), ops.arange(0, size, stride), axis=1)
    return ops.cast(ops.reshape(x, (-1,)), "float32")


@traced_once
def statistics(values: Any, grid: Grid) -> Any:
    """What `batch_step` needs to know of one share of a batch: the peak and, on coarse grids, the spread."""
    magnitudes = ops.abs(values)
    peak = ops.max(magnitudes, initial=0.0)
    if grid.bits >= 8:
        return peak[None]
    return ops.stack([peak, ops.sum(ops.square(values)), ops.sum(ops.sign(magnitudes))])


@traced_once
def batch_step(shares: Any, grid: Grid) -> Any:
    """The step that suits one batch, from a row of `statistics` per share of it."""
    limit = ops.max(shares[:, 0])
    if grid.bits < 8:
        spread = ops.sqrt(ops.sum(shares[:, 1]) / ops.maximum(ops.sum(shares[:, 2]), 1.0))
        # Rounding costs more here, so clip: about where a Laplace distribution has its least squared error.
        limit = ops.minimum(limit, spread * (1.0 + 0.85 * math.log2(grid.high + 1)))
    return grid.step_for(limit)


def damage(values: Any, step: Any, grid: Grid, zero_point: Any = 0) -> Any:
    """The share of `values` that the grid clips, and the relative error of all of them."""
    exact = values / step
    nearest = ops.round(exact)
    codes = ops.clip(nearest, grid.low - zero_point, grid.high - zero_point)
    clipped = ops.mean(ops.cast(codes != nearest, "float32"))
    return ops.nan_to_num(ops.stack([clipped, ops.sqrt(ops.sum((codes - exact) ** 2) / ops.sum(exact**2))]))


@traced_once
def follow(step: Any, seen: Any, strikes: Any, target: Any, *, settles: bool) -> tuple[Any, Any, Any]:
    """The next `(step, seen, strikes)`: a geometric moving average of `target` that ignores stray batches.

    With `settles`, the average stops once it has seen `MEMORY` batches.
    """
    usable = ops.logical_and(ops.isfinite(target), target > MIN_STEP)
    target = ops.where(usable, target, step)
    distance = ops.log(target) - ops.log(step)
    far = ops.abs(distance) > math.log(_OUTLIER_FACTOR)
    strikes = ops.where(far, strikes + 1.0, 0.0)
    restart = ops.logical_or(seen < 1.0, strikes >= _PATIENCE)
    rate = ops.where(seen < MEMORY, 1.0 / (seen + 1.0), 0.0 if settles else 1.0 / MEMORY)
    moved = ops.where(far, step, step * ops.exp(distance * rate))
    return (
        ops.where(restart, target, moved),
        ops.where(restart, 1.0, ops.minimum(seen + 1.0, MEMORY)),
        ops.where(restart, 0.0, strikes),
    )


@traced_once
def follow_zero_point(zero_point: Any, above: Any, below: Any, seen: Any, counts: Any, grid: Grid) -> Any:
    """The next zero point, from the batch's steps for its positive and negative values. `seen` is `follow`'s."""
    usable = ops.logical_and(counts, ops.logical_and(ops.isfinite(above + below), above + below > MIN_STEP))
    return ops.where(usable, zero_point + (grid.covering(-below, above)[1] - zero_point) / seen, zero_point)


@traced_once
def contain(old: tuple[Any, Any], new: tuple[Any, Any], rate: Any, epsilon: Any) -> tuple[Any, Any]:
    """A `new` moving mean and variance, held to what one sane batch could have made of the `old` ones."""
    mean, variance = old
    # Statistics that are still at their initial values say nothing about what is sane.
    untouched = ops.logical_and(ops.equal(mean, 0.0), ops.equal(variance, 1.0))
    ceiling = ops.where(untouched, math.inf, (variance + epsilon) * _MAX_VARIANCE_RATIO)
    reach = ops.sqrt(ceiling + mean * mean * _MAX_VARIANCE_RATIO) * rate
    finite = ops.isfinite(new[0] + new[1])
    return (
        ops.where(finite, ops.clip(new[0], mean - reach, mean + reach), mean),
        ops.where(finite, ops.minimum(new[1], variance + ceiling * rate), variance),
    )
