"""Measure a training batch, inside the training graph."""

import math
from typing import Any, NamedTuple

from keras import ops

from qat_plugin.numerics.compiling import ops_are_fused
from qat_plugin.numerics.elementwise import snap_elementwise
from qat_plugin.numerics.origins import with_the_same_peak
from qat_plugin.numerics.qtype import QType
from qat_plugin.numerics.shared_trace import traced_once

_SPREAD_PER_EXAMPLE = 512


class Batch(NamedTuple):
    """A batch's statistics. An asymmetric type has two sides, the positive and the negative values, and others one."""

    # For each side, from every value.
    peaks: tuple[Any, ...]
    count: Any
    # For each side of a coarse type: the sum of squares, and the count of nonzero values. Both may be of a sample.
    squares: tuple[Any, ...]
    nonzero: tuple[Any, ...]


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


def places_in_turn(x: Any, per_example: int, turn: Any) -> Any:
    """Where to sample a flattened example. That moves with `turn` alone, however a batch is split among replicas."""
    size = math.prod(ops.shape(x)[1:])
    # TensorFlow computes int32 on the host, and would copy `turn` there.
    places = ops.arange(0, size, _stride(x, per_example), dtype="int64") + ops.cast(turn, "int64")
    return places % ops.cast(size, "int64")


def measure(x: Any, qtype: QType, turn: Any) -> Batch:
    """`turn` moves the sample's places from batch to batch."""
    values = ops.stop_gradient(ops.cast(x if qtype.is_coarse else with_the_same_peak(x), "float32"))
    if ops_are_fused():
        return _measure_in_one_pass(values, qtype, count=ops.cast(ops.size(x), "float32"))
    if not qtype.is_coarse:
        return _measure_op_by_op(ops.reshape(values, (-1,)), qtype, None)
    rows = ops.reshape(values, (-1, math.prod(ops.shape(x)[1:])))
    return _measure_op_by_op(rows, qtype, places_in_turn(x, _SPREAD_PER_EXAMPLE, turn))


@traced_once
def _measure_op_by_op(rows: Any, qtype: QType, places: Any) -> Batch:
    count = ops.cast(ops.size(rows), "float32")
    if qtype.asymmetric:
        peaks: tuple[Any, ...] = ops.max(rows, initial=0.0), -ops.min(rows, initial=0.0)
    else:
        peaks = (ops.max(rows, initial=0.0) if qtype.unsigned else peak(rows),)
    if not qtype.is_coarse:
        return Batch(peaks, count, (), ())
    squares, nonzero = _spread_terms(ops.take(rows, places, axis=1), qtype)
    return Batch(peaks, count, tuple(map(ops.sum, squares)), tuple(map(ops.sum, nonzero)))


def _spread_terms(values: Any, qtype: QType) -> tuple[list[Any], list[Any]]:
    sides = [ops.relu(values), ops.relu(-values)] if qtype.asymmetric else [values]
    return [ops.square(side) for side in sides], [ops.cast(side != 0, "float32") for side in sides]


def _measure_in_one_pass(x: Any, qtype: QType, count: Any) -> Batch:
    """The kernel that finds the peaks reads every value anyway, so a sample would only cost another.

    XLA reduces a large tensor in two kernels, and shares only the first among several figures. Here both are shared.
    """
    sides = [x, -x] if qtype.asymmetric else [x if qtype.unsigned else ops.abs(x)]
    squares, nonzero = _spread_terms(x, qtype) if qtype.is_coarse else ([], [])
    rank = len(x.shape)
    inner = tuple(range(2 if rank > 2 else 1, rank))
    partial = [ops.max(side, inner, initial=0.0) for side in sides]
    partial += [ops.sum(term, inner) for term in (*squares, *nonzero)]
    rows = ops.reshape(ops.stack(partial), (len(partial), -1))
    peaks = ops.unstack(ops.max(rows, 1, initial=0.0))[: len(sides)]
    sums = ops.unstack(ops.sum(rows, 1))[len(sides) :]
    return Batch(tuple(peaks), count, tuple(sums[: len(squares)]), tuple(sums[len(squares) :]))


def peak(x: Any, axis: Any = None) -> Any:
    """The largest magnitude. Where the magnitudes would be a copy of `x`, two reductions cost less."""
    if ops_are_fused():
        return ops.max(ops.abs(x), axis, initial=0.0)
    return ops.maximum(ops.max(x, axis, initial=0.0), -ops.min(x, axis, initial=0.0))


def clipping_limit(spread: Any, qtype: QType) -> Any:
    """About where to clip a Laplace distribution of this root mean square, for the least squared error."""
    return spread * (1.0 + 0.85 * math.log2(qtype.high + 1))


def needed_scales(batch: Batch, qtype: QType) -> list[Any]:
    """The scale that suits each side of the batch. That of a coarse type clips it."""
    limits = batch.peaks
    if qtype.is_coarse:
        pairs = zip(batch.squares, batch.nonzero, strict=True)
        spreads = [ops.sqrt(squares / ops.maximum(nonzero, 1.0)) for squares, nonzero in pairs]
        limits = tuple(map(ops.minimum, limits, (clipping_limit(spread, qtype) for spread in spreads)))
    return [qtype.scale_for(limit) for limit in limits]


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
