"""The lowest version of an op that does what a file asks of it. A runtime refuses versions newer than its own."""

from collections.abc import Sequence
from typing import Any

from ai_edge_litert import schema_py_generated as schema

_TYPE = schema.TensorType
# By op, the versions that brought int8 and int16. Every other op has had both from the first.
_BY_TYPE = {
    **dict.fromkeys(("ARG_MAX", "ARG_MIN", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "EXP", "LOG", "GELU"), (2, 2)),
    **dict.fromkeys(("SELECT", "SPLIT_V", "STRIDED_SLICE", "SUM", "EQUAL", "NOT_EQUAL", "GREATER"), (2, 1)),
    **dict.fromkeys(("ABS", "ADD", "AVERAGE_POOL_2D", "BATCH_MATMUL", "CONCATENATION", "DEQUANTIZE"), (2, 3)),
    **dict.fromkeys(("LOGISTIC", "MAX_POOL_2D", "MEAN", "MIRROR_PAD", "PACK", "PAD", "PADV2", "TANH"), (2, 3)),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN", "RSQRT", "SOFTMAX", "TOPK_V2"), (2, 3)),
    **dict.fromkeys(("GATHER", "MAXIMUM", "MINIMUM", "MUL", "SLICE", "SPLIT", "UNPACK"), (2, 4)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), (3, 4)),
    **dict.fromkeys(("SUB", "TRANSPOSE"), (2, 5)),
    **dict.fromkeys(("BROADCAST_TO", "REVERSE_V2", "TILE", "TRANSPOSE_CONV"), (3, 3)),
    "CONV_2D": (3, 4),
    "DEPTHWISE_CONV_2D": (3, 5),
    "FULLY_CONNECTED": (4, 7),
    "GATHER_ND": (1, 3),
    "LEAKY_RELU": (1, 2),
}
# By op, the version that brought a fifth axis.
_BY_RANK = {"PAD": 4, "PADV2": 4, "SELECT": 3, "SLICE": 5, "STRIDED_SLICE": 4, "TRANSPOSE": 4}
_BY_BROADCAST_RANK = {"DIV": 2, "MAXIMUM": 3, "MINIMUM": 3, "SUB": 3}


def lowest_version(name: str, inputs: Sequence[Any], result: Any, options: Any) -> int:
    """The tensors and the options are the schema's."""
    x = inputs[{"SELECT": 1, "SPLIT": 1, "TRANSPOSE_CONV": 2}.get(name, 0)]
    by_type = dict(zip((_TYPE.INT8, _TYPE.INT16), _BY_TYPE.get(name, ()), strict=False))
    versions = [by_type.get(x.type, 1)]
    if max(len(each.shape) for each in (x, result)) > 4:
        is_broadcast = len({tuple(each.shape) for each in inputs}) > 1
        versions.append(_BY_RANK.get(name, 1))
        if is_broadcast:
            versions.append(_BY_BROADCAST_RANK.get(name, 1))
    features = _features(name, inputs, result, options)
    return max(*versions, *(version for version, is_used in features.items() if is_used), 1)


def _features(name: str, inputs: Sequence[Any], result: Any, options: Any) -> dict[int, Any]:
    """For each version that added a feature, whether the op uses that feature."""
    x, other = inputs[0], inputs[:2][-1]
    is_packed = other.type == _TYPE.INT4
    has_narrow_sums = x.type == _TYPE.INT16 and inputs[-1].type == _TYPE.INT32
    match name:
        case "CAST":
            return {3: _TYPE.INT8 in (x.type, result.type)}
        case "CONV_2D":
            return {6: x.shape[-1] != other.shape[-1], 7: is_packed, 8: has_narrow_sums}
        case "EMBEDDING_LOOKUP":
            return {4: True}
        case "FLOOR_DIV":
            return {2: x.type == _TYPE.FLOAT32}
        case "FULLY_CONNECTED":
            return {5: options.keepNumDims, 10: is_packed, 11: has_narrow_sums, 12: x.type == _TYPE.FLOAT32}
        case "MUL":
            return {3: x.type == _TYPE.INT8 and _scale(x) * _scale(other) >= _scale(result)}
        case "QUANTIZE":
            return {2: result.type == _TYPE.INT16}
        case "TRANSPOSE":
            return {6: len(x.shape) > 5}
        case "TRANSPOSE_CONV":
            return {4: options.fusedActivationFunction}
    return {}


def _scale(tensor: Any) -> float:
    return float(tensor.quantization.scale[0])
