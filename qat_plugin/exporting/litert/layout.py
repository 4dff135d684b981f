"""The LiteRT ops without weights that move, pick or average integer values."""

from dataclasses import replace

import numpy as np

from qat_plugin.exporting.litert import pointwise
from qat_plugin.exporting.litert.emitting import Emitter, Request
from qat_plugin.exporting.litert.flatbuffer import Builder, Tensor
from qat_plugin.exporting.litert.kernels import as_image, pair, window


def transpose(request: Request) -> Tensor:
    inputs = [request.x, request.builder.integers(request.node.op.order)]
    return request.builder.op("TRANSPOSE", inputs, request.shape, request.qparams)


def on_result_qparams(request: Request) -> list[Tensor]:
    """The inputs, requantized to the result's scale and zero point, for an op that only picks among their values."""
    return [pointwise.on_qparams(request, x) for x in request.inputs]


def concatenate(request: Request) -> Tensor:
    axis = request.node.op.axis
    return request.builder.op("CONCATENATION", on_result_qparams(request), request.shape, request.qparams, axis=axis)


def pad_with(request: Request) -> Tensor:
    builder, op, qparams = request.builder, request.node.op, request.qparams
    inputs = [
        *on_result_qparams(request),
        builder.integers(op.widths),
        builder.qvalues(qparams.qvalue(op.constant), qparams),
    ]
    return builder.op("PADV2", inputs, request.shape, qparams)


def pool(name: str) -> Emitter:
    def emit(request: Request) -> Tensor:
        op = request.node.op
        height, width = pair(op.window)
        return _on_image(request, name, filterHeight=height, filterWidth=width, **window(op.padding, pair(op.strides)))

    return emit


def resize(name: str) -> Emitter:
    def emit(request: Request) -> Tensor:
        builder, x = request.builder, request.builder.reshape(request.x, as_image(request.x.shape))
        sizes = as_image(request.shape)[1:3]
        if None in sizes:
            wanted = builder.each("MUL", builder.sizes_of(x, [1, 2]), builder.integers(pair(request.node.op.factors)))
        else:
            wanted = builder.integers(sizes)
        return _on_image(replace(request, inputs=[x]), name, wanted, halfPixelCenters=True)

    return emit


def nearest(request: Request) -> Tensor:
    """The builtin op takes images, so a volume is gathered along each axis."""
    x = request.x
    if len(x.shape) < 5:
        return resize("RESIZE_NEAREST_NEIGHBOR")(request)
    for axis, factor in enumerate(request.node.op.factors, 1):
        x = _gathered(request.builder, x, axis, np.arange(x.shape[axis] or 0).repeat(factor))
    return x


def roll(request: Request) -> Tensor:
    """As two slices joined in swapped order, since NPUs have those ops."""
    builder, x = request.builder, request.x
    for axis, shift in request.node.op.shifts:
        size = x.shape[axis]
        if size is None:
            count = builder.sizes_of(x, axis)
            places = builder.op("RANGE", [builder.integers(0), count, builder.integers(1)], (None,), "int32")
            x = builder.gather(x, builder.each("FLOOR_MOD", builder.each("SUB", places, shift), count), axis)
        elif cut := -shift % size:
            parts = [_part(builder, x, axis, start, stop) for start, stop in ((cut, size), (0, cut))]
            x = builder.op("CONCATENATION", parts, x.shape, x.qparams, axis=axis)
    return x


def _part(builder: Builder, x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    shape = (*x.shape[:axis], stop - start, *x.shape[axis + 1 :])
    corner = [start if each == axis else 0 for each in range(len(shape))]
    sizes = [size or -1 for size in shape]
    return builder.op("SLICE", [x, builder.integers(corner), builder.integers(sizes)], shape, x.qparams)


def _gathered(builder: Builder, x: Tensor, axis: int, positions: np.ndarray) -> Tensor:
    shape = (*x.shape[:axis], len(positions), *x.shape[axis + 1 :])
    return builder.op("GATHER", [x, builder.integers(positions)], shape, x.qparams, axis=axis)


def _on_image(request: Request, name: str, *others: Tensor, **options: int) -> Tensor:
    builder, x = request.builder, request.x
    inputs = [builder.reshape(x, as_image(x.shape)), *others]
    return builder.reshape(builder.op(name, inputs, as_image(request.shape), x.qparams, **options), request.shape)


def reduction(name: str) -> Emitter:
    def emit(request: Request) -> Tensor:
        inputs = [request.x, request.builder.integers(request.node.op.axes)]
        keeps_axes = len(request.shape) == len(request.x.shape)
        return request.builder.op(name, inputs, request.shape, request.qparams, keepDims=keeps_axes)

    return emit


def strided_slice(request: Request) -> Tensor:
    builder, x = request.builder, request.x
    spans = []
    sizes = []
    open_starts = 0
    open_ends = 0
    for axis, (index, size) in enumerate(zip(request.node.op.key, x.shape, strict=True)):
        part = index if isinstance(index, slice) else slice(index, index + 1 or None)
        if size is None:
            sizes.append(None if isinstance(index, slice) else 1)
        else:
            picked = range(size)[part]
            part = slice(picked.start, None if picked.stop < 0 else picked.stop, picked.step)
            sizes.append(len(picked))
        spans.append((part.start or 0, part.stop or 0, part.step or 1))
        open_starts |= (part.start is None) << axis
        open_ends |= (part.stop is None) << axis
    bounds = map(builder.integers, zip(*spans, strict=True))
    options = {"beginMask": open_starts, "endMask": open_ends}
    return builder.reshape(builder.op("STRIDED_SLICE", [x, *bounds], tuple(sizes), x.qparams, **options), request.shape)
