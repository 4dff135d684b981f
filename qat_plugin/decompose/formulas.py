"""The formulas, in primitives, of the calls that an all-integer runtime has no op for.

A formula gets the call and a function that adds a primitive: `add(role, kind, *inputs, **options)`. It returns the
call's results, or None if it does not know this use. The roles are in the names of layers, so they must not change.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import keras

from qat_plugin.decompose.builders import LAST
from qat_plugin.tracing.call import Call
from qat_plugin.tracing.graph import Node, Tensor, mask_of
from qat_plugin.tracing.registry import is_from
from qat_plugin.tracing.rows.arithmetic import activation_name, softmax_zeroes_what_is_masked

Add = Callable[..., Tensor]
Formula = Callable[[Call, Add], list[Tensor] | None]
# With more keys than this, a uniform attention weight would be under 8 levels at 8 bits, so the softmax gets 16.
_FEW_KEYS = 32
# The most factors that `ops.prod` is expanded for, as each costs an op and a quantizer.
_FEW_FACTORS = 16
# As a fraction of epsilon. A mean square below that gives normalized values of under 0.001.
_NEGLIGIBLE = 1e-6


def _count(shape: Any, axes: list[int]) -> int:
    """How many values a statistic is taken over. Zero if that is unknown, or if the batch axis is included."""
    sizes = [shape[axis] for axis in axes]
    return 0 if 0 in axes or None in sizes else math.prod(sizes)


def _centred(add: Add, x: Tensor, axes: list[int]) -> Tensor:
    mean = add("mean", "mean", x, axes=axes)
    return add("centred", "subtract", x, mean, wide=True)


def _standardized(add: Add, role: str, x: Tensor, axes: list[int], epsilon: float) -> Tensor:
    squares = add("squares", "sum_of_products", x, x, axes=axes)
    least = max(_NEGLIGIBLE * epsilon, 1e-30)
    factor = add("inverse_root", "inverse_root", squares, count=_count(x.shape, axes), epsilon=epsilon, least=least)
    return add(role, "multiply", x, factor, wide=role != LAST)


def _norm(call: Call, add: Add, *, centres: bool) -> list[Tensor] | None:
    layer = call.layer
    x, *others = call.node.inputs
    axes = sorted(call.axes(layer.axis))
    if others or not _count(x.shape, axes) or getattr(layer, "rms_scaling", False):
        return None
    epsilon = layer.epsilon or keras.config.epsilon()
    if centres:
        x = _centred(add, x, axes)
    if not getattr(layer, "weights", None):
        return [_standardized(add, LAST, x, axes, epsilon)]
    x = _standardized(add, "standardized", x, axes, epsilon)
    shape = [size if axis in axes else 1 for axis, size in enumerate(call.shape)]
    return [add(LAST, "scale", x, shape=shape)]


def _group_norm(call: Call, add: Add) -> list[Tensor] | None:
    layer = call.layer
    x, *others = call.node.inputs
    last_axis = x.ndim - 1
    if others or mask_of(x) is not None or call.axes(layer.axis) != (last_axis,) or None in call.shape[1:]:
        return None
    channels = x.shape[-1]
    x = add("groups", "last_axes", x, kept=last_axis, sizes=[layer.groups, channels // layer.groups])
    within_a_group = [*range(1, last_axis), last_axis + 1]
    x = _centred(add, x, within_a_group)
    x = _standardized(add, "standardized", x, within_a_group, layer.epsilon)
    x = add("channels" if layer.weights else LAST, "last_axes", x, kept=last_axis, sizes=[channels])
    return [add(LAST, "scale", x, shape=[channels]) if layer.weights else x]


def _of_unit_length(add: Add, prefix: str, x: Tensor, axes: list[int], epsilon: float | None = None) -> Tensor:
    """`prefix` goes before the roles. Without one, this is the whole formula."""
    squares = add(f"{prefix}squares", "sum_of_products", x, x, axes=axes)
    least = (epsilon or keras.config.epsilon()) ** 2
    factor = add(f"{prefix}inverse_root", "inverse_root", squares, count=1, epsilon=0.0, least=least)
    return add(f"{prefix}unit" if prefix else LAST, "multiply", x, factor)


def _unit_norm(call: Call, add: Add) -> list[Tensor] | None:
    axes = sorted(call.axes(call.layer.axis))
    if getattr(call.layer, "order", 2) != 2 or not _count(call.shape, axes):
        return None
    return [_of_unit_length(add, "", call.node.inputs[0], axes, getattr(call.layer, "epsilon", None))]


def _cosine(call: Call, add: Add) -> list[Tensor] | None:
    if not getattr(call.layer, "normalize", False) or any(x.ndim != 2 for x in call.node.inputs):
        return None
    units = [_of_unit_length(add, f"{side}_", x, [1]) for side, x in zip("ab", call.node.inputs, strict=True)]
    return [add(LAST, "sum_of_products", *units, axes=[1])]


def _spread(call: Call, add: Add) -> list[Tensor] | None:
    """A variance, a standard deviation or a length."""
    x, name = call.node.inputs[0], type(call.layer).__name__
    axes = sorted(call.axes(call.layer.axis))
    is_length = name == "Norm" and (call.layer.ord is None or (call.layer.ord == 2 and len(axes) == 1))
    if not _count(x.shape, axes) or None in x.shape[1:] or (name == "Norm" and not is_length):
        return None
    count = 1 if is_length else _count(x.shape, axes)
    if not is_length:
        x = _centred(add, x, axes)
    squares = add("squares", "sum_of_products", x, x, axes=axes)
    squares = add("shaped", "last_axes", squares, kept=1, sizes=list(call.result_shape[1:]))
    if name == "Var":
        return [add(LAST, "times", squares, factor=1 / count)]
    return [add(LAST, "root", squares, count=count)]


def _quotient(call: Call, add: Add, *, inverse: str = "reciprocal") -> list[Tensor] | None:
    if len(call.node.inputs) != 2:
        return None
    dividend, divisor = call.node.inputs
    reciprocal = add("reciprocal", inverse, divisor)
    return [add(LAST, "multiply", dividend, reciprocal)]


def _product_along(call: Call, add: Add) -> list[Tensor] | None:
    x, axes = call.node.inputs[0], call.axes(call.layer.axis)
    if len(axes) > 1 or not 1 < _count(x.shape, list(axes)) <= _FEW_FACTORS or None in x.shape[1:]:
        return None
    product, *others = (add(f"factor_{i}", "pick", x, axis=axes[0], index=i) for i in range(x.shape[axes[0]]))
    for index, other in enumerate(others, 1):
        product = add(f"partial_{index}", "multiply", product, other)
    return [add(LAST, "last_axes", product, kept=1, sizes=list(call.result_shape[1:]))]


def _log_softmax(call: Call, add: Add) -> list[Tensor] | None:
    x, axes = call.node.inputs[0], sorted(call.axes(getattr(call.layer, "axis", -1)))
    if 0 in axes:
        return None
    largest = add("max", "max", x, axes=axes)
    shifted = add("shifted", "subtract", x, largest, wide=True)
    powers = add("exp", "exp", shifted)
    total = add("sum", "sum", powers, axes=axes)
    return [add(LAST, "subtract", shifted, add("log", "log", total))]


def _merge_of_many(call: Call, add: Add) -> list[Tensor] | None:
    inputs, kind = call.node.inputs, type(call.layer).__name__.lower()
    x, *others = inputs
    if len(others) < 2 or any(each.ndim != x.ndim or mask_of(each) is not None for each in inputs):
        return None
    is_average = kind == "average"
    for index, other in enumerate(others, 1):
        is_last = index == len(others) and not is_average
        x = add(LAST if is_last else f"partial_{index}", "add" if is_average else kind, x, other)
    return [add(LAST, "times", x, factor=1 / len(inputs)) if is_average else x]


def _attention_weights(add: Add, scores: Tensor, masks: dict[str, Any], causal: bool, **options: Any) -> Tensor:
    """`masks` is as the primitive "attention_mask" takes them, but may hold None and tensors that carry no mask."""
    given = {role: x for role, x in masks.items() if (mask_of(x) if role.endswith("of") else x) is not None}
    inputs = [scores]
    if given or causal:
        inputs.append(add("mask", "attention_mask", scores, *given.values(), roles=[*given], causal=causal))
    keys = scores.shape[-1]
    return add("softmax", "softmax", *inputs, wide=keys is None or keys > _FEW_KEYS, **options)


def _multi_head(call: Call, add: Add) -> list[Tensor] | None:
    given = inspect.signature(call.layer.call).bind(*call.node.args, **call.node.kwargs).arguments
    config = call.layer.get_config()
    query, value, key = call.node.args[:3]
    if query.ndim != 4 or config.get("sliding_window"):
        return None
    masks = {
        "queries of": query,
        "keys of": value,
        "keys, also of": key,
        "pairs": given.get("attention_mask"),
        "queries": given.get("query_mask"),
        "keys": given.get("value_mask"),
        "keys, also": given.get("key_mask"),
    }
    has_softmax_layer = bool(config["dropout"] or given.get("return_attention_scores"))
    options = {"factor": config["key_dim"] ** -0.5, "zeros": has_softmax_layer and softmax_zeroes_what_is_masked()}
    scores = add("scores", "product", query, key, axes=["bthd", "bshd", "bhts"])
    weights = _attention_weights(add, scores, masks, bool(given.get("use_causal_mask")), **options)
    dropped = add("dropout", "dropout", weights, rate=config["dropout"]) if config["dropout"] else weights
    return [add(LAST, "product", dropped, value, axes=["bhts", "bshd", "bthd"]), weights]


def _attention(call: Call, add: Add) -> list[Tensor] | None:
    layer, operands = call.layer, call.node.args[0]
    query, value = operands[:2]
    key = operands[2] if len(operands) > 2 else value
    is_masked = len(call.node.inputs) > len(operands) or any(mask_of(x) is not None for x in call.node.inputs)
    if is_masked or layer.score_mode != "dot" or query.ndim != 3 or len(call.node.args) > 1:
        return None
    scores = add("scores", "product", query, key, axes=["btd", "bsd", "bts"])
    if layer.use_scale:
        scores = add("scaled", "scale", scores, shape=[])
    causal = bool(call.node.kwargs.get("use_causal_mask"))
    weights = _attention_weights(add, scores, {}, causal, factor=1.0, zeros=False)
    if layer.dropout:
        weights = add("dropout", "dropout", weights, rate=layer.dropout)
    return [add(LAST, "product", weights, value, axes=["bts", "bsd", "btd"]), weights]


_FORMULAS: dict[str, Formula] = {
    "LayerNormalization LayerNorm": functools.partial(_norm, centres=True),
    "RMSNormalization RMSNorm": functools.partial(_norm, centres=False),
    "GroupNormalization": _group_norm,
    "UnitNormalization Normalize": _unit_norm,
    "Dot": _cosine,
    "Var Std Norm": _spread,
    "Divide TrueDivide": _quotient,
    "DivideNoNan": functools.partial(_quotient, inverse="reciprocal_or_zero"),
    "Prod": _product_along,
    "LogSoftmax": _log_softmax,
    "Average Maximum Minimum": _merge_of_many,
    "AttentionCore": _multi_head,
    "Attention": _attention,
}
_BY_CLASS = {name: formula for names, formula in _FORMULAS.items() for name in names.split()}


def formula_for(node: Node) -> Formula | None:
    cls = type(node.op)
    if cls is keras.layers.Activation and activation_name(node.op) == "log_softmax":
        return _log_softmax
    return _BY_CLASS.get(cls.__name__) if is_from("keras", cls) or is_from("qat_plugin", cls) else None


def is_attention(node: Node) -> bool:
    return formula_for(node) in (_multi_head, _attention)
