"""Give a decoder's kernels one axis of inputs and one of outputs, so that few ops run for each token."""

import math
from dataclasses import replace

import numpy as np
import tensorflow as tf

from qat_plugin.exporting.decoding.attention import capped
from qat_plugin.exporting.decoding.probes import is_close, is_per_token, shape_for
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program, Shape, Value
from qat_plugin.lowering.pieces import Pieces
from qat_plugin.numerics.formats import rearranged

# It takes any result to its cap.
_HUGE = 1e8


def flat(value: Value) -> Shape:
    return None, None, math.prod(shape_for(value, 1))


def reshape(pieces: Pieces, shape: Shape) -> None:
    pieces.add(_reshape_to(shape), shape)


def _reshape_to(shape: Shape) -> ops.Reshape:
    return ops.Reshape(kept=2, call=lambda x: [tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1], *shape[2:]])])


def with_matrices(program: Program) -> Program:
    return _without_idle_reshapes(program.rewritten(_with_its_cap_apart).rewritten(_as_matrix))


def _without_idle_reshapes(program: Program) -> Program:
    """A row of reshapes becomes one, or none if it ends in the shape that it began with."""
    origins: dict[Value, Value] = {}
    same: dict[Value, Value] = {}
    nodes = []
    for node in program.nodes:
        if not (isinstance(node.op, ops.Reshape) and is_per_token(node.inputs[0]) and is_per_token(node.result)):
            nodes.append(replace(node, inputs=[same.get(value, value) for value in node.inputs]))
            continue
        origin = origins[node.result] = origins.get(node.inputs[0], node.inputs[0])
        if origin.shape == node.result.shape:
            same[node.result] = origin
        else:
            nodes.append(replace(node, op=_reshape_to(node.result.shape), inputs=[origin]))
    return Program(program.inputs, [same.get(value, value) for value in program.outputs], nodes)


def _as_matrix(node: Instruction) -> list[Instruction] | None:
    op = node.op
    if not (isinstance(op, ops.Einsum) and op.exact and op.format and is_per_token(node.inputs[0])):
        return None
    given, own, result = op.axes
    summed = "".join(axis for axis in own if axis in given)
    columns = "".join(axis for axis in own if axis not in given)
    if op.kernel is None or given[2:] != summed or result != given[:2] + columns:
        return None
    order = [own.index(axis) for axis in summed + columns]
    sizes = shape_for(node.result, 1)
    shape = math.prod(shape_for(node.inputs[0], 1)), math.prod(sizes)
    product = ops.MatMul(
        layout=ops.KernelLayout(op.layout.attribute, shape, (1,)),
        format=op.format,
        kernel=rearranged(op.kernel, lambda kernel: kernel.transpose(order).reshape(shape)),
        bias=None if op.bias is None else np.broadcast_to(op.bias, sizes).ravel(),  # type: ignore[arg-type]
    )
    pieces = Pieces(node)
    reshape(pieces, flat(node.inputs[0]))
    pieces.add(product, flat(node.result))
    reshape(pieces, node.result.shape)
    if op.activation is not None:
        pieces.add(op.activation, node.result.shape)
    return pieces.finish()


def _with_its_cap_apart(node: Instruction) -> list[Instruction] | None:
    """A head that caps its logits becomes a plain product, which runtimes have integer kernels for."""
    op = node.op
    if op.exact or not (isinstance(op, ops.Einsum) and op.format and op.kernel and is_per_token(node.inputs[0])):
        return None
    if len(node.inputs) > 1 or op.bias is not None or op.activation is not None or op.call is None:
        return None
    x = np.random.default_rng(0).standard_normal(shape_for(node.inputs[0], 1), np.float32)
    cap = float(np.abs(op.call(tf.constant(x * _HUGE))[0]).max())
    plain = np.einsum("{},{}->{}".format(*op.axes), x, op.kernel.values())  # type: ignore[union-attr]
    if not is_close(np.asarray(op.call(tf.constant(x))[0]), capped(plain, cap)):
        return None
    pieces = Pieces(node)
    pieces.add(replace(op, exact=True), node.result.shape)
    pieces.add(ops.Line(factor=1 / cap, call=lambda x: [x / cap]), node.result.shape)
    pieces.add(ops.Pointwise(function="tanh", call=lambda x: [tf.tanh(x)]), node.result.shape)
    pieces.add(ops.Line(factor=cap, call=lambda x: [x * cap]), node.result.shape)
    return pieces.finish()
