"""What a quantizer does with a training batch: choose the range to round it on, and work out its next range."""

from typing import Any

from keras import ops, tree

from qat_plugin.numerics import following
from qat_plugin.numerics.following import Range
from qat_plugin.numerics.qtype import QType
from qat_plugin.numerics.shared_trace import traced_once
from qat_plugin.numerics.tracking import Batch, needed_scales
from qat_plugin.tracing.replicas import from_all_replicas, replica_count


def pooled(batch: Batch) -> Batch:
    """That of all replicas' examples."""
    if replica_count() == 1:
        return batch
    rows = from_all_replicas(ops.stack(tree.flatten(batch)))
    sides = len(batch.peaks)
    values = ops.concatenate([ops.max(rows[:, :sides], 0), ops.sum(rows[:, sides:], 0)])
    return tree.pack_sequence_as(batch, ops.unstack(values))


@traced_once
def range_for(batch: Batch, stored: Range, moves: Any, qtype: QType, clips: bool, lag: float) -> Range:
    """Its scale and zero point. A clipped value gets no gradient, so unless the type `clips`, it covers the batch."""
    needs = needed_scales(batch, qtype)
    if moves is not True:
        # A batch of zeros leaves a range as it is.
        needs = [ops.where(moves, need, 0.0) for need in needs]
    if clips:
        chosen = following.started(stored, needs, qtype.high)
    else:
        chosen = following.covering(stored, needs, batch.count, qtype.high, lag)
    return chosen._replace(seen=None, outliers=None)


@traced_once
def next_range(state: tuple[Any, ...], measured: Any, qtype: QType, learned: bool, lag: float) -> tuple[Any, ...]:
    """A rule for `update`. `measured` is the scale, which may have a gain in it, and the batch."""
    base, seen, outliers, *offset = state
    scale, batch = measured
    old = Range(scale, offset[0] if offset else None, seen, outliers)
    needs = ops.stack(needed_scales(batch, qtype))
    if learned:
        new = following.settle(old, needs, qtype.scale_for(ops.stack(batch.peaks)), qtype.high, qtype.is_coarse)
        base = ops.where(new.scale == scale, base, base / scale * new.scale)
    else:
        new = following.follow(old, needs, batch.count, qtype.high, lag)
        base = new.scale
    return base, new.seen, new.outliers, *([new.zero_point] if offset else [])
