"""Turn whatever `fit` or `predict` takes into checked NumPy batches."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import tree

from qat_plugin.calibration.streams import Stream, length_of
from qat_plugin.errors import QATError
from qat_plugin.tracing.graph import Graph, Tensor
from qat_plugin.tracing.keras_private import maker

_BATCH_SIZE = 32
# How far to look ahead for batches of other sizes. What a generator has given stays in memory until it is used.
_SEEN_BATCHES = 128
_SEEN_VALUES = 2**24
_SEEN_OF_INDEXED = 16
# Larger batches give only some of their examples, so that the sample comes from many places.
_PLACES, _ALWAYS_WHOLE = 16, 256


@dataclass(frozen=True)
class Batch:
    inputs: list[np.ndarray]
    labels: Any


class Batches:
    """At most `max_samples` examples: spread evenly over data of known length, else the first ones."""

    def __init__(self, data: Any, graph: Graph, argument: str, max_samples: int | None, shuffle: bool = False) -> None:
        if max_samples is not None and max_samples < 1:
            raise QATError(f"max_samples must be at least 1, or None for all, but is {max_samples}.")
        self._graph = graph
        self._argument = argument
        self._limit = max_samples
        self._shuffle = shuffle
        # How many batches it gives, if the data knows its length.
        self.count: int | None = None
        self._batches = self._open(_lists_as_arrays(data))

    def __iter__(self) -> Iterator[Batch]:
        seen = 0
        for batch in self._batches:
            if len(batch.inputs[0]):
                yield batch
            seen += len(batch.inputs[0])
            if self._limit is not None and seen >= self._limit:
                return
        if not seen:
            raise QATError(f"{self._argument} is empty. Pass at least one batch; a generator can be read only once.")

    def _open(self, data: Any) -> Iterator[Batch]:
        if isinstance(data, keras.utils.PyDataset) and data.num_batches is not None:
            return self._across(data)
        # A list of like arrays for a model with one input is a list of batches. Otherwise it has an array per input.
        if _is_arrays(data) and not (isinstance(data, list) and self._lists_batches(data)):
            return map(self._checked, self._slices(data))
        is_iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
        if isinstance(data, str | bytes) or not is_iterable:
            raise QATError(
                f"{self._argument} must be arrays, a tf.data.Dataset, a PyDataset or a generator of batches, "
                f"but is a {type(data).__name__}."
            )
        repeats_forever = hasattr(data, "cardinality") and data.cardinality() == -1
        endless = isinstance(data, keras.utils.PyDataset) or repeats_forever
        if endless and self._limit is None:
            raise QATError(f"{self._argument} never ends, so max_samples cannot be None.")
        if isinstance(data, keras.utils.PyDataset):
            return map(self._checked, map(data.__getitem__, itertools.count()))
        length = length_of(data)
        if length and self._limit:
            return self._across(Stream(data))
        self.count = length or None
        return map(self._checked, data)

    def _across(self, data: keras.utils.PyDataset) -> Iterator[Batch]:
        length = data.num_batches
        if not length or (element := data[0]) is None:
            return iter(())
        first = self._checked(element)
        size = max(len(first.inputs[0]), 1)
        limit = self._limit or math.inf
        # The last batch may be short. A model that states its batch size may rely on it.
        is_thinned = size * (length - 1) >= limit and not self._graph.inputs[0].shape[0]
        share = max(math.ceil(limit / min(length, _PLACES)), _ALWAYS_WHOLE) if is_thinned else None
        self.count = math.ceil(min(limit / min(size, share or size), length))

        def sample() -> Iterator[Batch]:
            """After the first batch, one from each of as many equal stretches as the rest of the limit allows."""
            random = np.random.default_rng(0)
            batch, end, seen = first, 1, 0
            for count in itertools.count(1):
                batch = _thinned(batch, share) if share else batch
                yield batch
                seen += len(batch.inputs[0])
                wanted = math.ceil(min((limit - seen) * count / max(seen, 1), length - end))
                if wanted <= 0:
                    return
                start, end = end, end + (length - end) // wanted
                if (element := data[int(random.integers(start, end))]) is None:
                    return
                batch = self._checked(element)

        return sample()

    def _lists_batches(self, data: list[Any]) -> bool:
        if len(self._graph.inputs) != 1:
            return False
        shapes = [np.shape(item) for item in data]
        are_alike = len({shape[1:] for shape in shapes}) == 1
        return are_alike or all(fits(shape, self._graph.inputs[0].shape) for shape in shapes)

    def _slices(self, data: Any) -> Iterator[Any]:
        data = tree.map_structure(lambda x: x if x is None or isinstance(x, np.ndarray) else as_numpy(x), data)
        lengths = {len(array) if array.ndim else 0 for array in tree.flatten(data) if array is not None}
        if len(lengths) > 1:
            raise QATError(f"The arrays in {self._argument} differ in length: {sorted(lengths)}.")
        # A model that states its batch size may rely on it.
        size = self._graph.inputs[0].shape[0] or _BATCH_SIZE
        in_whole_batches = math.ceil(self._limit / size) * size if self._limit else None
        indices = _spread(lengths.pop(), in_whole_batches)
        if self._shuffle:
            indices = np.random.default_rng(0).permutation(indices)
        self.count = math.ceil(len(indices) / size)

        def take(start: int) -> Any:
            return tree.map_structure(lambda x: None if x is None else x[indices[start : start + size]], data)

        return map(take, range(0, len(indices), size))

    def _preprocessed(self, element: Any) -> Any:
        """Apply the model's preprocessor as `predict` would, unless the element already has the model's input keys."""
        x, y, _ = keras.utils.unpack_x_y_sample_weight(element if isinstance(element, tuple) else (element,))
        keys = self._graph.input_structure
        has_named_inputs = isinstance(keys, dict) and len(keys) > 1
        is_done = has_named_inputs and isinstance(x, dict) and keys.keys() <= x.keys()
        if self._graph.preprocess is None or is_done:
            return element
        x = tree.map_structure(lambda a: a.tolist() if isinstance(a, np.ndarray) and a.dtype.kind in "OU" else a, x)
        return self._graph.preprocess(x, y)

    def _checked(self, element: Any) -> Batch:
        expected = self._graph.inputs
        element = self._preprocessed(element)
        x = element
        labels = None
        # Two arrays are both inputs if the model has two, and otherwise inputs and labels.
        packed = isinstance(element, tuple | list) and 1 <= len(element) <= 3
        is_not_just_inputs = packed and len(tree.flatten(element)) != len(expected)
        if is_not_just_inputs and len(tree.flatten(element[0])) >= len(expected):
            x = element[0]
            labels = element[1] if len(element) > 1 else None
        if isinstance(x, dict):
            structure = self._graph.input_structure
            keys = list(structure) if isinstance(structure, dict) else [maker(tensor).name for tensor in expected]
            if missing := [key for key in keys if key not in x]:
                raise QATError(f"{self._argument} has the keys {list(x)}, but the model's inputs need {missing}.")
            x = {key: x[key] for key in keys} if isinstance(structure, dict) else [x[key] for key in keys]
        arrays = tree.flatten(x)
        if len(arrays) != len(expected):
            raise QATError(f"The model has {len(expected)} input(s), but {self._argument} gives {len(arrays)}.")
        return Batch([self._fitted(array, tensor) for array, tensor in zip(arrays, expected, strict=True)], labels)

    def _fitted(self, value: Any, expected: Tensor) -> np.ndarray:
        array = given = as_numpy(value)
        name = maker(expected).name
        lacks_last_axis = array.ndim == expected.ndim - 1 and expected.shape[-1] == 1
        if lacks_last_axis and fits((*array.shape, 1), expected.shape):
            array = array[..., None]
        if array.ndim == expected.ndim + 1 and array.shape[-1] == 1:
            array = array[..., 0]
        if not fits(array.shape, expected.shape):
            unbatched = fits((1, *given.shape), expected.shape)
            raise QATError(
                f"{self._argument} gives batches of shape {given.shape}, but the input {name!r} takes "
                f"{expected.shape}. " + ("Add a batch axis, as with .batch(32)." if unbatched else "Resize the data.")
            )
        if expected.dtype == "string":
            return array
        if array.dtype.kind in "OSU" or not np.isfinite(array).all():
            raise QATError(
                f"{self._argument} holds NaN, infinity or text for the input {name!r}. Remove or repair those examples."
            )
        return array.astype(expected.dtype, copy=False)


def _thinned(batch: Batch, count: int) -> Batch:
    size = len(batch.inputs[0])
    if size <= count:
        return batch
    rows = _spread(size, count)

    def take(value: Any) -> Any:
        has_a_row_each = tuple(getattr(value, "shape", ()))[:1] == (size,)
        return as_numpy(value)[rows] if has_a_row_each else value

    return Batch(list(map(take, batch.inputs)), tree.map_structure(take, batch.labels))


def first_batches(data: Any, input_count: int | None) -> tuple[list[Any], Any]:
    """Some batches that show the data's shapes, and data that still has them. Whole arrays count as one batch."""
    data = _lists_as_arrays(data)
    if _is_arrays(data):
        is_listed = isinstance(data, list) and input_count == 1 and len(set(map(np.ndim, data))) == 1
        return data if is_listed else [data], data
    if isinstance(data, keras.utils.PyDataset):
        count = _SEEN_OF_INDEXED if data.num_batches is None else data.num_batches
        taken = (data[int(index)] for index in _spread(count, _SEEN_OF_INDEXED))
        elements: Iterable[Any] = (element for element in taken if element is not None)
    else:
        elements = data
    found = []
    size = 0
    for element in itertools.islice(elements, _SEEN_BATCHES):
        found.append(element)
        size += sum(math.prod(getattr(x, "shape", ())) for x in tree.flatten(element))
        if size > _SEEN_VALUES or _has_fixed_sizes(data):
            break
    if not found:
        raise QATError("calibration_data is empty. Pass at least one batch.")
    return found, itertools.chain(found, data) if isinstance(data, Iterator) else data


def inputs_in(element: Any, input_count: int | None) -> Any:
    """A batch without its labels. Two arrays are both inputs if the model has two."""
    if not isinstance(element, tuple | list):
        return element
    if len(tree.flatten(element[0])) == input_count:
        return element[0]
    is_all_inputs = isinstance(element, list) or len(tree.flatten(element)) == input_count
    return element if is_all_inputs else element[0]


def _has_fixed_sizes(data: Any) -> bool:
    if not hasattr(data, "element_spec"):
        return False
    specs = [spec for spec in tree.flatten(data.element_spec) if spec is not None]
    return all(spec.shape[1:].is_fully_defined() for spec in specs)


def _lists_as_arrays(data: Any) -> Any:
    if isinstance(data, tuple):
        return tuple(map(_lists_as_arrays, data))
    first = data
    while isinstance(first, list) and first:
        first = first[0]
    return np.asarray(data) if isinstance(data, list) and isinstance(first, int | float | str) else data


def _is_arrays(data: Any) -> bool:
    """Whole arrays, as opposed to a list of batches or another source of them."""
    leaves = [leaf for leaf in tree.flatten(data) if leaf is not None]
    listed_batches = isinstance(data, list) and any(isinstance(item, tuple) for item in data)
    return bool(leaves) and not listed_batches and all(hasattr(leaf, "__array__") for leaf in leaves)


def as_numpy(value: Any) -> np.ndarray:
    return keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)


def _spread(length: int, limit: int | None) -> np.ndarray:
    if limit is None or length <= limit:
        return np.arange(length)
    # Random rather than strided, which could coincide with the order of the classes.
    return np.sort(np.random.default_rng(0).choice(length, limit, replace=False))


def fits(shape: Sequence[int], expected: Sequence[int | None]) -> bool:
    if len(shape) != len(expected):
        return False
    return all(wanted in (None, size) for size, wanted in zip(shape[1:], expected[1:], strict=True))
