"""How the values that are rounded lie in their quantizer's range, and how many of them are clipped."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from qat_plugin.calibration.batches import Batch
from qat_plugin.errors import QATError
from qat_plugin.guard.simulation import Rounder, kernel_nodes, quantizer_nodes, rounded, run_eagerly
from qat_plugin.numerics.qtype import QType
from qat_plugin.tracing.graph import Graph, Node

_BINS_IN_RANGE = 64
_CHUNK = 2**18


class Distribution:
    """A histogram in units of the scale, so that all channels of a kernel share it.

    Its bins span the range and as much again on each side. The outermost two also hold all that lies beyond.
    """

    def __init__(self, qtype: QType, zero_point: int = 0) -> None:
        self.qtype, self.zero_point = qtype, zero_point
        levels = qtype.high - qtype.low + 1
        # In a format with few levels, each level gets a whole number of bins.
        inside = _BINS_IN_RANGE // levels * levels or _BINS_IN_RANGE
        self.edges = np.linspace(qtype.low - 0.5 - levels, qtype.high + 0.5 + levels, 3 * inside + 1)
        self.counts = np.zeros(3 * inside, np.int64)
        self.lowest, self.highest = math.inf, -math.inf
        self._clipped, self._clipping_squares, self._error_squares = 0, 0.0, 0.0

    def add(self, in_scales: np.ndarray) -> None:
        start = float(self.edges[0])
        width = float(self.edges[1] - self.edges[0])
        # In pieces, since each line below makes a copy of what may be a batch of large feature maps.
        for offset in range(0, in_scales.size, _CHUNK):
            values = in_scales.reshape(-1)[offset : offset + _CHUNK] + self.zero_point
            bins = np.clip((values - start) / width, 0, len(self.counts) - 1).astype(np.intp)
            self.counts += np.bincount(bins, minlength=len(self.counts))
            self.lowest = min(self.lowest, float(values.min()))
            self.highest = max(self.highest, float(values.max()))
            nearest = np.round(values)
            qvalues = np.clip(nearest, self.qtype.low, self.qtype.high)
            clipped = qvalues != nearest
            squares = np.square(qvalues - values, dtype=float)
            self._clipped += int(np.count_nonzero(clipped))
            self._clipping_squares += squares[clipped].sum()
            self._error_squares += squares.sum()

    @property
    def clipped(self) -> float:
        """The share of the values whose nearest integer lies outside the range."""
        return float(self._clipped / max(self.counts.sum(), 1))

    @property
    def error_from_clipping(self) -> float:
        """The share of the squared error that those values cause."""
        return float(self._clipping_squares / (self._error_squares or 1))


def distributions_of(graph: Graph, batches: Sequence[Batch]) -> dict[Rounder, Distribution]:
    """Histograms of each float kernel, and of each quantizer's input while the whole model rounds."""
    found: dict[Rounder, Distribution] = {}
    for node in kernel_nodes(graph):
        kernel = _finite(node.op.exact_kernel(), f"the kernel of {node.name!r}")
        _, scales = node.op.qvalues_and_scales()
        found[node.op] = Distribution(node.op.qtype)
        found[node.op].add(kernel / scales)
    rounding = {}
    for node in quantizer_nodes(graph):
        found[node.op] = Distribution(node.op.qtype, int(node.op.zero_point()))
        rounding[node.op] = rounded(node.op)

    def observe(node: Node, x: Any) -> Any:
        found[node.op].add(_finite(x, repr(node.name)) / float(node.op.scale()))
        return rounding[node.op](node, x)

    # Not compiled: a few batches take less time than a trace would, and hold only one tensor at a time.
    for batch in batches:
        for output in run_eagerly(graph, batch.inputs, dict.fromkeys(rounding, observe)):
            _finite(output, "its output")
    return found


def _finite(tensor: Any, place: str) -> np.ndarray:
    values = ops.convert_to_numpy(ops.cast(tensor, "float32"))
    if not np.isfinite(values).all():
        raise QATError(
            f"The model has NaN or infinity at {place}. Preprocess the data as for training, or go back to a "
            "checkpoint from before training diverged."
        )
    return values
