"""Emitters of quantizers, and of the ops with a kernel."""

from typing import Any

import numpy as np

from qat_plugin.exporting.onnx import rounded_rows
from qat_plugin.exporting.onnx.builder import Builder, Tensor, channels_first_order, plain_order
from qat_plugin.exporting.onnx.weights import bias_of, weights
from qat_plugin.ir.program import Instruction
from qat_plugin.lowering.padding import padding_if_same
from qat_plugin.numerics.qtype import INT8, INT16, UINT8


def quantize(builder: Builder, node: Instruction) -> Tensor:
    op, value = node.op, node.inputs[0]
    builder.require_fit(node.name, op.qparams.scale * op.qtype.high)
    if op.qtype.is_float:
        return _float_qvalues(builder, node)
    if op.qtype.is_wide:
        qvalues = _wide_qvalues(builder, node)
    elif builder.in_integers or op.qparams.zero_point:
        qvalues = _unsigned_qvalues(builder, node)
    else:
        qvalues = _signed_qvalues(builder, node)
    if op.in_model:
        builder.qvalues[node.name] = Tensor(qvalues, builder.order_of(value))
    return Tensor(builder.node("DequantizeLinear", qvalues, *builder.parameters(op.qparams)), builder.order_of(value))


def _float_qvalues(builder: Builder, node: Instruction) -> Tensor:
    """NumPy has no type for FP8 or FP4, so the check reads the dequantized values."""
    x = builder.read(node.inputs[0])
    order = builder.order_of(node.inputs[0])
    if node.op.qtype.dynamic_block:
        return Tensor(x, order)
    parameters = builder.parameters(node.op.qparams, node.op.qtype)
    qvalues = builder.node("QuantizeLinear", x, *parameters)
    return builder.qvalues.setdefault(node.name, Tensor(builder.node("DequantizeLinear", qvalues, *parameters), order))


def _signed_qvalues(builder: Builder, node: Instruction) -> str:
    """TensorRT has int8 only, so a format with fewer values gets a clip in front."""
    op, x = node.op, builder.read(node.inputs[0])
    if op.qtype != INT8:
        scale: np.ndarray = np.asarray(op.qparams.scale, builder.dtype)
        x = builder.node("Clip", x, *(builder.constant(scale * end) for end in (op.qtype.low, op.qtype.high)))
    return builder.node("QuantizeLinear", x, *builder.parameters(op.qparams))


def _wide_qvalues(builder: Builder, node: Instruction) -> str:
    """No runtime's kernel writes 16-bit integers, so nothing is lost by a clip in float."""
    op, x = node.op, builder.read(node.inputs[0])
    qparams = op.qparams._replace(scale=op.qparams.scale / op.factor)
    ends = qparams.qvalue(op.bounds, op.qtype)
    if ends.tolist() != [INT16.low, INT16.high]:
        x = builder.node("Clip", x, *map(builder.constant, ends * qparams.scale))
    return builder.node("QuantizeLinear", x, *builder.parameters(qparams))


def _unsigned_qvalues(builder: Builder, node: Instruction) -> str:
    """The Q is right behind the op that does the arithmetic, and clipping is done on the integers, if at all."""
    op, value = node.op, node.inputs[0]
    requantizes = builder.program.qparams_of(value) not in (None, op.qparams)
    qparams = op.qparams._replace(scale=op.qparams.scale / op.factor)
    qvalues = builder.node("QuantizeLinear", builder.read(value, as_qvalues=requantizes), *builder.parameters(qparams))
    ends = qparams.qvalue(op.bounds, op.qtype).tolist()
    # Without a Clip, the runtime would merge two Q/DQ pairs in a row into one with a scale of its own choice.
    if ends == [UINT8.low, UINT8.high] and not requantizes:
        return qvalues
    return builder.node("Clip", qvalues, *(builder.constant(end, np.uint8) for end in ends))


def _product(builder: Builder, node: Instruction, op_type: str, inputs: list[str], **attributes: Any) -> str:
    name = builder.product_name(node.name) if node.op.format else ""
    return builder.node(op_type, *inputs, name=name, **attributes)


def _convolution_node(
    builder: Builder, node: Instruction, op_type: str, channels: tuple[int, int], **attributes: Any
) -> Tensor:
    """`channels` are the kernel's last two axes, in the order that the op wants them first."""
    op, value = node.op, node.inputs[0]
    order = channels_first_order(value, op.channels_first)
    spatial = value.rank - 2
    x = builder.read(value, order, as_qvalues=builder.in_integers or op.format is not None)
    kernel = weights(builder, node, op.kernel, (*(spatial + axis for axis in channels), *range(spatial)))
    window = getattr(op.kernel, "qvalues", op.kernel).shape[:-2]
    attributes |= {"kernel_shape": window, "strides": op.strides, "dilations": op.dilations}
    return Tensor(_product(builder, node, op_type, [x, kernel, *bias_of(builder, op.bias)], **attributes), order)


def padding_attributes(node: Instruction) -> dict[str, Any]:
    """Of a convolution or a pool."""
    margins = padding_if_same(node) if node.op.padding == "same" else node.op.padding
    if margins == "valid":
        return {}
    return {"auto_pad": "SAME_UPPER"} if margins is None else {"pads": np.transpose(margins).ravel().tolist()}


def convolution(builder: Builder, node: Instruction) -> Tensor:
    return _convolution_node(builder, node, "Conv", (1, 0), group=node.op.groups, **padding_attributes(node))


def transposed(builder: Builder, node: Instruction) -> Tensor:
    crops = np.transpose(node.op.crops)
    reach = {"output_padding": np.maximum(-crops[1], 0).tolist()} if crops.min() < 0 else {}
    return _convolution_node(
        builder, node, "ConvTranspose", (0, 1), pads=np.maximum(crops, 0).ravel().tolist(), **reach
    )


def matmul(builder: Builder, node: Instruction) -> Tensor:
    op, value = node.op, node.inputs[0]
    order = plain_order(value)
    x = builder.read(value, order, as_qvalues=builder.in_integers or op.format is not None)
    rank = getattr(op.kernel, "qvalues", op.kernel).ndim
    kernel = weights(builder, node, op.kernel, tuple(range(rank)))
    bias = bias_of(builder, op.bias)
    if node in builder.terms:
        product = rounded_rows.product(builder, node, x, kernel)
    elif bias and value.rank == 2:
        return Tensor(_product(builder, node, "Gemm", [x, kernel, *bias]), order)
    else:
        product = _product(builder, node, "MatMul", [x, kernel])
    return Tensor(builder.node("Add", product, *bias) if bias else product, order)
