"""Take single batches from data that can only be read from its start, such as a `tf.data.Dataset` or a torch loader."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import keras

# A stream has to be read up to each batch that is taken. Only a repeated one is likely to have more batches than this.
_MOST_STREAMED = 2**17


class Stream(keras.utils.PyDataset):
    """A rising series of indices takes one pass at most. Gives None where the data ends before its stated length."""

    def __init__(self, data: Any, *, remembers: bool = False) -> None:
        super().__init__()
        self._data, self._length = data, min(length_of(data), _MOST_STREAMED)
        self._elements: Iterator[Any] | None = None
        self._next_index = 0
        self._may_jump = hasattr(data, "cardinality")
        self._remembered = functools.cache(self._read) if remembers else None

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._remembered(index) if self._remembered else self._read(index)

    @functools.cached_property
    def _unoptimized(self) -> Any:
        """tf.data would fuse a map with its batch into a step that cannot jump."""
        import tensorflow as tf

        options = tf.data.Options()
        options.experimental_optimization.apply_default_optimizations = False
        options.autotune.enabled = False
        return self._data.with_options(options)

    def _read(self, index: int) -> Any:
        if self._may_jump and index > self._next_index:
            import tensorflow as tf

            # Its prefetching would run the user's code at the same time.
            self._elements = None
            try:
                return tf.data.experimental.at(self._unoptimized, index)
            except tf.errors.OpError:
                # Not every step of its pipeline can. An error in the data itself will come again.
                self._may_jump = False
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


def for_repeated_sampling(data: Any) -> Any:
    """A stream keeps the batches that are taken from it, so that the same sample takes no second pass."""
    is_in_memory = isinstance(data, list | tuple | Mapping | str | bytes) or hasattr(data, "__array__")
    is_a_stream = not (is_in_memory or isinstance(data, keras.utils.PyDataset)) and length_of(data)
    return Stream(data, remembers=True) if is_a_stream else data
