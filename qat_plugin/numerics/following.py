"""Move an activation's range from batch to batch, inside the training graph.

Only each batch's extremes are known. From them a change of the model, which the range must follow at once, has to be
told from a bad batch, and from a batch that merely lacks a rare large value. A change lasts, and a model's tensors
shrink step by step, whereas a batch without the rare value falls short all at once.

`needs` has the scale that a batch's positive values need and, for an asymmetric type, then that of its negative ones.
`high` is the type's highest integer. All functions take the ranges of many quantizers as vectors too.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras import ops

from qat_plugin.numerics.qtype import MIN_SCALE

# The moving average spans about this many batches, and a rare value may stay away for as long.
MEMORY = 100.0
# Ratios of a batch's range to the present one, either way up. Past the first, the batch has, or lacks, a rare large
# value. Past the second, it may be a bad batch. Past the third, one range cannot serve both batches.
_RARE_FACTOR = 2.0
_OUTLIER_FACTOR = 8.0
_ALIEN_FACTOR = 128.0
# A range that is too wide by more than this is not left to the moving average.
_SLACK = 4.0
# This many batches in a row count as a lasting change: above the range, and at the least below it.
_PATIENCE = 3.0
_LEAST_WAIT = 8.0
# Fewer values than this may all be small by chance.
_TELLING_VALUES = 128.0
# The weight of a batch that the range clips to its harm, and the most that this adds to the range.
_HASTE = 1 / 3
_MAX_GROWTH = 0.1
# At 8 bits, the range with the least error is about the peak of so many values.
_ENOUGH_VALUES = 2.0**15
# Clipping one value by half costs as much as rounding so many to 8 bits.
_VALUES_FOR_HALF = 3 * 2.0**16


class Range(NamedTuple):
    scale: Any
    # Unrounded. None for a symmetric type.
    zero_point: Any
    # How long it waits for a large value or, if the scale is learned, how many batches it is the average of.
    seen: Any
    # The batches in a row that were far above it or, if negative, far below it. After one above, this fades from
    # just under 1, which tells how long ago that was.
    outliers: Any


def covering(old: Range, needs: Sequence[Any], count: Any, high: int, lag: float) -> Range:
    """The range to round a batch on: `old`, shrunk as in `follow`, and widened to cover a batch that is not corrupt.

    Each quantizer works this out before its next layer can run, so it leaves out all that only moves the state.
    """
    ends = _ends(old, high)
    # Clipping shields the weights from a corrupt batch. Short of that, one step of training may be the cause.
    is_corrupt = (_total(list(map(ops.maximum, ends, needs))) > old.scale * _ALIEN_FACTOR) & (old.outliers < 1.0)
    shortfall = old.scale / _total(needs)
    below = shortfall > _RARE_FACTOR
    has_shrunk = below & (1.0 - ops.minimum(old.outliers, 0.0) >= _wait(old, shortfall, count))
    weight = ops.where(below, 0.0, _shrink_weight(count, lag))

    def side(end: Any, need: Any) -> Any:
        covers = ops.maximum(end + (need - end) * weight, need)
        return ops.where(has_shrunk, need, ops.where(is_corrupt, end, covers))

    return _unless_first(old, list(map(side, ends, needs)), needs, high)


def started(old: Range, needs: Sequence[Any], high: int) -> Range:
    """`old`, or the batch's own range if there is none yet."""
    return _unless_first(old, _ends(old, high), needs, high)


def _unless_first(old: Range, ends: Sequence[Any], needs: Sequence[Any], high: int) -> Range:
    is_first = old.seen < 1.0
    chosen = [ops.where(is_first, *pair) for pair in zip(needs, ends, strict=True)]
    return _with_ends(old, chosen, _is_usable(needs), high)


def follow(old: Range, needs: Any, count: Any, high: int, lag: float) -> Range:
    """The next range. `count` is the number of the batch's values.

    `lag` is the momentum of the weights' moving average, if that is what ships.
    """
    ends = ops.stack(_ends(old, high))
    widened = ops.maximum(ends, needs)
    excess = ops.sum(widened, 0) / old.scale
    shortfall = old.scale / ops.sum(needs, 0)
    above = excess > _RARE_FACTOR
    below = (shortfall > _RARE_FACTOR) & ~above
    outliers = _counted(old.outliers, above, below)

    is_first = old.seen < 1.0
    recurs = above & (excess < _ALIEN_FACTOR) & (old.outliers > 1 / math.e) & (old.outliers < 1.0)
    has_grown = outliers >= _PATIENCE
    is_sudden = (outliers == -1.0) & (shortfall > _OUTLIER_FACTOR) & (old.seen >= _LEAST_WAIT)
    has_shrunk = -outliers >= _wait(old, shortfall, count)
    is_bad = (excess > _OUTLIER_FACTOR) & ~(recurs | has_grown)

    moved = ops.where(below | is_bad, ends, _drifted(ends, needs, count, lag))
    moved = ops.where(recurs | has_grown, widened, moved)
    moved = ops.where(has_shrunk, ends * lag + needs * _tails(count) * (1 - lag), moved)
    moved = ops.where(is_first, needs, moved)

    # Averaged weights still give the large values, so their range goes on shrinking as they catch up.
    restarts = is_first | has_grown | (has_shrunk & (lag == 0))
    seen = ops.where(below, _wait_after_short_batch(old, shortfall, count), _next_wait(old))
    seen = ops.where(recurs | is_sudden, MEMORY, seen)
    seen = ops.where(restarts, 1.0, seen)
    outliers = ops.where(restarts | recurs, 0.0, outliers)
    return _updated(old, moved, seen, outliers, needs, high)


def _tails(count: Any) -> Any:
    """A batch of few values lacks the tails. This is how much further those of a normal distribution reach."""
    return ops.sqrt(math.log(_ENOUGH_VALUES) / ops.log(ops.clip(count, 8.0, _ENOUGH_VALUES)))


def _is_far_short(shortfall: Any, count: Any) -> Any:
    return shortfall > _SLACK * _tails(count)


def _wait(old: Range, shortfall: Any, count: Any) -> Any:
    """How many batches in a row must fall so far short before the range shrinks to them."""
    wait = ops.where(_is_far_short(shortfall, count), old.seen, MEMORY)
    wait = ops.where((shortfall > _ALIEN_FACTOR) | (old.seen < _LEAST_WAIT), _PATIENCE, wait)
    return ops.clip(_TELLING_VALUES / count, wait, MEMORY)


def _shrink_weight(count: Any, lag: float) -> Any:
    """A batch of few values, such as a regressor's outputs, mostly lacks the tails, and would get them clipped."""
    return ops.minimum(count / _ENOUGH_VALUES, 1.0) * min(1 / MEMORY, 1 - lag)


def _drifted(ends: Any, needs: Any, count: Any, lag: float) -> Any:
    """A moving average of the batches' peaks, which makes haste where clipping would cost more than rounding does."""
    average = ends + (needs - ends) * ops.where(needs < ends, _shrink_weight(count, lag), 1 / MEMORY)
    harmless = 1.0 + ops.minimum(ops.sqrt(count / _VALUES_FOR_HALF), 1.0) / 2
    clipped = ops.relu(needs / harmless - ends)
    return average + ops.minimum(clipped * _HASTE, ops.sum(ends, 0) * _MAX_GROWTH)


def _wait_after_short_batch(old: Range, shortfall: Any, count: Any) -> Any:
    """A steady tensor with heavy tails has a batch far short now and then. So it takes several of those in a row."""
    starts_again = ~_is_far_short(shortfall, count) & (old.seen >= _LEAST_WAIT)
    run = 1.0 - ops.minimum(old.outliers, 0.0)
    return ops.where(starts_again, ops.clip(run + _LEAST_WAIT, old.seen, MEMORY), old.seen)


def _next_wait(old: Range) -> Any:
    """After a batch that reaches the range. The more regularly batches do, the sooner their absence tells."""
    gap = ops.maximum(-old.outliers, 0.0)
    without_gap = ops.minimum(old.seen + 1.0, ops.maximum(old.seen / 4, _LEAST_WAIT))
    return ops.clip(gap * gap, without_gap, MEMORY)


def settle(old: Range, needs: Any, peaks: Any, high: int, is_coarse: bool) -> Range:
    """The next range of a learned scale: the average of `MEMORY` batches, which starts again after a lasting change.

    `needs` may clip. `peaks` is what would cover the batch.
    """
    is_young = old.seen < MEMORY
    far = ops.where(is_young, _RARE_FACTOR, _OUTLIER_FACTOR)
    excess = ops.sum(needs, 0) / old.scale
    # A range is not too wide as long as some value reaches its end.
    outliers = _counted(old.outliers, excess > far, old.scale > ops.sum(peaks, 0) * far)
    # With few bits, such batches round to next to nothing.
    longest_wait = _LEAST_WAIT if is_coarse else MEMORY
    wait = ops.where(excess * _ALIEN_FACTOR < 1.0, _PATIENCE, ops.clip(old.seen, _PATIENCE, longest_wait))
    restarts = (old.seen < 1.0) | (outliers >= _PATIENCE) | (-outliers >= wait)
    counts = is_young & (outliers >= 0.0) & (excess < _OUTLIER_FACTOR)
    ends = ops.stack(_ends(old, high))
    moved = ops.where(counts, ends + (needs - ends) / (old.seen + 1.0), ends)
    moved = ops.where(restarts, needs, moved)
    seen = ops.where(restarts, 1.0, ops.where(counts, old.seen + 1.0, old.seen))
    return _updated(old, moved, seen, ops.where(restarts, 0.0, outliers), needs, high)


def _counted(outliers: Any, above: Any, below: Any) -> Any:
    run_above = ops.floor(ops.maximum(outliers, 0.0)) + 1.0
    run_below = ops.minimum(outliers, 0.0) - 1.0
    faded = ops.clip(outliers, 0.0, 1.0) * (1.0 - 1.0 / MEMORY)
    return ops.where(above, run_above, ops.where(below, run_below, faded))


def _ends(old: Range, high: int) -> list[Any]:
    """The range in the form of `needs`."""
    if old.zero_point is None:
        return [old.scale]
    negative_share = old.zero_point / high
    return [old.scale * (1.0 - negative_share), old.scale * negative_share]


def _total(sides: Sequence[Any]) -> Any:
    return functools.reduce(operator.add, sides)


def _is_usable(needs: Sequence[Any]) -> Any:
    """Whether the batch is finite, and not all zeros."""
    need = _total(needs)
    return (need > MIN_SCALE) & (need < math.inf)


def _with_ends(old: Range, ends: Sequence[Any], is_usable: Any, high: int) -> Range:
    scale = _total(ends)
    if old.zero_point is None:
        return old._replace(scale=ops.where(is_usable, scale, old.scale))
    # A range that stays must do so to the last bit.
    positive, negative = _ends(old, high)
    moves = is_usable & ((ends[0] != positive) | (ends[1] != negative))
    zero_point = ops.where(moves, high * ends[1] / scale, old.zero_point)
    return old._replace(scale=ops.where(moves, scale, old.scale), zero_point=zero_point)


def _updated(old: Range, ends: Any, seen: Any, outliers: Any, needs: Any, high: int) -> Range:
    """The range with these `ends`, or `old` for a batch that is not usable."""
    is_usable = _is_usable(ops.unstack(needs))
    return _with_ends(old, ops.unstack(ends), is_usable, high)._replace(
        seen=ops.where(is_usable, seen, old.seen), outliers=ops.where(is_usable, outliers, old.outliers)
    )
