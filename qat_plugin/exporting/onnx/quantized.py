"""Emitters of quantizers, and of the ops with a kernel."""

from typing import Any

import numpy as np

from qat_plugin.exporting.onnx.builder import Builder, Tensor, channels_first_order, plain_order
from qat_plugin.exporting.onnx.weights import bias_of, weights
from qat_plugin.ir.program import Instruction
from qat_plugin.lowering.padding import padding_if_same
from qat_plugin.numerics.qtype import INT8, INT16, UINT8


def quantize(builder: Builder, node: Instruction) -> Tensor:
    op, value = node.op, node.inputs[0]
    builder.require_fit(node.name, op.scale.step * op.grid.high)
    if op.grid.is_float:
        return _float_codes(builder, node)
    is_unsigned = builder.in_integers or op.scale.zero_point
    write = _wide_codes if op.grid.is_wide else _unsigned_codes if is_unsigned else _signed_codes
    codes = write(builder, node)
    if op.in_model:
        builder.codes[node.name] = Tensor(codes, builder.order_of(value))
    return Tensor(builder.node("DequantizeLinear", codes, *builder.parameters(op.scale)), builder.order_of(value))


def _float_codes(builder: Builder, node: Instruction) -> Tensor:
    """NumPy has no type for FP8 or FP4 codes, so the check reads the values that they stand for."""
    x, order = builder.read(node.inputs[0]), builder.order_of(node.inputs[0])
    if node.op.grid.dynamic_block:
        return Tensor(x, order)
    parameters = builder.parameters(node.op.scale, node.op.grid)
    codes = builder.node("QuantizeLinear", x, *parameters)
    return builder.codes.setdefault(node.name, Tensor(builder.node("DequantizeLinear", codes, *parameters), order))


def _signed_codes(builder: Builder, node: Instruction) -> str:
    """TensorRT has int8 only, so a smaller grid gets a clip in front."""
    op, x = node.op, builder.read(node.inputs[0])
    if op.grid != INT8:
        step: np.ndarray = np.asarray(op.scale.step, builder.dtype)
        x = builder.node("Clip", x, *(builder.constant(step * end) for end in (op.grid.low, op.grid.high)))
    return builder.node("QuantizeLinear", x, *builder.parameters(op.scale))


def _wide_codes(builder: Builder, node: Instruction) -> str:
    """No runtime's kernel writes 16-bit codes, so nothing is lost by a clip in float."""
    op, x = node.op, builder.read(node.inputs[0])
    scale = op.scale._replace(step=op.scale.step / op.factor)
    if (ends := scale.code(op.bounds, op.grid)).tolist() != [INT16.low, INT16.high]:
        x = builder.node("Clip", x, *map(builder.constant, ends * scale.step))
    return builder.node("QuantizeLinear", x, *builder.parameters(scale))


def _unsigned_codes(builder: Builder, node: Instruction) -> str:
    """The Q is right behind the op that does the arithmetic, and clipping is done on the codes, if at all."""
    op, value = node.op, node.inputs[0]
    changes_grid = builder.program.scale_of(value) not in (None, op.scale)
    scale = op.scale._replace(step=op.scale.step / op.factor)
    codes = builder.node("QuantizeLinear", builder.read(value, as_codes=changes_grid), *builder.parameters(scale))
    ends = scale.code(op.bounds, op.grid).tolist()
    # Without a Clip, the runtime would merge two Q/DQ pairs in a row into one on a grid of its own choice.
    if ends == [UINT8.low, UINT8.high] and not changes_grid:
        return codes
    return builder.node("Clip", codes, *(builder.constant(end, np.uint8) for end in ends))


def _product(builder: Builder, node: Instruction, op_type: str, inputs: list[str], **attributes: Any) -> str:
    name = builder.product_name(node.name) if node.op.format else ""
    return builder.node(op_type, *inputs, name=name, **attributes)


def _sliding(builder: Builder, node: Instruction, op_type: str, channels: tuple[int, int], **attributes: Any) -> Tensor:
    """`channels` are the kernel's last two axes, in the order that the op wants them first."""
    op, value = node.op, node.inputs[0]
    order, spatial = channels_first_order(value, op.channels_first), value.rank - 2
    x = builder.read(value, order, as_codes=builder.in_integers or op.format is not None)
    kernel = weights(builder, node.name, op.kernel, (*(spatial + axis for axis in channels), *range(spatial)))
    window = getattr(op.kernel, "codes", op.kernel).shape[:-2]
    attributes |= {"kernel_shape": window, "strides": op.strides, "dilations": op.dilations}
    return Tensor(_product(builder, node, op_type, [x, kernel, *bias_of(builder, op.bias)], **attributes), order)


def padding_attributes(node: Instruction) -> dict[str, Any]:
    """Of a convolution or a pool."""
    margins = padding_if_same(node) if node.op.padding == "same" else node.op.padding
    if margins == "valid":
        return {}
    return {"auto_pad": "SAME_UPPER"} if margins is None else {"pads": np.transpose(margins).ravel().tolist()}


def convolution(builder: Builder, node: Instruction) -> Tensor:
    return _sliding(builder, node, "Conv", (1, 0), group=node.op.groups, **padding_attributes(node))


def transposed(builder: Builder, node: Instruction) -> Tensor:
    crops = np.transpose(node.op.crops)
    reach = {"output_padding": np.maximum(-crops[1], 0).tolist()} if crops.min() < 0 else {}
    return _sliding(builder, node, "ConvTranspose", (0, 1), pads=np.maximum(crops, 0).ravel().tolist(), **reach)


def matmul(builder: Builder, node: Instruction) -> Tensor:
    op, value = node.op, node.inputs[0]
    order = plain_order(value)
    x = builder.read(value, order, as_codes=builder.in_integers or op.format is not None)
    kernel = weights(builder, node.name, op.kernel, tuple(range(getattr(op.kernel, "codes", op.kernel).ndim)))
    bias = bias_of(builder, op.bias)
    if bias and value.rank == 2:
        return Tensor(_product(builder, node, "Gemm", [x, kernel, *bias]), order)
    product = _product(builder, node, "MatMul", [x, kernel])
    return Tensor(builder.node("Add", product, *bias) if bias else product, order)
