"""The plain values that a layer's `call` reads from its attributes. A trace of it holds them as constants."""

import numbers
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from qat_plugin.in_place.own_code import names_in_call
from qat_plugin.tracing.plain_objects import MAX_DEPTH, fields_of, is_plain_object

# By the attribute's name, and the keys and names that lead on from it.
Attributes = dict[tuple[Any, ...], Any]


def attributes_read_by(layer: keras.Layer) -> Attributes:
    """Equal for a layer and its copy."""
    names = names_in_call(layer.__class__) - {"name", "built"}
    return dict(_leaves(layer, (), names))


def changed_names(before: Attributes, after: Attributes) -> list[str]:
    paths = (path for path in {**before, **after} if before.get(path) != after.get(path))
    return sorted({path[0] for path in paths})


def _leaves(value: Any, path: tuple[Any, ...], names: frozenset[str]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, numbers.Number | np.generic | str):
        # NaN equals nothing, but its text does.
        yield path, repr(value)
    elif isinstance(value, np.ndarray):
        yield path, hash(value.tobytes())
    elif hasattr(type(value), "__code__"):
        yield path, value.__code__
    elif len(path) < MAX_DEPTH:
        for key, item in _items(value, names).items():
            yield from _leaves(item, (*path, key), names)


def _items(value: Any, names: frozenset[str]) -> dict[Any, Any]:
    if isinstance(value, keras.Layer):
        # Not `getattr` on the layer, which would run its properties.
        return {name: vars(value).get(name, getattr(type(value), name, None)) for name in names - {"call"}}
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if isinstance(key, str | int)}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return fields_of(value) if is_plain_object(value) else {}
