"""Calls that rearrange, pick or average values."""

import itertools
from typing import Any

import keras
import numpy as np

from qat_plugin.ir import ops
from qat_plugin.tracing.call import Call


def unit_axes(call: Call) -> ops.Op:
    """A squeeze or its reverse. The axes before the first that it adds or drops keep their sizes."""
    same = itertools.takewhile(lambda sizes: sizes[0] == sizes[1], zip(call.shape, call.result_shape, strict=False))
    return ops.Reshape(kept=len(list(same)))


def _around(call: Call, margins: Any) -> ops.Margins:
    """The margins of all axes, given those of the spatial ones."""
    by_axis = dict(zip(call.spatial_axes, np.reshape(margins, (-1, 2)).tolist(), strict=True))
    return tuple(tuple(by_axis.get(axis, (0, 0))) for axis in range(len(call.shape)))


def zero_padding(call: Call) -> ops.Op:
    return ops.Pad(widths=_around(call, call.layer.padding))


def pad(call: Call) -> ops.Op:
    values = [value for value in (*call.node.args[1:], call.node.kwargs.get("constant_values")) if value is not None]
    if len(call.node.inputs) > 1 or np.size(values) > 1:
        return ops.Opaque()
    if call.layer.mode != "constant":
        return rearrangement(call)
    by_axis = np.broadcast_to(call.layer.pad_width, (len(call.shape), 2))
    widths = tuple(map(tuple, by_axis.tolist()))
    return ops.PadWith(widths=widths, constant=float(values[0])) if np.any(values) else ops.Pad(widths=widths)


def rearrangement(call: Call, *, keeps_every_value: bool = False) -> ops.Op:
    """Its first argument must be the tensor whose values it moves."""
    first, *others = call.node.inputs
    moves_it = bool(call.node.args) and call.node.args[0] is first and getattr(call.layer, "initial", None) is None
    if not moves_it or any("float" in x.dtype for x in others):
        return ops.Opaque()
    return ops.Rearrange(keeps_every_value=keeps_every_value)


def _inside(margins: ops.Margins) -> tuple[slice, ...]:
    return tuple(slice(start or None, -end or None) for start, end in margins)


def cropping(call: Call) -> ops.Op:
    return ops.Slice(key=_inside(_around(call, call.layer.cropping)))


def centre_crop(call: Call) -> ops.Op:
    """A slice, unless the image is too small, in which case the layer resizes it."""
    sizes = [(call.shape[axis] or 0, call.result_shape[axis] or 1) for axis in call.spatial_axes]
    if len(call.shape) != 4 or len(call.node.inputs) > 1 or any(size < kept for size, kept in sizes):
        return ops.Opaque()
    margins = _around(call, [((size - kept) // 2, (size - kept + 1) // 2) for size, kept in sizes])
    return ops.Slice(key=_inside(margins))


def joining(call: Call, axis: int | None) -> ops.Op:
    """NumPy's other names for a concatenation."""
    operands = keras.tree.flatten(call.node.args)
    is_plain = axis is not None and len(call.shape) > 1 and len(operands) == len(call.node.inputs) > 1
    return ops.Concatenate(axis=call.axes(axis)[0]) if is_plain else ops.Opaque()


def roll(call: Call) -> ops.Op:
    axes = call.axes(call.layer.axis)
    shifts = keras.tree.flatten(call.layer.shift)
    if 0 in axes or not all(isinstance(shift, int | np.integer) for shift in shifts):
        return ops.Opaque()
    return ops.Roll(shifts=tuple((int(axis), int(shift)) for axis, shift in np.broadcast(axes, shifts)))


def index(call: Call) -> ops.Op:
    if len(call.node.inputs) > 1:
        return ops.Opaque()
    key = call.node.args[1]
    parts = list(key) if isinstance(key, tuple) else [key]
    if not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
        return ops.Rearrange()
    gap = parts.index(...) if ... in parts else len(parts)
    indexed = [part for part in parts if type(part) in (int, slice)]
    parts[gap : gap + 1] = [slice(None)] * (len(call.shape) - len(indexed))
    in_result = [part for part in parts if not isinstance(part, int)]
    new_axes = [axis for axis, part in enumerate(in_result) if part is None]
    return ops.Slice(key=tuple(part for part in parts if part is not None), new_axes=tuple(new_axes))


def _pooling(call: Call) -> dict[str, Any]:
    layer = call.layer
    window, strides = map(call.per_spatial_axis, (layer.pool_size, layer.strides or layer.pool_size))
    return {"window": window, "strides": strides, "padding": layer.padding, "channels_first": call.channels_first}


def max_pool(call: Call) -> ops.Op:
    return ops.MaxPool(**_pooling(call))


def mean(call: Call, axes: tuple[int, ...], *, masked: bool = False) -> ops.Op:
    """A mean over all spatial axes is a global pool. One over the last axis alone is more likely part of a norm."""
    rank = len(call.shape)
    channels_last, channels_first = set(range(1, rank - 1)), set(range(2, rank))
    is_pool = set(axes) in (channels_last, channels_first) and set(axes) not in (set(), {rank - 1})
    return ops.Mean(axes=axes, is_average_pool=is_pool, masked=masked)


def average_pool(call: Call) -> ops.Op:
    pool = ops.AveragePool(**_pooling(call))
    sizes = [(call.shape[axis], call.result_shape[axis]) for axis in call.spatial_axes]
    covers_all = sizes == [(size, 1) for size in pool.window]
    return mean(call, call.spatial_axes) if covers_all else pool


def adaptive_pool(call: Call, kind: type[ops.Pool]) -> ops.Op:
    """An ordinary pool, if the result's sizes divide the input's."""
    sizes = [(call.shape[axis] or 0, call.result_shape[axis] or 1) for axis in call.spatial_axes]
    if not all(size and size % count == 0 for size, count in sizes):
        return ops.Opaque()
    window = tuple(size // count for size, count in sizes)
    return kind(window=window, strides=window, padding="valid", channels_first=call.channels_first)


def resize(call: Call, *, repeats: bool) -> ops.Op:
    """`repeats` is for the layers whose `size` is a factor."""
    layer = call.layer
    extras = any(getattr(layer, key, False) for key in ("antialias", "crop_to_aspect_ratio", "pad_to_aspect_ratio"))
    interpolation = getattr(layer, "interpolation", "nearest")
    if extras or len(call.node.inputs) > 1 or interpolation not in ("nearest", "bilinear"):
        return ops.Opaque()
    traits: dict[str, Any] = {
        "factors": call.per_spatial_axis(layer.size) if repeats else None,
        "channels_first": call.channels_first,
        # A tensor of three axes is resized as one image.
        "exact": repeats or len(call.shape) == 4,
    }
    if interpolation == "bilinear":
        return ops.ResizeBilinear(**traits)
    return ops.ResizeNearest(**traits)
