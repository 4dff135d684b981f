"""The LiteRT ops without weights that move, pick or average codes."""

from typing import Any

import keras
import numpy as np

from qat_plugin.exporting.litert.flatbuffer import Builder, Scale, Value
from qat_plugin.exporting.litert.kernels import as_image, pad, pair, window
from qat_plugin.exporting.signature import Shape
from qat_plugin.frontend.graph import Node
from qat_plugin.planning.forms import stock_name


class Unsupported(Exception):
    """The reason why a call has no int8 op."""


def pad_widths(node: Node) -> list[tuple[int, int]] | None:
    """Before and after each axis, if the call pads with zeros."""
    name = stock_name(node.op)
    if name.startswith("ZeroPadding"):
        return [(0, 0), *map(tuple, np.reshape(node.op.padding, (-1, 2)).tolist()), (0, 0)]
    if name == "Pad":
        return list(map(tuple, np.broadcast_to(node.op.pad_width, (node.inputs[0].ndim, 2)).tolist()))
    return None


def on_same_grid(builder: Builder, node: Node, x: Value, shape: Shape) -> Value:
    op, name, rank = node.op, stock_name(node.op), len(x.shape)
    if name in ("Reshape", "Flatten", "Squeeze", "ExpandDims"):
        return builder.reshape(x, shape)
    if name in ("Permute", "Transpose"):
        axes = (0, *op.dims) if name == "Permute" else op.axes or range(rank)[::-1]
        return builder.op("TRANSPOSE", [x, builder.integers([axis % rank for axis in axes])], shape, x.scale)
    if widths := pad_widths(node):
        return pad(builder, x, widths)
    if name.startswith("Cropping"):
        ends = np.reshape(op.cropping, (-1, 2)).tolist()
        return _slice(builder, x, (slice(None), *(slice(start, -end or None) for start, end in ends)), shape)
    if name == "GetItem":
        return _slice(builder, x, node.args[1], shape)
    if name.startswith("GlobalMax"):
        return _reduce(builder, "REDUCE_MAX", x, range(1, rank - 1), shape, x.scale)
    if rank not in (3, 4) or not name.startswith(("MaxPool", "AveragePool", "UpSampling", "Resiz")):
        raise Unsupported(f"there is no int8 op for {type(op).__name__}")
    image, result = builder.reshape(x, as_image(x.shape)), as_image(shape)
    if "Pool" in name:
        height, width = pair(op.pool_size, rank)
        options = window(op.padding, pair(op.strides or op.pool_size, rank))
        kind = "MAX_POOL_2D" if "Max" in name else "AVERAGE_POOL_2D"
        y = builder.op(kind, [image], result, x.scale, filterHeight=height, filterWidth=width, **options)
    else:
        kind = "RESIZE_BILINEAR" if getattr(op, "interpolation", "") == "bilinear" else "RESIZE_NEAREST_NEIGHBOR"
        y = builder.op(kind, [image, builder.integers(result[1:3])], result, x.scale, halfPixelCenters=True)
    return builder.reshape(y, shape)


def mean(builder: Builder, node: Node, x: Value, shape: Shape, scale: Scale) -> Value:
    axes: Any = range(1, len(x.shape) - 1)
    if stock_name(node.op) == "Mean":
        axes = range(len(x.shape)) if node.op.axis is None else keras.tree.flatten(node.op.axis)
    return _reduce(builder, "MEAN", x, axes, shape, scale)


def _reduce(builder: Builder, name: str, x: Value, axes: Any, shape: Shape, scale: Scale) -> Value:
    axes = builder.integers([axis % len(x.shape) for axis in axes])
    return builder.op(name, [x, axes], shape, scale, keepDims=len(shape) == len(x.shape))


def _slice(builder: Builder, x: Value, key: Any, shape: Shape) -> Value:
    parts = [part for part in (key if isinstance(key, tuple) else (key,)) if part is not None]
    if not all(isinstance(part, int | slice) or part is ... for part in parts):
        raise Unsupported("it indexes with an array")
    gap = parts.index(...) if ... in parts else len(parts)
    parts[gap : gap + 1] = [slice(None)] * (len(x.shape) - len(parts) + (... in parts))
    spans, sizes, open_ends = [], [], 0
    for axis, (part, size) in enumerate(zip(parts, x.shape, strict=True)):
        if size is None and part != slice(None):
            raise Unsupported("it slices the batch axis; pass batch_size to fix that")
        picked = range(size or 1)[part if isinstance(part, slice) else slice(part, part + 1 or None)]
        spans.append((picked.start, picked.stop, picked.step))
        sizes.append(size and len(picked))
        open_ends |= (size is None or picked.stop < 0) << axis
    bounds = map(builder.integers, zip(*spans, strict=True))
    return builder.reshape(builder.op("STRIDED_SLICE", [x, *bounds], tuple(sizes), x.scale, endMask=open_ends), shape)
