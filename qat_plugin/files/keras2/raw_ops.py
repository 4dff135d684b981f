"""Replay a `TensorFlowOpLayer`, as which TensorFlow 2.0 to 2.3 recorded each op behind a call such as `x + 3`.

An op on constants and sizes is worked out now. One that `keras.ops` has becomes that call, so that the planner knows
it. Any other becomes a layer that runs the op itself.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from keras import KerasTensor, ops, tree

from qat_plugin.files.keras2.ops import BY_FUNCTION, FreeSize, Several
from qat_plugin.files.keras2.tensorflow_op import TensorFlowOp, by_argument, read_node, run

RAW_OP_CLASS = "TensorFlowOpLayer"
# Given an op's arguments and then its attributes by name. It raises a ValueError if `keras.ops` would differ.
Row = Callable[..., Any]

# They only rearrange their first argument.
_MOVES = ("Cast", "ConcatV2", "ExpandDims", "GatherV2", "Identity", "Pack", "Slice", "StridedSlice", "Unpack")
_FIRST_STAND_IN = -(2**30)


def _like(function: str, *attributes: str) -> Row:
    return lambda *arguments, **given: BY_FUNCTION[function](*arguments, *(given[name] for name in attributes))


def _strided_slice(x: Any, begin: list[int], end: list[int], strides: list[int], **masks: Any) -> Any:
    def part(axis: int) -> Any:
        has = {name.removesuffix("_mask") for name in masks if name.endswith("_mask") and masks[name] >> axis & 1}
        if has & {"ellipsis", "new_axis"}:
            return ... if "ellipsis" in has else None
        if "shrink_axis" in has:
            return begin[axis]
        step = None if strides[axis] == 1 else strides[axis]
        return slice(None if "begin" in has else begin[axis], None if "end" in has else end[axis], step)

    return x[tuple(map(part, range(len(begin))))]


def _slice(x: Any, begin: list[int], size: list[int], **_: Any) -> Any:
    return x[
        tuple(
            slice(start or None, None if count < 0 else start + count) for start, count in zip(begin, size, strict=True)
        )
    ]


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


def _position(function: Any, x: Any, axis: int, *, output_type: str, **_: Any) -> Any:
    return function(x, axis) if output_type == "int32" else ops.cast(function(x, axis), output_type)


_UNARY = """Abs Ceil Cos Elu Erf Exp Floor Log Relu Relu6 Round Rsqrt Selu Sigmoid Sign Sin Softmax Softplus Softsign
Sqrt Square Tanh"""
# Of floats. Each argument may be a tensor or a constant.
_ARITHMETIC: dict[str, Row] = {
    **{op: _like(op.lower()) for op in (*_UNARY.split(), "Add", "Maximum", "Minimum", "Pow")},
    "AddV2": _like("add"),
    "BatchMatMul": _like("matmul", "adj_x", "adj_y"),
    "BatchMatMulV2": _like("matmul", "adj_x", "adj_y"),
    "BiasAdd": _like("bias_add", "data_format"),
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
    "DepthToSpace": functools.partial(_blocks, "depth_to_space"),
    "Einsum": lambda operands, equation, **_: ops.einsum(equation, *operands),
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


def call_raw_op(config: dict[str, Any], inputs: list[Any]) -> list[Any]:
    """The outputs of the op that a layer's `config` records."""
    op, attributes = read_node(config["node_def"])
    operands = list(inputs)
    for index in sorted(config.get("constants") or {}, key=int):
        operands.insert(int(index), config["constants"][index])
    arguments = by_argument(op, attributes, operands)
    for attempt in _on_numbers, _on_sizes, _with_keras:
        if (results := attempt(op, attributes, arguments)) is not None:
            return results
    return _as_layer(op, attributes, arguments)


def _unknowns(value: Any) -> list[Any]:
    return [leaf for leaf in tree.flatten(value) if isinstance(leaf, KerasTensor | FreeSize)]


def _is_size(value: Any) -> bool:
    return isinstance(value, FreeSize) or (value.shape == () and "int" in value.dtype)


def _on_numbers(op: str, attributes: dict[str, Any], arguments: list[Any]) -> list[Any] | None:
    return None if _unknowns(arguments) else [result.numpy().tolist() for result in run(op, attributes, arguments)]


def _on_sizes(op: str, attributes: dict[str, Any], arguments: list[Any]) -> list[Any] | None:
    """Keeps a shape as a list, so that its fixed sizes stay known beside the free ones."""
    first, *others = arguments
    if op == "Shape" and isinstance(first, KerasTensor):
        return [BY_FUNCTION["shape"](first)]
    free = _unknowns(first)
    if (
        op not in _MOVES
        or _unknowns(others)
        or not all(map(_is_size, free))
        or attributes.get("DstT", "int32") not in ("int32", "int64")
    ):
        return None
    stand_ins = {id(size): _FIRST_STAND_IN + index for index, size in enumerate(free)}
    moved = _on_numbers(op, attributes, [tree.map_structure(lambda x: stand_ins.get(id(x), x), first), *others])
    sizes = dict(enumerate(free, _FIRST_STAND_IN))
    return tree.map_structure(lambda number: sizes.get(number, number), moved)


def _with_keras(op: str, attributes: dict[str, Any], arguments: list[Any]) -> list[Any] | None:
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
    elif op in _ARITHMETIC and are_floats(_unknowns(arguments)):
        row = _ARITHMETIC[op]
    elif op in _WITH_SETTINGS and are_floats(tree.flatten(first)) and not _unknowns(others):
        row = _WITH_SETTINGS[op]
    with contextlib.suppress(ValueError):
        if row is not None:
            result = row(first, *others, **attributes)
            return result if isinstance(result, Several) else [result]
    return None


def _as_layer(op: str, attributes: dict[str, Any], arguments: list[Any]) -> list[Any]:
    inputs: dict[KerasTensor, int] = {}

    def recorded(leaf: Any) -> Any:
        if isinstance(leaf, FreeSize):
            return {**recorded(leaf.tensor), "axis": leaf.axis}
        return {"input": inputs.setdefault(leaf, len(inputs))} if isinstance(leaf, KerasTensor) else leaf

    layer = TensorFlowOp(op, attributes, tree.map_structure(recorded, arguments))
    return tree.flatten(layer(list(inputs)))
