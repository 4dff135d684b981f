"""Which ops of a file LiteRT's GPU accelerator lacks, as of LiteRT 2.4. The tests hold this against the real one."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qat_plugin.errors import some
from qat_plugin.exporting.litert.flatbuffer import Builder, Tensor

KEY = "On a phone's GPU"
_HAS = """
    ABS ADD ADD_N ARG_MAX ATAN2 AVERAGE_POOL_2D BATCH_MATMUL CAST CEIL CONCATENATION CONV_2D COS CUMSUM
    DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE DIV DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL EXP FLOOR
    FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GATHER GELU GREATER GREATER_EQUAL HARD_SWISH LEAKY_RELU LESS LESS_EQUAL LOG
    LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL ONE_HOT
    PACK PAD PADV2 POW PRELU QUANTIZE REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU RELU6 RELU_0_TO_1
    RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT SELECT SELECT_V2 SIGN SIN
    SLICE SOFTMAX SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE STRIDED_SLICE SUB SUM TANH TILE TOPK_V2
    TRANSPOSE TRANSPOSE_CONV UNPACK
""".split()  # noqa: SIM905
_MOST_AXES = 4
_REMEDIES = {
    "free sizes": "With free sizes it may not open the file at all: pass batch_size=1, and input_shape for other axes",
    "packed convolutions": "int8_weights=True unpacks the convolutions",
}


def note(builder: Builder, largest_value: float = 0.0) -> dict[str, str]:
    """A line of the report. `largest_value` is the top of the widest range of an activation."""
    lacking: dict[str, list[str]] = {}
    loops = {op.layer for op in builder.ops() if op.name == "WHILE"}
    for op, written in zip(builder.graph.operators, builder.ops(), strict=False):
        if what := _lack(builder, written.name, op):
            lacking.setdefault("loops" if written.layer in loops else what, []).append(written.layer)
    sentences = ["LiteRT's GPU accelerator has every op of the file"]
    if lacking:
        listed = "; ".join(f"{what} ({some(list(dict.fromkeys(layers)))})" for what, layers in lacking.items())
        sentences = [
            f"LiteRT's GPU accelerator lacks {listed}",
            "It runs the largest stretch without those, and the CPU does the rest",
            *(remedy for what, remedy in _REMEDIES.items() if what in lacking),
        ]
    if largest_value > float(np.finfo(np.float16).max):
        sentences.append(f"Values reach {largest_value:.3g}, beyond float16, so set its precision to float32")
    return {KEY: ". ".join(sentences)}


def _lack(builder: Builder, name: str, op: Any) -> str:
    """What the accelerator would need for this op, or an empty string."""
    inputs = [builder.tensor_at(index) for index in op.inputs if index >= 0]
    tensors = [*inputs, *map(builder.tensor_at, op.outputs)]
    if name == "SHAPE":
        return "free sizes"
    if name not in _HAS:
        return name
    if any(x.qparams.is_wide for x in tensors):
        return "kernels with 16-bit activations"
    if any(len(x.shape) > _MOST_AXES for x in tensors):
        return f"tensors of more than {_MOST_AXES} axes"
    if name == "CONV_2D" and inputs[1].kind == "int4":
        return "packed convolutions"
    return "" if _has_this_use(builder, name, inputs, op.builtinOptions) else f"this kind of {name}"


def _has_this_use(builder: Builder, name: str, inputs: list[Tensor], options: Any) -> bool:
    match name:
        case "GATHER":
            return len(inputs[1].shape) == 1 and inputs[1].kind == "int32"
        case "MIRROR_PAD":
            return options.mode == schema.MirrorPadMode.REFLECT
        case "PRELU":
            return len(inputs[1].shape) == 1 or inputs[1].shape == inputs[0].shape[1:]
        case "TOPK_V2":
            return inputs[0].kind == "float32"
        case "STRIDED_SLICE":
            strides = builder.values_of(inputs[3])
            keeps_axes = not (options.shrinkAxisMask or options.newAxisMask or options.ellipsisMask)
            return keeps_axes and inputs[0].kind != "bool" and strides is not None and bool(np.all(strides > 0))
    return True
