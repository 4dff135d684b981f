"""Kernels and biases as constants: quantized values behind a DQ, in the smallest type that the runtime takes."""

from typing import Any

import numpy as np
from onnx import TensorProto

from qat_plugin.exporting.onnx.builder import Builder
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.lowering.halving import may_saturate
from qat_plugin.numerics.formats import QuantizedArray, Weights, spread
from qat_plugin.numerics.qtype import FP8, unit_of_scales

# The zero point of unsigned weights. Where both operands of a product are unsigned, no CPU's kernel saturates.
MIDDLE = 128


def weights(builder: Builder, node: Instruction, kernel: Weights, order: tuple[int, ...]) -> str:
    """`kernel` is that of `node`. It has its channels last, and gets this order of axes."""
    table = _tied_table(builder, kernel) if order == (0, 1) else None
    is_float = isinstance(kernel, np.ndarray)
    if table and (is_float or not builder.in_integers):
        return builder.node("Transpose", table, perm=(1, 0))
    if isinstance(kernel, np.ndarray):
        return builder.constant(kernel.transpose(order))
    builder.require_fit(node.name, float(kernel.scales.max()) * kernel.qtype.high)
    if not kernel.format.block_size and builder.dtype is np.float16:
        # Below 6e-5 a float16 scale is imprecise, so such a channel is quantized again with the rounded scale.
        kernel = kernel.with_scales(
            np.maximum(kernel.scales, np.finfo(np.float16).smallest_subnormal).astype(np.float16)
        )
    axis = order.index(len(order) - 1)
    # ONNX Runtime transposes the table when it loads the file.
    tied = table and builder.node("Transpose", table, perm=(1, 0))
    if builder.avoids_overflow and may_saturate(builder.program, node):
        qvalues = _made_unsigned(builder, tied) if tied else unsigned_qvalues(builder, kernel, order)
        return _dequantized(builder, qvalues, kernel, kernel.scales, axis, np.uint8(MIDDLE))
    qvalues = tied or stored_qvalues(builder, kernel, order)
    if size := kernel.format.block_size:
        scales = _block_scales(builder, kernel, kernel.scales.transpose(order))
        if builder.in_integers and not tied:
            # ONNX Runtime leaves a kernel in float if another reads the same integers or the same scales.
            qvalues = builder.unshared(qvalues, len(order))
        return builder.node("DequantizeLinear", qvalues, scales, axis=order.index(0), block_size=size)
    if builder.in_integers and _is_best_in_float(builder.program, node):
        factors = spread(kernel.scales.squeeze(), kernel.qvalues.transpose(order).shape, [axis])
        return builder.node("Mul", builder.node("Cast", qvalues, to=TensorProto.FLOAT), builder.constant(factors))
    return _dequantized(builder, qvalues, kernel, kernel.scales, axis)


def _is_best_in_float(program: Program, node: Instruction) -> bool:
    """Whether ONNX Runtime is to make the kernel float once, on loading.

    Behind a DQ, it would do that on every run, or else round to 8 bits an input that the model has in 16 or in float.
    """
    qparams = program.qparams_of(node.inputs[0])
    reads_bytes = qparams is not None and not qparams.is_wide
    return not (reads_bytes or rounds_its_input(program, node))


def rounds_its_input(program: Program, node: Instruction) -> bool:
    """In a model of quantized weights alone, ONNX Runtime's dense layers round their inputs as they run."""
    op = node.op
    is_dense = isinstance(op, ops.MatMul) and op.exact and isinstance(op.kernel, QuantizedArray)
    return is_dense and op.kernel.qvalues.ndim == 2 and not program.quantizer_of


def unsigned_qvalues(builder: Builder, kernel: QuantizedArray, order: tuple[int, ...]) -> str:
    return builder.constant(kernel.qvalues.transpose(order).astype(np.int16) + MIDDLE, np.uint8)


def _made_unsigned(builder: Builder, qvalues: str) -> str:
    """The runtime does this on loading."""
    if builder.opset >= 18:
        # Flipping the highest bit adds 128, without two copies of the table in int32.
        wrapped = builder.node("Cast", qvalues, to=TensorProto.UINT8)
        return builder.node("BitwiseXor", wrapped, builder.constant(MIDDLE, np.uint8))
    shifted = builder.node(
        "Add", builder.node("Cast", qvalues, to=TensorProto.INT32), builder.constant(MIDDLE, np.int32)
    )
    return builder.node("Cast", shifted, to=TensorProto.UINT8)


def stored_qvalues(builder: Builder, kernel: QuantizedArray, order: tuple[int, ...]) -> str:
    qvalues = kernel.qvalues.transpose(order)
    if kernel.qtype.is_float or kernel.format.block_size:
        return builder.small_constant(qvalues, kernel.qtype)
    if builder.packs and kernel.qtype.packs:
        # The runtime folds the Cast on loading.
        return builder.node("Cast", builder.small_constant(qvalues, kernel.qtype), to=TensorProto.INT8)
    return builder.constant(qvalues, qvalues.dtype)


def _tied_table(builder: Builder, kernel: Weights) -> str | None:
    array = kernel if isinstance(kernel, np.ndarray) else kernel.qvalues
    return next((name for table, name in builder.tables[builder.dtype] if np.array_equal(table.T, array)), None)


def _block_scales(builder: Builder, kernel: QuantizedArray, scales: np.ndarray) -> str:
    if kernel.qtype.is_float:
        unit = unit_of_scales(float(scales.max()))
        return builder.node("DequantizeLinear", builder.small_constant(scales / unit, FP8), builder.constant(unit))
    if not builder.in_integers:
        return builder.own_constant(scales.astype(builder.dtype))
    # They are exact in float16, if they fit. The runtime folds the Cast on loading.
    dtype = np.float16 if scales.max() <= float(np.finfo(np.float16).max) else np.float32
    return builder.node("Cast", builder.unshared(builder.constant(scales, dtype), scales.ndim), to=TensorProto.FLOAT)


def _dequantized(
    builder: Builder, qvalues: str, array: QuantizedArray, scales: np.ndarray, axis: int, zero_point: Any = None
) -> str:
    scales = scales.ravel() if scales.size > 1 else scales.reshape(())
    zeros = np.zeros_like(scales, array.qvalues.dtype) if zero_point is None else np.full(scales.shape, zero_point)
    zero_points = builder.small_constant(zeros, array.qtype) if array.qtype.is_float else builder.own_constant(zeros)
    return builder.node(
        "DequantizeLinear", qvalues, builder.constant(scales), zero_points, axis=axis if scales.ndim else None
    )


def bias_of(builder: Builder, bias: Weights | None) -> list[str]:
    if isinstance(bias, QuantizedArray):
        qvalues = builder.constant(bias.qvalues, bias.qvalues.dtype)
        return [_dequantized(builder, qvalues, bias, bias.scales if np.ptp(bias.scales) else bias.scales[:1], 0)]
    return [] if bias is None else [builder.constant(bias)]
