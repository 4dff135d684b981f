"""An einsum, or a dense layer on many axes, as the product of two matrices that runtimes have integer kernels for."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program, Shape
from qat_plugin.lowering.pieces import Pieces
from qat_plugin.numerics.formats import rearranged


def as_matmul(pieces: Pieces, op: ops.Einsum, shape: Shape, channel_bias: bool) -> None:
    """Adds the pieces that compute `op`, whose result has this shape."""
    assert op.kernel is not None
    given, own, result = op.axes
    sizes = op.sizes(pieces.value.shape)
    if unused := tuple(index for index, axis in enumerate(given) if axis not in own + result):
        given = "".join(axis for axis in given if axis in own + result)
        pieces.add(ops.Sum(axes=unused), tuple(sizes[axis] for axis in given))
    stacked = op.stacked_axes
    rows = [axis for axis in given if axis not in own]
    summed = [axis for axis in own if axis not in result]
    columns = [axis for axis in own if axis not in given]

    def size(axes: Sequence[str]) -> int | None:
        return _product([sizes[axis] for axis in axes])

    stack = [size(stacked)] if stacked else []
    order = [own.index(axis) for axis in stacked + summed + columns]
    matrices: Any = (*stack, size(summed), size(columns))
    kernel = rearranged(op.kernel, lambda x: x.transpose(order).reshape(matrices))
    swap = [1, 0, 2] if stacked else [0, 1]
    pieces.transpose([given.index(axis) for axis in rows + stacked + summed])
    unflattened = pieces.value
    pieces.reshape((size(rows), *stack, size(summed)))
    pieces.transpose(swap)
    bias = _by_column(op, columns) if channel_bias else None
    product = ops.MatMul(layout=op.layout, format=op.format, kernel=kernel, bias=bias, bare=not channel_bias)
    pieces.add(product, (*stack, size(rows), size(columns)))
    pieces.transpose(swap)
    axes = rows + stacked + columns
    pieces.reshape(tuple(sizes[axis] for axis in axes), unflattened, len(rows))
    pieces.transpose([axes.index(axis) for axis in result])
    if op.bias is not None and not channel_bias:
        pieces.add(ops.Affine(offset=op.bias), shape)


def _by_column(op: ops.Einsum, columns: list[str]) -> np.ndarray | None:
    if op.bias is None:
        return None
    _, own, result = op.axes
    shape = [op.layout.shape[own.index(axis)] if axis in columns else 1 for axis in result]
    bias = np.broadcast_to(op.bias, shape)  # type: ignore[arg-type]
    return np.moveaxis(bias, [result.index(axis) for axis in columns], range(len(columns))).ravel()


def plain_products(program: Program) -> Program:
    """A product of two tensors becomes one of two stacks of matrices."""
    return program.rewritten(lambda node: _as_stacks(node) if isinstance(node.op, ops.Product) else None)


def _as_stacks(node: Instruction) -> list[Instruction]:
    first, second, result = node.op.axes
    sizes = dict(zip(first + second, node.inputs[0].shape + node.inputs[1].shape, strict=True))
    stacked = [axis for axis in first if axis in second and axis in result]
    summed = [axis for axis in first if axis not in result]
    rows = [axis for axis in first if axis not in second]
    columns = [axis for axis in second if axis not in first]

    def stacks(*groups: list[str]) -> Shape:
        inner = [stacked[1:]] if stacked[1:] else []
        return (sizes[stacked[0]], *(_product([sizes[axis] for axis in group]) for group in (*inner, *groups)))

    left = Pieces(node)
    right = Pieces(replace(node, inputs=node.inputs[1:]))
    for pieces, axes, groups in (left, first, (rows, summed)), (right, second, (summed, columns)):
        pieces.transpose([axes.index(axis) for axis in stacked + groups[0] + groups[1]])
        pieces.reshape(stacks(*groups))
    left.add(node.op, stacks(rows, columns), right.value)
    order = stacked + rows + columns
    left.reshape(tuple(sizes[axis] for axis in order))
    left.transpose([order.index(axis) for axis in result])
    left.reshape(node.result.shape)
    return [*right.nodes, *left.finish()]


def flat_rows(program: Program) -> Program:
    """For a runtime that adds an int32 bias only to the product of two matrices."""

    def flattened(node: Instruction) -> list[Instruction] | None:
        has_an_integer_bias = isinstance(node.op, ops.MatMul) and node.op.adds_bias and program.is_integer_kernel(node)
        if not has_an_integer_bias or node.inputs[0].rank == 2:
            return None
        x = node.inputs[0]
        rows = _product(x.shape[:-1])
        pieces = Pieces(node)
        pieces.reshape((rows, node.op.layout.shape[0]))
        pieces.add(node.op, (rows, node.result.shape[-1]))
        pieces.reshape(node.result.shape, x, x.rank - 1)
        return pieces.finish()

    return program.rewritten(flattened)


def _product(sizes: Sequence[int | None]) -> int | None:
    return None if None in sizes else math.prod(size or 0 for size in sizes)
