"""TensorFlow's functions, by their names and arguments, in `keras.ops`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops


@dataclass(frozen=True, eq=False)
class FreeSize:
    """An entry of `tf.shape` that is known only at run time. `keras.ops` cannot compute with it."""

    tensor: Any
    axis: int


class Several(list[Any]):
    """The outputs of an operation that has several, as opposed to one list of sizes."""


def _constant_like(value: Any, other: Any) -> Any:
    return np.array(value, getattr(other, "dtype", None)) if isinstance(value, list) else value


def _binary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y: function(_constant_like(x, y), _constant_like(y, x))


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axis=None, keepdims=False: function(x, axis=_tuple(axis), keepdims=keepdims)


def _tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _getitem(x: Any, slice_spec: Any) -> Any:
    def index(item: Any) -> Any:
        return slice(item["start"], item["stop"], item["step"]) if isinstance(item, dict) else item

    return x[tuple(map(index, slice_spec)) if isinstance(slice_spec, list) else index(slice_spec)]


def _shape(x: Any, out_type: str = "int32") -> list[Any]:
    return [FreeSize(x, axis) if size is None else size for axis, size in enumerate(x.shape)]


def _reshape(x: Any, shape: list[Any]) -> Any:
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    if sizes.count(-1) <= 1:
        return ops.reshape(x, tuple(sizes))
    if isinstance(shape[0], FreeSize) and shape[0].axis == 0 and sizes.count(-1) == 2:
        return keras.layers.Reshape(sizes[1:])(x)
    raise ValueError("it reshapes to several sizes that are known only at run time.")


def _stack(values: list[Any], axis: int = 0) -> Any:
    is_shape = all(isinstance(value, (int, FreeSize)) for value in values)
    return values if is_shape else ops.stack(values, axis)


def _split(x: Any, num_or_size_splits: int | list[int], axis: int = 0) -> Several:
    sizes = num_or_size_splits
    if isinstance(sizes, list):
        sizes = [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
        sizes = np.cumsum(sizes[:-1]).tolist()
    return Several(ops.split(x, sizes, axis))


def _matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    a, b = _constant_like(a, b), _constant_like(b, a)
    if transpose_a:
        a = ops.swapaxes(a, -1, -2)
    if transpose_b:
        b = ops.swapaxes(b, -1, -2)
    return ops.matmul(a, b)


def _bias_add(x: Any, bias: Any, data_format: str | None = None) -> Any:
    bias = _constant_like(bias, x)
    is_channels_first = data_format is not None and data_format.startswith("NC")
    if is_channels_first:
        spatial_ones = [1] * (x.ndim - 2)
        bias = ops.reshape(bias, (-1, *spatial_ones))
    return x + bias


def _pad(x: Any, paddings: Any, mode: str = "CONSTANT", constant_values: float = 0) -> Any:
    return ops.pad(x, tuple(map(tuple, paddings)), mode.lower(), constant_values or None)


def _resize(
    images: Any,
    size: Any,
    method: str = "bilinear",
    preserve_aspect_ratio: bool = False,
    antialias: bool = False,
) -> Any:
    if preserve_aspect_ratio:
        raise ValueError("Keras 3 has no preserve_aspect_ratio=True.")
    return ops.image.resize(images, tuple(size), method, antialias=antialias, data_format="channels_last")


def _l2_normalize(x: Any, axis: Any = None, epsilon: float = 1e-12) -> Any:
    squared_length = ops.sum(ops.square(x), _tuple(axis), keepdims=True)
    return x * ops.rsqrt(ops.maximum(squared_length, epsilon))


_UNARY = (
    *("abs", "ceil", "cos", "elu", "erf", "exp", "floor", "log", "negative", "relu", "relu6", "round"),
    *("rsqrt", "selu", "sigmoid", "sign", "sin", "softplus", "softsign", "sqrt", "square", "stop_gradient"),
    "tanh",
)
_BINARY = (
    *("add", "divide", "equal", "greater", "greater_equal", "less", "less_equal", "maximum", "minimum"),
    *("multiply", "not_equal", "subtract"),
)
# By TensorFlow's name without its namespace. Keyword names are TensorFlow's, as the files use them.
BY_FUNCTION: dict[str, Callable[..., Any]] = {
    **{name: getattr(ops, name) for name in _UNARY},
    **{name: _binary(getattr(ops, name)) for name in _BINARY},
    **{f"reduce_{name}": _reduction(getattr(ops, name)) for name in ("max", "mean", "min", "prod", "sum")},
    "reduce_std": _reduction(ops.std),
    "reduce_variance": _reduction(ops.var),
    "truediv": _binary(ops.divide),
    "floor_div": _binary(ops.floor_divide),
    "floordiv": _binary(ops.floor_divide),
    "pow": _binary(ops.power),
    "squared_difference": _binary(lambda x, y: ops.square(x - y)),
    "add_n": lambda inputs: sum(inputs[1:], inputs[0]),
    "bias_add": _bias_add,
    "cast": ops.cast,
    "clip_by_value": lambda x, clip_value_min, clip_value_max: ops.clip(x, clip_value_min, clip_value_max),
    "concat": lambda values, axis: ops.concatenate(values, axis),
    "convert_to_tensor": lambda x, dtype=None: x,
    "expand_dims": ops.expand_dims,
    "gelu": lambda x, approximate=False: ops.gelu(x, approximate),
    "getitem": _getitem,
    "identity": lambda x: keras.layers.Identity()(x),
    "l2_normalize": _l2_normalize,
    "leaky_relu": lambda x, alpha=0.2: ops.leaky_relu(x, alpha),
    "log_softmax": lambda x, axis=-1: ops.log_softmax(x, axis),
    "matmul": _matmul,
    "pad": _pad,
    "reshape": _reshape,
    "resize": _resize,
    "shape": _shape,
    "silu": lambda x, beta=1.0: ops.silu(x) if beta == 1 else x * ops.sigmoid(x * beta),
    "softmax": lambda x, axis=-1: ops.softmax(x, axis),
    "split": _split,
    "squeeze": lambda x, axis=None: ops.squeeze(x, _tuple(axis)),
    "stack": _stack,
    "tile": lambda x, multiples: ops.tile(x, tuple(multiples)),
    "transpose": lambda x, perm=None: ops.transpose(x, _tuple(perm)),
    "unstack": lambda x, num=None, axis=0: Several(ops.unstack(x, num, axis)),
}
