"""Spell out what ops leave unsaid about their axes."""

import math
from dataclasses import replace

from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program, Value
from qat_plugin.lowering.pieces import Pieces


def channels_last(program: Program) -> Program:
    """For a runtime with no other layout: an op with its channels first goes between two transposes."""

    def turned(node: Instruction) -> list[Instruction] | None:
        if not getattr(node.op, "channels_first", False):
            return None
        shape = node.result.shape
        pieces = Pieces(node)
        pieces.to_channels_last()
        pieces.add(replace(node.op, channels_first=False, call=None), (shape[0], *shape[2:], shape[1]))
        pieces.to_channels_first()
        return pieces.finish()

    return program.rewritten(turned)


def plain_broadcasts(program: Program) -> Program:
    """Insert the axes that a merging layer's operands lack after the batch axis. NumPy would put them in front."""

    def aligned(node: Instruction) -> list[Instruction] | None:
        op = node.op
        rank = node.result.rank
        if not (isinstance(op, ops.Merge) and op.exact and op.missing_axes_at):
            return None
        short = [value for value in dict.fromkeys(node.inputs) if value.rank < rank]
        if any(value.shape[1:].count(None) > 1 for value in short):
            return [replace(node, op=replace(op, exact=False))]
        full = {x: Value((x.shape[0], *[1] * (rank - x.rank), *x.shape[1:]), x.dtype) for x in short}
        reshapes = [Instruction(node.name, ops.Reshape(kept=1), [old], [new]) for old, new in full.items()]
        return [*reshapes, replace(node, inputs=[full.get(value, value) for value in node.inputs])]

    return program.rewritten(aligned)


def reductions_keep_axes(program: Program) -> Program:
    """For a format whose global pools keep the reduced axes. A reshape drops those afterwards."""

    def keeping(node: Instruction) -> list[Instruction] | None:
        op = node.op
        is_pool = isinstance(op, ops.Mean | ops.Max) and op.exact and node.is_float and 0 not in op.axes
        if op.masked or not is_pool:
            return None
        x = node.inputs[0]
        is_global = node.result.rank == 2 and x.rank > 2
        if not (is_global and node.result.shape[1]):
            return None
        pieces = Pieces(node)
        pieces.add(op, tuple(1 if axis in op.axes else size for axis, size in enumerate(x.shape)))
        pieces.add(ops.Reshape(kept=1), node.result.shape)
        return pieces.finish()

    return program.rewritten(keeping)


def stacks_as_concatenations(program: Program) -> Program:
    def concatenated(node: Instruction) -> list[Instruction] | None:
        if not isinstance(node.op, ops.Stack):
            return None
        shape = tuple(1 if axis == node.op.axis else size for axis, size in enumerate(node.result.shape))
        reshapes = [Instruction(node.name, ops.Reshape(), [value], [Value(shape)]) for value in node.inputs]
        return [*reshapes, replace(node, op=ops.Concatenate(axis=node.op.axis), inputs=[x.result for x in reshapes])]

    return program.rewritten(concatenated)


def softmax_on_the_last_axis(program: Program) -> Program:
    def turned(node: Instruction) -> list[Instruction] | None:
        op = node.op
        shape = node.result.shape
        if not isinstance(op, ops.Softmax) or op.axes == (len(shape) - 1,):
            return None
        others = [axis for axis in range(len(shape)) if axis not in op.axes]
        order = [*others, *op.axes]
        pieces = Pieces(node)
        pieces.transpose(order)
        unflattened = pieces.value
        sizes = [shape[axis] for axis in op.axes]
        count = None if None in sizes else math.prod(size or 1 for size in sizes)
        pieces.reshape((*unflattened.shape[: len(others)], count), unflattened, len(others))
        pieces.add(replace(op, axes=(len(others),), call=None), pieces.value.shape)
        pieces.reshape(unflattened.shape, unflattened, len(shape))
        pieces.transpose([order.index(axis) for axis in range(len(shape))])
        return pieces.finish()

    return program.rewritten(turned)
