"""The ops of a TensorFlow graph in `keras.ops`, where the planner knows them."""

import contextlib
import functools
import string
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import KerasTensor, ops, tree

from qat_plugin.tracing.glue.functions import BY_FUNCTION, FreeSize, Several

# Takes an op's arguments, and its attributes as keywords. It raises a ValueError if `keras.ops` would differ.
Row = Callable[..., Any]


def _like(function: str, *attributes: str) -> Row:
    return lambda *arguments, **given: BY_FUNCTION[function](*arguments, *(given[name] for name in attributes))


def _strided_slice(x: Any, begin: list[int], end: list[int], strides: list[int], **masks: Any) -> Any:
    def part(axis: int) -> Any:
        has = {name.removesuffix("_mask") for name in masks if name.endswith("_mask") and masks[name] >> axis & 1}
        if has & {"ellipsis", "new_axis"}:
            return ... if "ellipsis" in has else None
        if "shrink_axis" in has:
            return begin[axis]
        start = None if "begin" in has else begin[axis]
        stop = None if "end" in has else end[axis]
        step = None if strides[axis] == 1 else strides[axis]
        return slice(start, stop, step)

    return x[tuple(map(part, range(len(begin))))]


def _slice(x: Any, begin: list[int], size: list[int], **_: Any) -> Any:
    key = []
    for start, count in zip(begin, size, strict=True):
        stop = None if count < 0 else start + count
        key.append(slice(start or None, stop))
    return x[tuple(key)]


def _resize(method: str, x: Any, size: list[int], *, align_corners: bool, half_pixel_centers: bool, **_: Any) -> Any:
    repeats = method == "nearest" and all(old and new % old == 0 for old, new in zip(x.shape[1:3], size, strict=True))
    if align_corners or not (half_pixel_centers or repeats):
        raise ValueError("Keras samples other pixels.")
    return BY_FUNCTION["resize"](x, size, method)


def _blocks(function: str, x: Any, *, block_size: int, data_format: str, **_: Any) -> Any:
    if data_format != "NHWC" or not hasattr(ops, function):
        raise ValueError("This Keras lacks it.")
    return getattr(ops, function)(x, block_size, data_format="channels_last")


def _pool(function: Any, x: Any, *, ksize: list[int], strides: list[int], padding: str, **given: Any) -> Any:
    if given["data_format"] != "NHWC" or padding == "EXPLICIT" or {*ksize[::3], *strides[::3]} != {1}:
        raise ValueError("Keras pools only along the spatial axes.")
    return function(x, tuple(ksize[1:3]), tuple(strides[1:3]), padding.lower(), "channels_last")


def _convolution(function: Any, x: Any, kernel: Any, *, strides: list[int], padding: str, **given: Any) -> Any:
    if given["data_format"] != "NHWC" or padding == "EXPLICIT":
        raise ValueError("Keras pads otherwise.")
    dilations = tuple(given["dilations"][1:3])
    return function(x, np.float32(kernel), tuple(strides[1:3]), padding.lower(), "channels_last", dilations)


def _einsum(operands: list[Any], *, equation: str, **_: Any) -> Any:
    """Rename the axes, as Keras infers shapes only for lowercase letters."""
    axes = dict.fromkeys(filter(str.isalpha, equation))
    letters = dict(zip(axes, string.ascii_lowercase, strict=False))
    return ops.einsum("".join(letters.get(sign, sign) for sign in equation), *operands)


def _gather(x: Any, positions: Any, axis: int, *, batch_dims: int, **_: Any) -> Any:
    if batch_dims:
        raise ValueError("Keras takes the same positions from each example.")
    return ops.take(x, np.int32(positions), axis)


def _position(function: Any, x: Any, axis: int, *, output_type: str, **_: Any) -> Any:
    return function(x, axis) if output_type == "int32" else ops.cast(function(x, axis), output_type)


_UNARY = """Abs Ceil Cos Elu Erf Exp Floor Log Relu Relu6 Round Rsqrt Selu Sigmoid Sign Sin Softmax Softplus Softsign
Sqrt Square Tanh"""
# Ops on floats, each of whose arguments may be a tensor or a constant.
_ARITHMETIC: dict[str, Row] = {
    **{op: _like(op.lower()) for op in (*_UNARY.split(), "Add", "Maximum", "Minimum", "Pow")},
    "AddV2": _like("add"),
    "BatchMatMul": _like("matmul", "adj_x", "adj_y"),
    "BatchMatMulV2": _like("matmul", "adj_x", "adj_y"),
    "BiasAdd": _like("bias_add", "data_format"),
    "DivNoNan": lambda x, y, **_: ops.divide_no_nan(x, y),
    "Erfc": lambda x, **_: 1 - ops.erf(x),
    "LeakyRelu": _like("leaky_relu", "alpha"),
    "Log1p": lambda x, **_: ops.log1p(x),
    "LogSoftmax": _like("log_softmax"),
    "MatMul": _like("matmul", "transpose_a", "transpose_b"),
    "Mul": _like("multiply"),
    "Neg": _like("negative"),
    "RealDiv": _like("divide"),
    "Reciprocal": lambda x, **_: ops.reciprocal(x),
    "SquaredDifference": _like("squared_difference"),
    "Sub": _like("subtract"),
}
# The first argument is a tensor of floats, or several, and the others are constants.
_WITH_SETTINGS: dict[str, Row] = {
    **{op: _like(f"reduce_{op.lower()}", "keep_dims") for op in ("Max", "Mean", "Min", "Prod", "Sum")},
    "AddN": _like("add_n"),
    "ArgMax": functools.partial(_position, ops.argmax),
    "ArgMin": functools.partial(_position, ops.argmin),
    "AvgPool": functools.partial(_pool, ops.average_pool),
    "ConcatV2": _like("concat"),
    "Conv2D": functools.partial(_convolution, ops.conv),
    "DepthwiseConv2dNative": functools.partial(_convolution, ops.depthwise_conv),
    "GatherV2": _gather,
    "DepthToSpace": functools.partial(_blocks, "depth_to_space"),
    "Einsum": _einsum,
    "ExpandDims": _like("expand_dims"),
    "Identity": _like("identity"),
    "MaxPool": functools.partial(_pool, ops.max_pool),
    "MirrorPad": _like("pad", "mode"),
    "Pack": _like("stack", "axis"),
    "Pad": _like("pad"),
    "PadV2": lambda x, paddings, value, **_: BY_FUNCTION["pad"](x, paddings, "constant", value),
    "ResizeBilinear": functools.partial(_resize, "bilinear"),
    "ResizeNearestNeighbor": functools.partial(_resize, "nearest"),
    "ReverseV2": lambda x, axes, **_: functools.reduce(ops.flip, axes, x),
    "Slice": _slice,
    "SpaceToDepth": functools.partial(_blocks, "space_to_depth"),
    "Split": lambda x, axis, num_split, **_: BY_FUNCTION["split"](x, num_split, axis),
    "SplitV": _like("split"),
    "Squeeze": lambda x, squeeze_dims, **_: BY_FUNCTION["squeeze"](x, squeeze_dims or None),
    "StopGradient": _like("stop_gradient"),
    "StridedSlice": _strided_slice,
    "Tile": _like("tile"),
    "Transpose": _like("transpose"),
    "Unpack": _like("unstack", "num", "axis"),
}


def unknowns(value: Any) -> list[Any]:
    return [leaf for leaf in tree.flatten(value) if isinstance(leaf, KerasTensor | FreeSize)]


def with_keras(op: str, attributes: dict[str, Any], arguments: list[Any]) -> list[Any] | None:
    """The outputs of the op on symbolic tensors and constants, or None if `keras.ops` lacks it."""

    def are_floats(values: list[Any]) -> bool:
        return all(isinstance(value, KerasTensor) and "float" in value.dtype for value in values)

    first, *others = arguments[::-1] if op == "Split" else arguments
    if op == "IdentityN":  # All that a file keeps of a custom gradient, as in tf.nn.swish.
        return first
    row = None
    if op == "Cast" and isinstance(first, KerasTensor):
        row = _like("cast", "DstT")
    elif op == "Reshape" and are_floats([first]) and isinstance(others[0], list):
        row = _like("reshape")
    elif op in _ARITHMETIC and are_floats(unknowns(arguments)):
        row = _ARITHMETIC[op]
    elif op in _WITH_SETTINGS and are_floats(tree.flatten(first)) and not unknowns(others):
        row = _WITH_SETTINGS[op]
    with contextlib.suppress(ValueError):
        if row is not None:
            result = row(first, *others, **attributes)
            return result if isinstance(result, Several) else [result]
    return None
