"""From ops to LiteRT's. A chain of pointwise ops has no row: `writing` makes it one function of a code."""

from typing import NamedTuple

from qat_plugin.exporting.litert import kernels, layout, pointwise
from qat_plugin.exporting.litert.emitting import Emitter, Request
from qat_plugin.exporting.litert.flatbuffer import Tensor
from qat_plugin.ir import ops
from qat_plugin.numerics.grid import Scale


class Row(NamedTuple):
    emit: Emitter
    # Whether it can do a ReLU or a ReLU6 as well.
    fuses: bool = False
    # Whether its arithmetic is in fixed point, and may pick either code beside the exact value.
    is_approximate: bool = False


def _binary(name: str) -> Row:
    def emit(request: Request) -> Tensor:
        return request.builder.op(
            name, request.inputs, request.shape, request.scale, fusedActivationFunction=request.fused
        )

    return Row(emit, fuses=True)


def _multiply(request: Request) -> Tensor:
    builder, scale, unit = request.builder, request.scale, request.x.scale.step * request.inputs[1].scale.step
    # Where MUL would overflow, so few products are in range that a grid with a code for each loses nothing.
    own = scale if 127 * unit < 255 * scale.step else Scale(unit, 128)
    x = builder.op("MUL", request.inputs, request.shape, own, fusedActivationFunction=request.fused)
    return x if own == scale else pointwise.apply(request.worker, builder, x, pointwise.values_of(own), scale)


def _softmax(request: Request) -> Tensor:
    return request.builder.op("SOFTMAX", request.inputs, request.shape, request.scale, beta=1.0)


ROWS: dict[type, Row] = {
    ops.MatMul: Row(kernels.dense, fuses=True),
    ops.Conv: Row(kernels.convolution, fuses=True),
    ops.ConvTranspose: Row(kernels.transposed, fuses=True),
    ops.Affine: Row(kernels.affine, fuses=True),
    ops.Add: _binary("ADD"),
    ops.Subtract: _binary("SUB"),
    ops.Multiply: Row(_multiply, fuses=True),
    ops.Softmax: Row(_softmax, is_approximate=True),
    ops.Mean: Row(layout.reduction("MEAN"), is_approximate=True),
    ops.AveragePool: Row(layout.pool("AVERAGE_POOL_2D"), is_approximate=True),
    ops.ResizeBilinear: Row(layout.resize("RESIZE_BILINEAR"), is_approximate=True),
    ops.Concatenate: Row(layout.concatenate),
    ops.Reshape: Row(lambda request: request.builder.reshape(request.x, request.shape)),
    ops.Transpose: Row(layout.transpose),
    ops.Pad: Row(lambda request: kernels.pad(request.builder, request.x, request.node.op.widths)),
    ops.Slice: Row(layout.strided_slice),
    ops.Max: Row(layout.reduction("REDUCE_MAX")),
    ops.MaxPool: Row(layout.pool("MAX_POOL_2D")),
    ops.ResizeNearest: Row(layout.resize("RESIZE_NEAREST_NEIGHBOR")),
}
