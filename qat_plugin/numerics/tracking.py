"""Measure a training batch, and follow its moments, inside the training graph."""

import math
from typing import Any

import keras
from keras import ops

from qat_plugin.numerics.elementwise import snap_elementwise
from qat_plugin.numerics.qtype import QType
from qat_plugin.numerics.shared_trace import traced_once

# Caps a batch's variance relative to the moving one, which can still grow by a third per step at momentum 0.99.
_MAX_VARIANCE_RATIO = 32.0


def _size(x: Any) -> int:
    return math.prod(size or 32 for size in x.shape[1:])


def _stride(x: Any, per_example: int) -> int:
    size = _size(x)
    stride = max(size // per_example, 1)
    # A stride that shares a factor with an axis would keep hitting the same channels or columns.
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride


def sample(x: Any, per_example: int) -> Any:
    """About `per_example` values of each example, from other places in each, as a float32 vector."""
    return ops.cast(ops.reshape(x, (-1,))[:: _stride(x, per_example)], "float32")


def sample_in_turn(x: Any, per_example: int, turn: Any) -> Any:
    """Like `sample`, but from places that move with `turn` alone, however the batch is split among replicas."""
    if (stride := _stride(x, per_example)) > 1:
        size = math.prod(ops.shape(x)[1:])
        # TensorFlow computes int32 on the host, and would copy `turn` there. JAX has no int64.
        index = "int64" if keras.backend.backend() == "tensorflow" else "int32"
        places = (ops.arange(0, size, stride, dtype=index) + ops.cast(turn, index)) % ops.cast(size, index)
        x = ops.take(ops.reshape(x, (-1, size)), places, axis=1)
    return ops.cast(ops.reshape(x, (-1,)), "float32")


@traced_once
def statistics(peak: Any, values: Any) -> Any:
    """What `clipping_scale` needs to know of one replica's part of a batch, from its peak and a sample."""
    sum_of_squares = ops.sum(ops.square(values))
    nonzero_count = ops.sum(ops.sign(ops.abs(values)))
    return ops.stack([peak, sum_of_squares, nonzero_count])


def clipping_limit(spread: Any, qtype: QType) -> Any:
    """About where to clip a Laplace distribution of this root mean square, for the least squared error."""
    return spread * (1.0 + 0.85 * math.log2(qtype.high + 1))


@traced_once
def clipping_scale(rows: Any, qtype: QType) -> Any:
    """The scale that suits one batch in a coarse type, from one row of `statistics` per replica."""
    sum_of_squares = ops.sum(rows[:, 1])
    nonzero_count = ops.sum(rows[:, 2])
    spread = ops.sqrt(sum_of_squares / ops.maximum(nonzero_count, 1.0))
    peak = ops.max(rows[:, 0])
    return qtype.scale_for(ops.minimum(peak, clipping_limit(spread, qtype)))


def clipped_and_error(values: Any, scale: Any, qtype: QType, zero_point: Any = 0) -> Any:
    """The share of `values` that the range clips, and the relative error of all of them."""
    exact = values / scale
    nearest = ops.round(exact)
    qvalues = ops.clip(nearest, qtype.low - zero_point, qtype.high - zero_point)
    clipped = ops.mean(ops.cast(qvalues != nearest, "float32"))
    if qtype.is_float:
        qvalues = snap_elementwise(exact, 1.0, qtype)
    squared_error = ops.sum((qvalues - exact) ** 2)
    relative_error = ops.sqrt(squared_error / ops.sum(exact**2))
    return ops.nan_to_num(ops.stack([clipped, relative_error]))


@traced_once
def averaged(old: tuple[Any, ...], batch: tuple[Any, ...], momentum: float) -> tuple[Any, ...]:
    return tuple(kept * momentum + own * (1 - momentum) for kept, own in zip(old, batch, strict=True))


@traced_once
def contain(old: tuple[Any, ...], new: tuple[Any, ...], rate: Any, epsilon: Any, moves: Any) -> tuple[Any, Any]:
    """The `new` mean and variance, limited to what one sane batch could make of `old`. Unless `moves`, `old`."""
    mean, variance = old
    # Statistics that are still at their initial values say nothing about what is sane.
    untouched = ops.logical_and(ops.equal(mean, 0.0), ops.equal(variance, 1.0))
    ceiling = ops.where(untouched, math.inf, (variance + epsilon) * _MAX_VARIANCE_RATIO)
    reach = ops.sqrt(ceiling + mean * mean * _MAX_VARIANCE_RATIO) * rate
    finite = ops.logical_and(ops.isfinite(new[0] + new[1]), moves)
    return (
        ops.where(finite, ops.clip(new[0], mean - reach, mean + reach), mean),
        ops.where(finite, ops.minimum(new[1], variance + ceiling * rate), variance),
    )
