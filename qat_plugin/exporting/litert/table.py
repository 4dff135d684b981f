"""From ops to LiteRT's.

A chain of pointwise ops has no row, as `writing` makes it one function of an integer value. The converter writes
`Rearrange`, and `loops` writes `Recurrent`.
"""

from collections.abc import Callable
from typing import NamedTuple

from qat_plugin.exporting.litert import arithmetic, floats, kernels, layout, masked, reshaping, tables
from qat_plugin.exporting.litert.emitting import Emitter, Request
from qat_plugin.ir import ops


class Row(NamedTuple):
    emit: Emitter
    # Whether it can do a ReLU or a ReLU6 as well.
    fuses: bool = False
    # How far an integer value may be off, where that is more than rounding explains.
    error: Callable[[Request], float] = lambda _: 0.0
    # For float tensors, where `emit` does not take those.
    on_floats: Emitter | None = None


def _kernel(emit: Emitter) -> Row:
    return Row(emit, fuses=True, error=kernels.rounding_error)


def _fixed_point(emit: Emitter) -> Row:
    """A row for an op in fixed-point arithmetic, which may round to either neighbouring integer."""
    return Row(emit, error=lambda _: 1.0)


_ROWS: dict[type, Row] = {
    ops.MatMul: _kernel(kernels.dense),
    ops.Conv: _kernel(kernels.convolution),
    ops.ConvTranspose: _kernel(kernels.transposed),
    ops.Affine: Row(kernels.affine, fuses=True, error=kernels.affine_error, on_floats=floats.affine),
    ops.Add: Row(arithmetic.binary("ADD"), fuses=True),
    ops.Subtract: Row(arithmetic.binary("SUB"), fuses=True),
    ops.Multiply: Row(arithmetic.multiply, fuses=True, on_floats=floats.multiply),
    ops.Maximum: Row(arithmetic.extreme("MAXIMUM")),
    ops.Minimum: Row(arithmetic.extreme("MINIMUM")),
    ops.Average: Row(arithmetic.average, on_floats=floats.average),
    ops.Product: _fixed_point(arithmetic.plain("BATCH_MATMUL")),
    ops.PRelu: Row(arithmetic.prelu, error=arithmetic.prelu_error, on_floats=floats.prelu),
    ops.Sum: _fixed_point(layout.reduction("SUM")),
    ops.PadWith: Row(layout.pad_with, on_floats=floats.pad_with),
    ops.Softmax: Row(arithmetic.softmax, error=arithmetic.softmax_error, on_floats=floats.softmax),
    ops.Lookup: Row(tables.embedding, error=tables.embedding_error, on_floats=floats.embedding),
    ops.Mean: _fixed_point(layout.reduction("MEAN")),
    ops.AveragePool: _fixed_point(layout.pool("AVERAGE_POOL_2D")),
    ops.ResizeBilinear: _fixed_point(layout.resize("RESIZE_BILINEAR")),
    ops.Concatenate: Row(layout.concatenate),
    ops.Reshape: Row(reshaping.reshape),
    ops.DepthToSpace: Row(reshaping.depth_to_space),
    ops.Transpose: Row(layout.transpose),
    ops.Pad: Row(lambda request: kernels.pad(request.builder, request.x, request.node.op.widths)),
    ops.Slice: Row(layout.strided_slice),
    ops.Roll: Row(layout.roll),
    ops.Max: Row(layout.reduction("REDUCE_MAX")),
    ops.MaxPool: Row(layout.pool("MAX_POOL_2D")),
    ops.ResizeNearest: Row(layout.nearest),
}


_MASKED: dict[type, Row] = {
    ops.Mean: Row(masked.mean, error=masked.mean_error),
    ops.Softmax: Row(masked.softmax, error=arithmetic.softmax_error),
}


def row_of(op: ops.Op) -> Row:
    return (_MASKED if op.masked else _ROWS)[type(op)]
