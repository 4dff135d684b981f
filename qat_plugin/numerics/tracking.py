"""Follow a tensor's range from batch to batch, inside the training graph."""

import math
from typing import Any

from keras import ops

from qat_plugin.numerics.grid import MIN_STEP, Grid

# The moving average spans about this many batches.
MEMORY = 100.0
# A batch whose range is off by more than this factor is an outlier, unless `_PATIENCE` in a row are.
_OUTLIER_FACTOR = 8.0
_PATIENCE = 3.0


def sample(x: Any, per_example: int) -> Any:
    """About `per_example` values of each example, as a float32 vector."""
    stride = math.prod(size or 32 for size in x.shape[1:]) // per_example
    # A stride that shares a factor with an axis would keep hitting the same channels or columns.
    while stride > 1 and math.gcd(stride, math.prod(size or 2 for size in x.shape[1:])) > 1:
        stride += 1
    return ops.cast(ops.reshape(x, (-1,))[:: max(stride, 1)], "float32")


def batch_step(values: Any, grid: Grid) -> Any:
    """The step that suits one batch: its peak, held in on coarse grids where rounding costs more."""
    limit = ops.max(ops.abs(values))
    if grid.bits < 8:
        nonzero = ops.maximum(ops.sum(ops.abs(ops.sign(values))), 1.0)
        spread = ops.sqrt(ops.sum(ops.square(values)) / nonzero)
        # About the least-error clip of a Laplace distribution (Banner et al. 2019).
        limit = ops.minimum(limit, spread * (1.0 + 0.85 * math.log2(grid.high + 1)))
    return grid.step_for(limit)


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
