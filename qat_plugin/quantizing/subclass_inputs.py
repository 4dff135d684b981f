"""What a subclassed model takes. It states that nowhere, and its calibration data is only one example of it."""

import contextlib
import functools
from typing import Any

import keras
import numpy as np
from keras import tree

from qat_plugin.calibration.batches import as_numpy, first_batches, inputs_in
from qat_plugin.ir.program import Shape
from qat_plugin.tracing.bodies import has_no_call
from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.graph import Tensor

_PROBED_EXAMPLES = 2
# Bytes that reach this value are pixels. What a fraction adds to those is below the error of 8 bits.
_BRIGHT = 128


def inputs_like(model: keras.Model, data: Any) -> tuple[Any, Any]:
    """Symbolic inputs for the model, and data that still begins with its first batch."""
    count = _input_count(model)
    elements, data = first_batches(data, count)
    batches = [inputs_in(element, count) for element in elements]
    example = batches[0]
    arrays = list(map(as_numpy, tree.flatten(example)))
    dtypes = list(map(_dtype_of, arrays))
    shapes = _common_shapes(batches)
    if not has_no_call(model):
        probe = _Probe(model, example)
        dtypes = _widest_types(probe, arrays, dtypes)
        arrays = [x[:_PROBED_EXAMPLES] for x in arrays]
        arrays = [x if dtype == "string" else x.astype(dtype) for x, dtype in zip(arrays, dtypes, strict=True)]
        if (spec := getattr(data, "element_spec", None)) is not None:
            shapes = _with_free_axes(probe, arrays, shapes, tree.flatten(inputs_in(spec, count)))
    return tree.pack_sequence_as(example, list(map(Tensor, shapes, dtypes))), data


def _dtype_of(array: np.ndarray) -> str:
    return "string" if array.dtype.kind in "OSU" else array.dtype.name


def _input_count(model: keras.Model) -> int | None:
    shapes = (model.get_build_config() or {}).get("input_shape")
    return None if shapes is None else len(tree.flatten(tree.map_shape_structure(lambda _: 0, shapes)))


class _Probe:
    """Runs a copy of the model, so that whatever its `call` records or counts leaves the caller's alone."""

    def __init__(self, model: keras.Model, structure: Any) -> None:
        self._model, self._structure = model, structure

    @functools.cached_property
    def _copy(self) -> keras.Model:
        return Copier(dtype="float32", share_weights=True)(self._model)

    def results(self, arrays: list[np.ndarray]) -> np.ndarray | None:
        """All outputs in one vector, or None if the model does not take these inputs."""
        with contextlib.suppress(Exception), keras.StatelessScope():
            inputs = tree.pack_sequence_as(self._structure, list(map(_as_tensor, arrays)))
            outputs = tree.flatten(self._copy(inputs, training=False))
            return np.concatenate([keras.ops.convert_to_numpy(x).astype(float).ravel() for x in outputs])
        return None

    def traces(self, shapes: list[Shape], arrays: list[np.ndarray]) -> bool:
        with contextlib.suppress(Exception):
            inputs = [Tensor(shape, _dtype_of(x)) for shape, x in zip(shapes, arrays, strict=True)]
            self._copy.compute_output_spec(tree.pack_sequence_as(self._structure, inputs))
            return True
        return False


def _as_tensor(array: np.ndarray) -> Any:
    return keras.ops.convert_to_tensor(array, "float32" if array.dtype == np.float64 else None)


def _common_shapes(batches: list[Any]) -> list[Shape]:
    """An axis is free if the batches differ in it. One of another rank is left for calibration to refuse."""
    shapes: list[Shape] = []
    for first, *others in zip(*(map(np.shape, tree.flatten(batch)) for batch in batches), strict=False):
        axes = zip(first, *(shape for shape in others if len(shape) == len(first)), strict=True)
        sizes = [own if len({own, *rest}) == 1 else None for own, *rest in axes]
        shapes.append((None, *sizes[1:]))
    return shapes


def _with_free_axes(probe: _Probe, arrays: list[np.ndarray], shapes: list[Shape], specs: list[Any]) -> list[Shape]:
    """Also free the axes that a dataset leaves open, unless the model needs their size."""
    open_axes = [
        {axis for axis in range(1, x.ndim) if spec.shape.rank is None or spec.shape[axis] is None}
        for x, spec in zip(arrays, specs, strict=True)
    ]
    for axis in sorted(set().union(*open_axes)):
        # In all inputs at once, as ids and their mask have one length.
        chosen = [axis in axes for axes in open_axes]
        freed = [(*s[:axis], None, *s[axis + 1 :]) if free else s for s, free in zip(shapes, chosen, strict=True)]
        shorter = [np.delete(x, -1, axis) if free else x for x, free in zip(arrays, chosen, strict=True)]
        longer = [np.repeat(x, 2, axis) if free else x for x, free in zip(arrays, chosen, strict=True)]
        if freed == shapes or all(probe.results(other) is None for other in (shorter, longer)):
            continue
        if probe.traces(freed, arrays):
            shapes = freed
    return shapes


def _widest_types(probe: _Probe, arrays: list[np.ndarray], dtypes: list[str]) -> list[str]:
    """An input casts what it is given, so a narrow type would cut off fractions or wrap large ids."""
    widest = [_widest_type(probe, arrays, index, dtype) for index, dtype in enumerate(dtypes)]
    if not any(map(keras.backend.is_int_dtype, widest)):
        return widest
    # Zeros and ones beside ids are their mask.
    are_masks = [x.dtype.kind in "biu" and np.isin(x, (0, 1)).all() for x in arrays]
    return [own if is_mask else wide for own, wide, is_mask in zip(dtypes, widest, are_masks, strict=True)]


def _widest_type(probe: _Probe, arrays: list[np.ndarray], index: int, dtype: str) -> str:
    if keras.backend.is_float_dtype(dtype):
        return "float32"
    if arrays[index].dtype.kind not in "biu":
        return dtype
    are_pixels = dtype == "uint8" and arrays[index].max(initial=0) >= _BRIGHT
    arrays = [x[:_PROBED_EXAMPLES] for x in arrays]
    own = arrays[index]

    def results(values: np.ndarray) -> np.ndarray | None:
        return probe.results([*arrays[:index], values, *arrays[index + 1 :]])

    expected = results(own)

    def means_the_same(wider: str) -> bool:
        if (actual := results(own.astype(wider))) is None:
            return False
        return expected is None or np.allclose(actual, expected, 1e-4, 1e-6, equal_nan=True)

    def reads_fractions(values: np.ndarray) -> bool:
        # A lookup, a comparison with a whole number and a cast to bool all treat these two alike.
        low, high = (results(values.astype("float32") + np.float32(fraction)) for fraction in (0.125, 0.25))
        return low is not None and high is not None and not np.array_equal(low, high, equal_nan=True)

    # Zeros too, as large values may saturate the outputs.
    if means_the_same("float32") and any(map(reads_fractions, (own, np.zeros_like(own)))):
        return dtype if are_pixels and expected is not None else "float32"
    is_narrow = dtype != "bool" and own.itemsize < np.dtype("int32").itemsize
    return "int32" if is_narrow and means_the_same("int32") else dtype
