"""The runtimes that a model can be trained for.

TensorRT reads integers at a few kinds of op and writes floats, and its builder fuses the rest. LiteRT and ONNX Runtime
hand integers from op to op, so each op rounds its result. LiteRT does all that it can in integers, and ONNX Runtime
only what lies between kernels.
"""

from dataclasses import replace

import numpy as np

from qat_plugin.errors import QATError
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, keeps_quantization
from qat_plugin.numerics.qtype import TENSORRT_BLOCKS, WORD_BITS, QParams
from qat_plugin.planning.support import Operands, Result, Support, Target, no_int8_op


def _hands_on_qvalues(node: Instruction) -> bool:
    """An augmentation does not, so that the quantizer comes after it and sees its output in training."""
    return keeps_quantization(node.op) and node.op.stays_within_range


_READS_QVALUES = Support(operands=Operands.FIRST, result=Result.FLOAT, narrow=True)
_IN_FLOAT = Support(operands=Operands.NONE, result=Result.FLOAT)
_POOL = replace(_READS_QVALUES, applies=lambda node: node.op.is_average_pool, reason="input of an average pool")
_TENSORRT = {
    ops.Weighted: replace(_READS_QVALUES, reason="input of a weighted layer"),
    ops.SelfContained: _IN_FLOAT,
    ops.Mean: _POOL,
    ops.AveragePool: _POOL,
    ops.Add: replace(_READS_QVALUES, operands=Operands.SKIPS, reason="skip of a residual add"),
    ops.Multiply: replace(_READS_QVALUES, operands=Operands.GATED, reason="input of a gating multiply"),
    ops.Product: Support(operands=Operands.ATTENDED, result=Result.FLOAT, reason="input of fused attention"),
    ops.Move: Support(operands=Operands.NONE, result=Result.MOVED, applies=_hands_on_qvalues),
}

_KERNEL = Support(narrow=True, fuses=(ops.BatchNorm, ops.Clip))
_FROM_QVALUES_TO_QVALUES = {
    ops.Move: Support(result=Result.MOVED, applies=_hands_on_qvalues),
    ops.Rearrange: Support(result=Result.MOVED, by_converter=True, applies=lambda node: node.inputs[0].is_float),
    ops.Concatenate: Support(),
    ops.Pointwise: Support(),
    ops.Affine: Support(fuses=(ops.Clip,)),
    ops.BatchNorm: Support(fuses=(ops.Clip,), applies=lambda node: not node.op.training),
    ops.Merge: Support(fuses=(ops.Clip,), applies=lambda node: node.op.exact and len(node.inputs) == 2),
    ops.Mean: Support(applies=lambda node: node.op.exact),
    ops.AveragePool: Support(),
    ops.ResizeBilinear: Support(),
    ops.Softmax: Support(applies=lambda node: node.op.function == "softmax" and len(node.operands) == 1),
}


def _has_scales_for_a_stack(node: Instruction) -> str:
    if node.op.stacked_axes and node.op.format and node.op.format.block:
        remedy = f"Quantize with Rule({node.name!r}, per_channel=False)"
        return f"it is a stack of matrices with a scale per column. {remedy}"
    return ""


_DENSE = replace(_KERNEL, result=Result.ROUNDED_IF_NEEDED)
_ONNXRUNTIME_BETWEEN_KERNELS: dict[type[ops.Op], Support] = {
    **{cls: row for cls, row in _FROM_QVALUES_TO_QVALUES.items() if cls is not ops.Merge},
    # It has no integer op for the maximum, the minimum or the average of tensors.
    **dict.fromkeys((ops.Add, ops.Subtract, ops.Multiply), _FROM_QVALUES_TO_QVALUES[ops.Merge]),
    # Nor has it one for a function such as a root or a logarithm, whose result 8 bits would spoil.
    ops.Pointwise: Support(applies=lambda node: node.op.is_activation),
    ops.Clip: Support(),
    ops.Line: Support(),
    ops.Softmax: Support(applies=lambda node: node.op.function == "softmax" and len(node.inputs) == 1),
}
_ONNXRUNTIME = {
    **{cls: replace(row, between_kernels=True) for cls, row in _ONNXRUNTIME_BETWEEN_KERNELS.items()},
    ops.Weighted: _KERNEL,
    ops.SelfContained: _IN_FLOAT,
    ops.MatMul: _DENSE,
    ops.Einsum: replace(_DENSE, limit=_has_scales_for_a_stack),
}


def _on_images(node: Instruction) -> str:
    return no_int8_op(node) if node.result.rank > 4 else ""


def _within_each_example(node: Instruction) -> str:
    return "SOFTMAX does not work along the batch axis" if 0 in node.op.axes else ""


def _same_for_each_example(node: Instruction) -> str:
    shape = np.broadcast_shapes(*map(np.shape, (node.op.factor, node.op.offset, node.op.centre)))
    return "its constants vary along the batch axis" if len(shape) == node.result.rank and shape[0] > 1 else ""


def _one_matrix_and_one_bias(node: Instruction) -> str:
    given, own, result = node.op.axes
    if node.op.stacked_axes or not set(given) <= set(own + result):
        return "FULLY_CONNECTED multiplies by one matrix only"
    return "" if node.op.has_bias_by_column else "its bias varies along other axes than the kernel's"


def _litert(cls: type[ops.Op], **changes: object) -> Support:
    return replace(_FROM_QVALUES_TO_QVALUES[cls], **changes)  # type: ignore[arg-type]


_LITERT = {
    **_FROM_QVALUES_TO_QVALUES,
    ops.Weighted: replace(_KERNEL, limit=no_int8_op),
    ops.MatMul: _KERNEL,
    ops.Einsum: replace(_KERNEL, limit=_one_matrix_and_one_bias),
    ops.Conv: replace(_KERNEL, limit=_on_images),
    ops.ConvTranspose: replace(_KERNEL, limit=_on_images),
    ops.Lookup: Support(operands=Operands.NONE),
    # Only a loop's products are integer.
    ops.Recurrent: _IN_FLOAT,
    ops.MaxPool: _litert(ops.Move, limit=_on_images),
    ops.AveragePool: Support(result=Result.ROUNDED_LIKE_INPUT, limit=_on_images),
    ops.ResizeBilinear: Support(result=Result.ROUNDED_LIKE_INPUT),
    ops.Position: Support(result=Result.FLOAT, by_converter=True, applies=lambda node: node.inputs[0].is_float),
    ops.Sum: Support(),
    ops.PRelu: Support(),
    ops.PadWith: Support(),
    ops.Product: Support(),
    ops.Affine: _litert(ops.Affine, limit=_same_for_each_example),
    ops.Softmax: _litert(ops.Softmax, limit=_within_each_example),
}

_ON_FLOATS = Target(
    name="tensorrt",
    rows={cls: _TENSORRT[cls] for cls in (ops.Weighted, ops.SelfContained, ops.Product)},
    fuses_attention=lambda size, keys: size is not None and size % 16 == 0 and (keys is None or keys >= 32),
    has_floats=True,
)
TENSORRT = replace(
    _ON_FLOATS,
    rows=_TENSORRT,
    # Unless TensorRT fuses them, two INT8 products are slower than fused attention in float16.
    fuses_attention=lambda size, keys: size in (16, 32, 64) and (keys or 0) <= 512,
    least_block_size=min(TENSORRT_BLOCKS),
    with_floats=_ON_FLOATS,
    has_floats=False,
)
LITERT = Target(
    name="litert",
    rows=_LITERT,
    asymmetric=True,
    integer_only=True,
    widest_activation_bits=WORD_BITS,
    lowest_weight_qvalue=-127,
    qparams_of_functions={
        "sigmoid": QParams(1 / 256, 0),
        "softmax": QParams(1 / 256, 0),
        "tanh": QParams(1 / 128, 128),
    },
)
ONNXRUNTIME = Target(
    name="onnxruntime", rows=_ONNXRUNTIME, asymmetric=True, widest_activation_bits=WORD_BITS, may_overflow=True
)
TARGETS = {target.name: target for target in (TENSORRT, LITERT, ONNXRUNTIME)}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise QATError(f"Unknown target {name!r}. Choose from {', '.join(TARGETS)}.")
    return TARGETS[name]
