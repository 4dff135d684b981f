"""Choose the integer values of one kernel after another, so that each makes up for the rounding before it.

Each batch goes through the model once as it rounds and once in float, and waits in front of each kernel until that
is rounded. So the work grows with the depth and not with its square, and only one layer's moments are in memory.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.calibration.input_moments import InputMoments, has_moments
from qat_plugin.errors import QATError
from qat_plugin.guard.examples import Inputs
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.layers.wrapper import unwrapped
from qat_plugin.tracing.graph import Graph, Node, Visit
from qat_plugin.tracing.inference import as_tensor, infer, true_float32

_KEPT_VALUES = 2**25
# The most activation values held for all batches together, in each of the two passes.
_WAITING_VALUES = 2**26
# Small batches are joined up to these, since each call of a layer takes a millisecond.
_JOINED_EXAMPLES, _JOINED_VALUES = 128, 2**19


def not_finite(node: Node) -> QATError:
    return QATError(
        f"The model computes NaN or infinity at {node.name!r} on the calibration data. "
        "Preprocess the data as for training."
    )


def _size(arrays: Any) -> int:
    return sum(math.prod(getattr(array, "shape", ())) for array in arrays)


def infer_in_float(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`infer`, without any rounding."""
    if isinstance(node.op, Quantizer):
        return keras.tree.flatten((args, kwargs))[0]
    return infer(replace(node, op=unwrapped(node.op)), args, kwargs)


class _ForwardPass:
    """One batch on its way through the graph."""

    def __init__(self, graph: Graph, inputs: Inputs, visit: Visit) -> None:
        self._graph = graph
        self._visit = visit
        self._next = 0
        self.values = dict(zip(graph.inputs, map(as_tensor, inputs), strict=True))

    def go_to(self, stop: Node) -> None:
        # The scope keeps the passes from changing each other's state.
        with true_float32(), keras.StatelessScope(initialize_variables=False):
            while (node := self._graph.nodes[self._next]) is not stop:
                self._graph.compute(node, self.values, self._visit)
                self._next += 1

    def input_of(self, stop: Node) -> np.ndarray:
        self.go_to(stop)
        inputs = ops.convert_to_numpy(self.values[stop.inputs[0]]).astype(np.float32, copy=False)
        if not np.isfinite(inputs).all():
            raise not_finite(stop)
        return inputs


def _fit_together(batches: list[Inputs]) -> bool:
    shapes = {tuple(array.shape[1:] for array in batch) for batch in batches}
    examples = sum(len(batch[0]) for batch in batches)
    values = sum(map(_size, batches))
    return len(shapes) == 1 and examples <= _JOINED_EXAMPLES and values <= _JOINED_VALUES


def _concatenated(batches: list[Inputs]) -> Inputs:
    return [np.concatenate(arrays) for arrays in zip(*batches, strict=True)]


class Reconstruction:
    """Keeps evenly spread batches of a stream, and then chooses the integer values of the kernels that await them."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.calls = [x for x in graph.nodes if isinstance(x.op, QuantizedLayer) and has_moments(x)]
        self.calls = [x for x in self.calls if x.op.awaits_qvalues()]
        self._batches: list[Inputs] = []
        self._seen = 0
        self._stride = 1
        self._kept_values = 0

    def add(self, inputs: Sequence[np.ndarray]) -> None:
        if self.calls and self._seen % self._stride == 0:
            self._batches.append([array.copy() for array in inputs])
            self._kept_values += _size(inputs)
            if self._kept_values > _KEPT_VALUES and len(self._batches) > 1:
                self._batches = self._batches[::2]
                self._stride *= 2
                self._kept_values = sum(map(_size, self._batches))
        self._seen += 1

    def choose_qvalues(self, propagate_error: bool) -> None:
        """Without `propagate_error`, each kernel is rounded as if nothing before it were."""
        if not self.calls:
            return
        batches = self._joined()
        moments = {call.op: InputMoments(call.op) for call in self.calls}
        last_calls = {call.op: call for call in self.calls}

        def as_it_rounds(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            # A shared layer that awaits its integer values runs in float, which is closer to its final result.
            return (infer_in_float if node.op in moments else infer)(node, args, kwargs)

        ways = [as_it_rounds, infer_in_float] if propagate_error else [infer_in_float]
        passes: list[list[_ForwardPass]] = []
        progress = keras.utils.Progbar(len(self.calls), interval=1, unit_name="kernel")
        for call, count in zip(self.calls, self._counts(batches), strict=True):
            passes += [
                [_ForwardPass(self._graph, batch, way) for way in ways] for batch in batches[len(passes) : count]
            ]
            for pair in passes:
                inputs, *exact = (forward.input_of(call) for forward in pair)
                moments[call.op].add(inputs, count, *exact)
            if last_calls[call.op] is call:
                call.op.choose_qvalues(moments.pop(call.op).sums)
            progress.add(1)

    def _joined(self) -> list[Inputs]:
        """The batches with small ones joined, and shuffled so that the first few represent the whole stream."""
        batches = [self._batches[index] for index in np.random.default_rng(0).permutation(len(self._batches))]
        groups = [batches[:1]]
        for batch in batches[1:]:
            if _fit_together([*groups[-1], batch]):
                groups[-1].append(batch)
            else:
                groups.append([batch])
        pair = next((group[:2] for group in groups if len(group) > 1), None)
        return list(map(_concatenated, groups)) if pair and self._may_be_joined(pair) else batches

    def _may_be_joined(self, pair: list[Inputs]) -> bool:
        """Whether joining keeps the results. It does not in a graph network, or a model that needs its batch size."""
        *own, joined = (_ForwardPass(self._graph, batch, infer_in_float) for batch in (*pair, _concatenated(pair)))
        try:
            expected = np.concatenate([forward.input_of(self.calls[-1]) for forward in own])
            actual = joined.input_of(self.calls[-1])
        except Exception:  # The type varies by back end. An unrelated error will recur without joining.
            return False
        return actual.shape == expected.shape and np.allclose(actual, expected, atol=1e-3 * np.abs(expected).max())

    def _counts(self, batches: list[Inputs]) -> list[int]:
        """How many batches each call reads. Later layers get more: their tensors are smaller, and give fewer rows."""
        if len(batches) == 1:
            return [1] * len(self.calls)
        trial = _ForwardPass(self._graph, batches[0], infer_in_float)
        waiting = []
        for call in self.calls:
            trial.go_to(call)
            waiting.append(_size(trial.values.values()))
        still_to_come = np.maximum.accumulate(waiting[::-1])[::-1]
        relative_sizes = np.cumsum([_size(batch) for batch in batches]) / _size(batches[0])
        return [max(int(np.sum(relative_sizes * values <= _WAITING_VALUES)), 1) for values in still_to_come]
