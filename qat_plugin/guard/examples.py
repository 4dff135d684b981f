"""Keep a few examples of a stream that can be read only once."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from qat_plugin.tracing.graph import Graph

Inputs = list[np.ndarray]
T = TypeVar("T")

# As many examples are kept as hold `_KEPT_VALUES`, within these bounds.
_MIN_KEPT, _MAX_KEPT, _KEPT_VALUES = 32, 512, 2**22
_FIRST_BATCHES = 4
# Computing this many activations, over all layers, takes about as long as the overhead of calling the layers.
_FREE_VALUES = 2**21
# A glance runs one example in `_GLANCE_SHARE`. A close look runs enough to compute `_CLOSE_VALUES` activations.
_GLANCE_SHARE, _CLOSE_VALUES = 64, 2**27
_MIN_FOR_A_GLANCE, _MIN_FOR_A_CLOSE_LOOK = 2, 8


class Examples:
    """Copies of evenly spread examples, all of the first one's shape."""

    def __init__(self, graph: Graph) -> None:
        self._batch_size = graph.inputs[0].shape[0]
        results = [tensor for node in graph.nodes for tensor in node.outputs]
        # The activations of one example, over all layers.
        self._work = sum(math.prod(size or 32 for size in tensor.shape[1:]) for tensor in results) or 1
        # That counts a free axis as 32 long, and so does this.
        self._assumed_values = sum(math.prod(size or 32 for size in x.shape[1:]) for x in graph.inputs) or 1
        self._rows: list[Inputs] = []
        self._seen, self._stride = 0, 1
        self._first_batch: Inputs = []
        self._keeps_to_first_batch = False

    @classmethod
    def of_the_start(cls, graph: Graph, batches: Iterable[Sequence[np.ndarray]]) -> "Examples":
        """From the first few batches, for a stream that nothing else reads."""
        examples = cls(graph)
        for inputs in itertools.islice(batches, _FIRST_BATCHES):
            examples.add(inputs)
        return examples

    def add(self, inputs: Sequence[np.ndarray]) -> None:
        self._first_batch = self._first_batch or [array.copy() for array in inputs]
        if self._rows and [array.shape[1:] for array in inputs] != [row.shape[1:] for row in self._rows[0]]:
            return
        values_each = sum(array[0].size for array in inputs) or 1
        capacity = np.clip(_KEPT_VALUES // values_each, _MIN_KEPT, _MAX_KEPT)
        for index in range(len(inputs[0])):
            if self._seen % self._stride == 0:
                self._rows.append([array[index : index + 1].copy() for array in inputs])
            if len(self._rows) > capacity:
                self._rows = self._rows[::2]
                self._stride *= 2
            self._seen += 1

    def tried(self, look: Callable[[], T]) -> T:
        """Run `look`, and if it fails, again on the first batch: a model that groups frames into clips needs that."""
        try:
            return look()
        except Exception:  # Each back end has its own error type. An unrelated error comes again below.
            self._keeps_to_first_batch = True
        return look()

    def small_sample(self) -> Inputs:
        """So few that running them is a small part of the work on the whole stream."""
        share = min(self._seen // _GLANCE_SHARE, _MIN_FOR_A_CLOSE_LOOK)
        return self._spread(max(share, _FREE_VALUES // self._work_each(), _MIN_FOR_A_GLANCE))

    def large_sample(self) -> Inputs:
        return self._spread(max(_CLOSE_VALUES // self._work_each(), _MIN_FOR_A_CLOSE_LOOK))

    def in_batches(self) -> list[Inputs]:
        """All that are kept."""
        size = self._batch_size or len(self._first_batch[0])
        if self._keeps_to_first_batch or len(self._rows) < size:
            return [self._first_batch]
        return [_joined(self._rows[end - size : end]) for end in range(size, len(self._rows) + 1, size)]

    def reduced(self) -> "Examples":
        """A copy that holds only the large sample."""
        twin = copy.copy(self)
        twin._first_batch = sample = self.large_sample()
        twin._rows = [[array[index : index + 1] for array in sample] for index in range(len(sample[0]))]
        return twin

    def _work_each(self) -> int:
        values = sum(array[0].size for array in self._first_batch)
        return self._work * max(values // self._assumed_values, 1)

    def _spread(self, count: int) -> Inputs:
        if self._keeps_to_first_batch:
            return self._first_batch
        # A model that states its batch size may rely on it.
        count = self._batch_size or min(count, len(self._rows))
        rows = [self._rows[round(place)] for place in np.linspace(0, len(self._rows) - 1, count)]
        return _joined(rows)


def _joined(rows: Sequence[Inputs]) -> Inputs:
    return [np.concatenate(arrays) for arrays in zip(*rows, strict=True)]
