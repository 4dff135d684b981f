"""Take single batches from data that can only be read from its start, such as a `tf.data.Dataset` or a torch loader."""

import itertools
from collections.abc import Iterator
from typing import Any

import keras

# A stream has to be read up to each batch that is taken. Only a repeated one is likely to have more batches than this.
_MOST_STREAMED = 2**17


class Stream(keras.utils.PyDataset):
    """A rising series of indices takes one pass. Gives None where the data ends before its stated length."""

    def __init__(self, data: Any) -> None:
        super().__init__()
        self._data, self._length = data, min(length_of(data), _MOST_STREAMED)
        self._elements: Iterator[Any] | None = None
        self._next_index = 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        if self._elements is None or index < self._next_index:
            self._elements, self._next_index = iter(self._data), 0
        skipped = index - self._next_index
        self._next_index = index + 1
        return next(itertools.islice(self._elements, skipped, None), None)


def length_of(data: Any) -> int:
    """The number of its batches, or zero if it does not tell."""
    if hasattr(data, "cardinality"):
        return max(int(data.cardinality()), 0)
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return 0
