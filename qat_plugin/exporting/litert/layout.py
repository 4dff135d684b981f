"""The LiteRT ops without weights that move, pick or average codes."""

from qat_plugin.errors import QATError
from qat_plugin.exporting.litert import pointwise
from qat_plugin.exporting.litert.emitting import Emitter, Request
from qat_plugin.exporting.litert.flatbuffer import Tensor
from qat_plugin.exporting.litert.kernels import as_image, pair, window


def transpose(request: Request) -> Tensor:
    inputs = [request.x, request.builder.integers(request.node.op.order)]
    return request.builder.op("TRANSPOSE", inputs, request.shape, request.scale)


def concatenate(request: Request) -> Tensor:
    builder, scale = request.builder, request.scale
    parts = [
        x if x.scale == scale else pointwise.apply(request.worker, builder, x, pointwise.values_of(x.scale), scale)
        for x in request.inputs
    ]
    return builder.op("CONCATENATION", parts, request.shape, scale, axis=request.node.op.axis)


def pool(name: str) -> Emitter:
    def emit(request: Request) -> Tensor:
        op = request.node.op
        height, width = pair(op.window)
        return _on_image(request, name, filterHeight=height, filterWidth=width, **window(op.padding, pair(op.strides)))

    return emit


def resize(name: str) -> Emitter:
    def emit(request: Request) -> Tensor:
        return _on_image(request, name, request.builder.integers(as_image(request.shape)[1:3]), halfPixelCenters=True)

    return emit


def _on_image(request: Request, name: str, *others: Tensor, **options: int) -> Tensor:
    builder, x = request.builder, request.x
    inputs = [builder.reshape(x, as_image(x.shape)), *others]
    return builder.reshape(builder.op(name, inputs, as_image(request.shape), x.scale, **options), request.shape)


def reduction(name: str) -> Emitter:
    def emit(request: Request) -> Tensor:
        inputs = [request.x, request.builder.integers(request.node.op.axes)]
        keeps_axes = len(request.shape) == len(request.x.shape)
        return request.builder.op(name, inputs, request.shape, request.scale, keepDims=keeps_axes)

    return emit


def strided_slice(request: Request) -> Tensor:
    builder, x = request.builder, request.x
    spans, sizes, open_ends = [], [], 0
    for axis, (part, size) in enumerate(zip(request.node.op.key, x.shape, strict=True)):
        if size is None and part != slice(None):
            raise QATError(f"{request.node.name!r} slices the batch axis, so a litert file needs batch_size.")
        picked = range(size or 1)[part if isinstance(part, slice) else slice(part, part + 1 or None)]
        spans.append((picked.start, picked.stop, picked.step))
        sizes.append(size and len(picked))
        open_ends |= (size is None or picked.stop < 0) << axis
    bounds = map(builder.integers, zip(*spans, strict=True))
    sliced = builder.op("STRIDED_SLICE", [x, *bounds], tuple(sizes), x.scale, endMask=open_ends)
    return builder.reshape(sliced, request.shape)
