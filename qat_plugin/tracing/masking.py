"""Tell by its results on test inputs whether an unknown call masks scores, as `where(mask, scores, -1e9)` does."""

from collections.abc import Iterator

import numpy as np

from qat_plugin.ir.ops import LARGE_OFFSET, Masking
from qat_plugin.tracing.graph import Node, Tensor
from qat_plugin.tracing.probes import probe_shape, result_on

# So small that only a mask makes one of them stand out, before a softmax or after it.
_SCORES = 1e-3


def masking_of(node: Node) -> Masking:
    for inputs in _test_inputs(node):
        result = result_on(node, inputs)
        if result is None or not result.size:
            continue
        if _are_masked_weights(result):
            return Masking.WITH_THE_SOFTMAX
        if _are_masked_scores(result) or set(np.unique(result)) == {0, 1}:
            return Masking.BEFORE_A_SOFTMAX
    return Masking.NONE


def _test_inputs(node: Node) -> Iterator[dict[Tensor, np.ndarray]]:
    """Each float input in turn is the scores. The others are masks, either of zeros and ones, or to be added."""
    random = np.random.default_rng(0)
    floats = [tensor for tensor in node.inputs if "float" in tensor.dtype]
    for scores in floats:
        for factor in 1, -1e4:
            masks = {x: random.integers(2, size=probe_shape(x)) * (factor if x in floats else 1) for x in node.inputs}
            yield masks | {scores: random.normal(0, _SCORES, probe_shape(scores))}


def _are_masked_scores(result: np.ndarray) -> bool:
    is_masked = result <= -LARGE_OFFSET
    others = result[~is_masked]
    return bool(is_masked.any() and others.size and np.abs(others).max() < 1)


def _are_masked_weights(result: np.ndarray) -> bool:
    """A row that is all masked may be zeros or NaN."""
    weights = np.where(np.isnan(result), 0, result)
    if weights.min() < 0 or np.isin(weights, (0, 1)).all():
        return False
    is_masked = weights < np.exp(-LARGE_OFFSET)
    for axis in range(1, weights.ndim):
        sums = weights.sum(axis)
        is_full = np.isclose(sums, 1, atol=0.01)
        if (is_full | (sums == 0)).all() and (is_full & is_masked.any(axis)).any():
            return True
    return False
