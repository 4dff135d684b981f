"""Activation functions, and arithmetic on tensors and constants."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from qat_plugin.ir import ops
from qat_plugin.tracing.call import Call, as_array
from qat_plugin.tracing.graph import Tensor
from qat_plugin.tracing.registry import is_from
from qat_plugin.tracing.rows.moves import mean

_CLIPS = {"relu": (0.0, math.inf), "relu6": (0.0, 6.0), "linear": (-math.inf, math.inf)}
_NEVER_NEGATIVE = {"sigmoid", "hard_sigmoid", "softplus"}
# Those of `keras.activations` that look at more than one value, beside the softmaxes.
_ALONG_AN_AXIS = {"sparsemax", "glu"}
_GELUS: dict[str, Callable[[Any], Any]] = {
    "gelu": keras.activations.gelu,
    "gelu_tanh": functools.partial(keras.activations.gelu, approximate=True),
}


def activation_name(layer: Any, *, any_package: bool = False) -> str:
    """The name of the function that a layer or operation ends with. Only Keras's own count, unless `any_package`."""
    return function_name(getattr(layer, "activation", type(layer)), any_package)


def function_name(function: Any, any_package: bool = False) -> str:
    # The name of tf.nn.softmax is softmax_v2.
    name = getattr(function, "__name__", "").lower().removesuffix("_v2")
    return name if any_package or is_from("keras", function) else ""


def named(function: str) -> ops.Op:
    """The op of one of Keras's pointwise functions, with its defaults."""
    if function in _CLIPS:
        return _clip(*_CLIPS[function])
    if function == "leaky_relu":
        return ops.LeakyRelu(slope=0.2)
    function = "exponential" if function == "exp" else function
    is_activation = function in _GELUS or hasattr(keras.activations, function)
    return ops.Pointwise(function=function, is_activation=is_activation, never_negative=function in _NEVER_NEGATIVE)


def _clip(lowest: float, highest: float) -> ops.Op:
    is_relu = lowest == 0
    is_linear = (lowest, highest) == _CLIPS["linear"]
    return ops.Clip(bounds=(lowest, highest), is_activation=is_relu or is_linear, never_negative=lowest >= 0)


def elu(call: Call) -> ops.Op:
    return named("elu") if call.layer.alpha == 1 else ops.Pointwise(is_activation=True)


def activation_of(function: Callable[[Any], Any], rank: int) -> ops.Op:
    name = function_name(function)
    if name in ("softmax", "log_softmax"):
        return ops.Softmax(axes=(rank - 1,), function=name, never_negative=name == "softmax")
    if not name and inspect.isfunction(function) and (known := _known_by_its_values(function)):
        return named(known)
    is_activation = getattr(keras.activations, name, None) is function
    if not name or name in _ALONG_AN_AXIS or not (is_activation or _acts_on_single_values(function)):
        return ops.Opaque(is_activation=True)
    # Unlike the activation, keras.ops.gelu approximates by default.
    return named("gelu_tanh" if name == "gelu" and not is_activation else name)


@functools.lru_cache(maxsize=64)
def _known_by_its_values(function: Callable[[Any], Any]) -> str:
    """The name of the GELU that it computes on test values, if any. Models often wrap Keras's in a function."""
    sizes = np.geomspace(1e-3, 1e4, 60)
    values = keras.ops.convert_to_tensor(np.random.default_rng(0).permutation([*sizes, *-sizes]), "float32")
    try:
        found = [as_array(function(keras.ops.reshape(values, shape))).ravel() for shape in ((2, 60), (4, 5, 6))]
    except Exception:  # It is the user's code, and may need other shapes.
        return ""
    for name, known in _GELUS.items():
        expected = as_array(known(values))
        if all(x.shape == expected.shape and np.allclose(x, expected, 1e-6, 1e-6) for x in found):
            return name
    return ""


def _acts_on_single_values(function: Callable[[Any], Any]) -> bool:
    values = np.linspace(-2, 3, 12, dtype="float32")
    in_rows, alone = (as_array(function(values.reshape(shape))).ravel() for shape in ((3, 4), (12, 1)))
    return in_rows.size == alone.size == values.size and np.allclose(in_rows, alone, equal_nan=True)


@functools.cache
def softmax_zeroes_what_is_masked() -> bool:
    """Whether `keras.layers.Softmax` gives zeros for a fully masked row, which depends on Keras's version."""
    one = keras.ops.ones((1, 2))
    return not as_array(keras.layers.Softmax(name="probe")(one, mask=one < 0)).any()


def softmax(call: Call) -> ops.Op:
    axes = call.axes(call.layer.axis)
    scores, *masks = call.node.inputs
    if len(masks) == 1 and "float" not in masks[0].dtype and axes == (scores.ndim - 1,):
        zeros = softmax_zeroes_what_is_masked()
        return ops.Softmax(axes=axes, never_negative=True, masked=True, zeros_where_masked=zeros)
    return ops.Softmax(axes=axes, never_negative=True)


def cast(call: Call) -> ops.Op:
    if "float" not in call.layer.dtype:
        return ops.Opaque()
    return ops.Pointwise(function="cast" if call.layer.dtype == "float32" else "")


def relu(call: Call) -> ops.Op:
    layer = call.layer
    if layer.negative_slope == layer.threshold == 0:
        top = math.inf if layer.max_value is None else float(layer.max_value)
        return _clip(0.0, top)
    return ops.Pointwise(is_activation=True, never_negative=layer.negative_slope == 0 and layer.threshold >= 0)


def merge(kind: type[ops.Merge] | None) -> Callable[[Call], ops.Op]:
    """A row for a sum, a difference or a product, or with None for a quotient."""

    def row(call: Call) -> ops.Op:
        operands = call.operands()
        is_layer = isinstance(call.layer, keras.Layer)
        constants = [x for x in operands if not isinstance(x, Tensor)]
        if kind and len(call.node.inputs) > 1:
            return kind(missing_axes_at=int(is_layer), exact=not constants)
        if (len(operands), len(constants)) != (2, 1) or call.shape != call.result_shape:
            return kind(exact=False) if kind in (ops.Add, ops.Multiply) else ops.Opaque()
        constant = constants[0].astype(float)
        comes_first = not isinstance(operands[0], Tensor)
        if is_layer and constant.ndim:
            constant = np.expand_dims(constant, tuple(range(1, len(call.shape) - constant.ndim + 1)))
        if constant.ndim == len(call.shape) and (constant == constant[:1]).all():
            constant = constant[:1]
        if kind is ops.Add:
            return _affine(1.0, constant)
        if kind is ops.Subtract:
            return _affine(-1.0, constant) if comes_first else _affine(1.0, -constant)
        if kind is ops.Multiply:
            return _affine(constant, 0.0)
        if comes_first or not constant.all():
            return ops.Pointwise() if constant.size == 1 else ops.Opaque()
        return _affine(1 / constant, 0.0)

    return row


def _affine(factor: Any, offset: Any) -> ops.Op:
    if np.size(factor) == np.size(offset) == 1:
        return ops.Line(factor=float(np.ravel(factor)[0]), offset=float(np.ravel(offset)[0]))
    return ops.Affine(factor=factor, offset=offset)


def rescaling(call: Call) -> ops.Op:
    factor, offset = as_array(call.layer.scale), as_array(call.layer.offset)
    if factor.ndim and keras.config.image_data_format() == "channels_first":
        factor = factor.reshape(*factor.shape, *[1] * (3 - factor.ndim))
    sizes = tuple(size or 1 for size in call.shape)
    # Keras declares the input's shape even where the constants widen it.
    return _affine(factor, offset) if np.broadcast_shapes(sizes, factor.shape, offset.shape) == sizes else ops.Opaque()


def normalization(call: Call) -> ops.Op:
    if not call.reads_weights:
        return ops.Affine(is_normalization=True)
    centre = call.read(call.layer.mean)
    deviation = np.maximum(np.sqrt(call.read(call.layer.variance)), keras.config.epsilon()).astype(float)
    if call.layer.invert:
        return ops.Affine(factor=deviation, offset=centre, is_normalization=True)
    return ops.Affine(centre=centre, factor=1 / deviation, is_normalization=True)


def clip(call: Call, lowest: Any, highest: Any) -> ops.Op:
    ends = [-math.inf if lowest is None else lowest, math.inf if highest is None else highest]
    if len(call.node.inputs) > 1 or any(isinstance(end, Tensor) or as_array(end).size > 1 for end in ends):
        return ops.Opaque()
    lowest, highest = (float(as_array(end).item()) for end in ends)
    return _clip(lowest, highest) if call.shape == call.result_shape else ops.Opaque()


def extreme(call: Call, *, kind: type[ops.Merge]) -> ops.Op:
    constants = [x for x in call.operands() if not isinstance(x, Tensor)]
    if not constants:
        return kind(missing_axes_at=int(isinstance(call.layer, keras.Layer)))
    if len(constants) > 1:
        return ops.Opaque()
    return clip(call, constants[0], None) if kind is ops.Maximum else clip(call, None, constants[0])


def power(call: Call) -> ops.Op:
    sizes = [x.size for x in call.operands() if not isinstance(x, Tensor)]
    return ops.Pointwise() if sizes == [1] and call.shape == call.result_shape else ops.Opaque()


def average(call: Call) -> ops.Op:
    """The layer averages tensors, and the operation averages along axes."""
    if isinstance(call.layer, keras.Layer):
        return ops.Average(missing_axes_at=1)
    has_weights = any(x is not None for x in (*call.node.args[1:], call.node.kwargs.get("weights")))
    return ops.Opaque() if has_weights else mean(call, call.axes(call.layer.axis))


def triangle(keep: Callable[..., np.ndarray]) -> Callable[[Call], ops.Op]:
    """A row for `np.tril` or `np.triu`, as a product with zeros and ones."""

    def row(call: Call) -> ops.Op:
        sizes: Any = call.shape[-2:]
        if len(call.shape) < 3 or None in sizes:
            return ops.Opaque()
        return ops.Affine(factor=keep(np.ones(sizes), call.layer.k))

    return row
