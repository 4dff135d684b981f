"""Kernels and biases as constants: codes behind a DQ, in the smallest type that the runtime takes."""

import numpy as np
from onnx import TensorProto

from qat_plugin.exporting.onnx.builder import Builder
from qat_plugin.numerics.formats import QuantizedArray, Weights
from qat_plugin.numerics.qtype import FP8, unit_of_steps


def weights(builder: Builder, name: str, kernel: Weights, order: tuple[int, ...]) -> str:
    """`kernel` has its channels last, and gets this order of axes."""
    table = _tied_table(builder, kernel) if order == (0, 1) else None
    is_float = isinstance(kernel, np.ndarray)
    if table and (is_float or not builder.in_integers):
        return builder.node("Transpose", table, perm=(1, 0))
    if isinstance(kernel, np.ndarray):
        return builder.constant(kernel.transpose(order))
    builder.require_fit(name, float(kernel.steps.max()) * kernel.grid.high)
    if not kernel.format.block_size and builder.dtype is np.float16:
        # Below 6e-5 a float16 step is coarse, so such a channel's codes are rounded to it afresh.
        kernel = kernel.with_steps(np.maximum(kernel.steps, np.finfo(np.float16).smallest_subnormal).astype(np.float16))
    # ONNX Runtime transposes the codes when it loads the file.
    codes = builder.node("Transpose", table, perm=(1, 0)) if table else stored_codes(builder, kernel, order)
    if size := kernel.format.block_size:
        steps = _block_steps(builder, kernel, kernel.steps[::size].transpose(order))
        return builder.node("DequantizeLinear", codes, steps, axis=order.index(0), block_size=size)
    return _dequantized(builder, codes, kernel, kernel.steps, order.index(len(order) - 1))


def stored_codes(builder: Builder, kernel: QuantizedArray, order: tuple[int, ...]) -> str:
    codes = kernel.codes.transpose(order)
    if kernel.grid.is_float or kernel.format.block_size:
        return builder.small_constant(codes, kernel.grid)
    if builder.packs and kernel.grid.packs:
        # The runtime folds the Cast on loading.
        return builder.node("Cast", builder.small_constant(codes, kernel.grid), to=TensorProto.INT8)
    return builder.constant(codes, codes.dtype)


def _tied_table(builder: Builder, kernel: Weights) -> str | None:
    array = kernel if isinstance(kernel, np.ndarray) else kernel.codes
    return next((name for table, name in builder.tables[builder.dtype] if np.array_equal(table.T, array)), None)


def _block_steps(builder: Builder, kernel: QuantizedArray, steps: np.ndarray) -> str:
    if not kernel.grid.is_float:
        # ONNX Runtime leaves a kernel in float if another reads the same steps.
        return builder.own_constant(steps.astype(builder.dtype))
    unit = unit_of_steps(float(steps.max()))
    return builder.node("DequantizeLinear", builder.small_constant(steps / unit, FP8), builder.constant(unit))


def _dequantized(builder: Builder, codes: str, array: QuantizedArray, steps: np.ndarray, axis: int) -> str:
    steps = steps.ravel() if steps.size > 1 else steps.reshape(())
    zeros = np.zeros_like(steps, array.codes.dtype)
    zero_points = builder.small_constant(zeros, array.grid) if array.grid.is_float else builder.own_constant(zeros)
    return builder.node(
        "DequantizeLinear", codes, builder.constant(steps), zero_points, axis=axis if steps.ndim else None
    )


def bias_of(builder: Builder, bias: Weights | None) -> list[str]:
    if isinstance(bias, QuantizedArray):
        codes = builder.constant(bias.codes, bias.codes.dtype)
        return [_dequantized(builder, codes, bias, bias.steps if np.ptp(bias.steps) else bias.steps[:1], 0)]
    return [] if bias is None else [builder.constant(bias)]
