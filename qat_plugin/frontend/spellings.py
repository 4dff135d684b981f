"""How the calls that an all-integer runtime has no op for are spelled out in steps.

A recipe gets the call and a function that adds a step: `add(role, kind, *inputs, **options)`. The role "" is for the
last step. It returns the call's results, or None if it does not know this use.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import keras

from qat_plugin.frontend.call import Call
from qat_plugin.frontend.graph import Node, Tensor, mask_of
from qat_plugin.frontend.registry import is_from
from qat_plugin.frontend.rows.arithmetic import activation_name, softmax_zeroes_what_is_masked

Add = Callable[..., Tensor]
Recipe = Callable[[Call, Add], list[Tensor] | None]
# With more keys than this, a uniform attention weight would be under 8 levels at 8 bits, so the softmax gets 16.
_FEW_KEYS = 32
# The most factors that `ops.prod` is spelled out for, as each costs an op and a quantizer.
_FEW_FACTORS = 16
# As a fraction of epsilon. A mean square below that gives normalized values of under 0.001.
_NEGLIGIBLE = 1e-6


def _count(shape: Any, axes: list[int]) -> int:
    """How many values a statistic is taken over. Zero if that is unknown, or if the batch axis is included."""
    return math.prod((shape[axis] or 0) * bool(axis) for axis in axes)


def _centred(add: Add, x: Tensor, axes: list[int]) -> Tensor:
    return add("centred", "subtract", x, add("mean", "mean", x, axes=axes), wide=True)


def _standardized(add: Add, role: str, x: Tensor, axes: list[int], epsilon: float) -> Tensor:
    squares = add("squares", "sum_of_products", x, x, axes=axes)
    options = {"count": _count(x.shape, axes), "epsilon": epsilon, "least": max(_NEGLIGIBLE * epsilon, 1e-30)}
    return add(role, "multiply", x, add("inverse_root", "inverse_root", squares, **options), wide=bool(role))


def _norm(call: Call, add: Add, *, centres: bool) -> list[Tensor] | None:
    layer, (x, *others) = call.layer, call.node.inputs
    axes, epsilon = sorted(call.axes(layer.axis)), layer.epsilon or keras.config.epsilon()
    if others or not _count(x.shape, axes) or getattr(layer, "rms_scaling", False):
        return None
    x, has_weights = _centred(add, x, axes) if centres else x, bool(getattr(layer, "weights", None))
    x = _standardized(add, "standardized" * has_weights, x, axes, epsilon)
    shape = [size if axis in axes else 1 for axis, size in enumerate(call.shape)]
    return [add("", "scale", x, shape=shape) if has_weights else x]


def _group_norm(call: Call, add: Add) -> list[Tensor] | None:
    layer, (x, *others), kept = call.layer, call.node.inputs, len(call.shape) - 1
    if others or mask_of(x) is not None or call.axes(layer.axis) != (kept,) or None in call.shape[1:]:
        return None
    channels, axes = x.shape[-1], [*range(1, kept), kept + 1]
    x = add("groups", "last_axes", x, kept=kept, sizes=[layer.groups, channels // layer.groups])
    x = _standardized(add, "standardized", _centred(add, x, axes), axes, layer.epsilon)
    x = add("channels" * bool(layer.weights), "last_axes", x, kept=kept, sizes=[channels])
    return [add("", "scale", x, shape=[channels]) if layer.weights else x]


def _of_unit_length(add: Add, role: str, x: Tensor, axes: list[int], epsilon: float | None = None) -> Tensor:
    squares = add(f"{role}squares", "sum_of_products", x, x, axes=axes)
    least = (epsilon or keras.config.epsilon()) ** 2
    factor = add(f"{role}inverse_root", "inverse_root", squares, count=1, epsilon=0.0, least=least)
    return add(role and f"{role}unit", "multiply", x, factor)


def _unit_norm(call: Call, add: Add) -> list[Tensor] | None:
    axes = sorted(call.axes(call.layer.axis))
    if getattr(call.layer, "order", 2) != 2 or not _count(call.shape, axes):
        return None
    return [_of_unit_length(add, "", call.node.inputs[0], axes, getattr(call.layer, "epsilon", None))]


def _cosine(call: Call, add: Add) -> list[Tensor] | None:
    if not getattr(call.layer, "normalize", False) or any(x.ndim != 2 for x in call.node.inputs):
        return None
    units = [_of_unit_length(add, f"{side}_", x, [1]) for side, x in zip("ab", call.node.inputs, strict=True)]
    return [add("", "sum_of_products", *units, axes=[1])]


def _spread(call: Call, add: Add) -> list[Tensor] | None:
    """A variance, a standard deviation or a length."""
    x, axes, name = call.node.inputs[0], sorted(call.axes(call.layer.axis)), type(call.layer).__name__
    is_length = name == "Norm" and (call.layer.ord is None or (call.layer.ord == 2 and len(axes) == 1))
    if not _count(x.shape, axes) or None in x.shape[1:] or (name == "Norm" and not is_length):
        return None
    x, count = (x, 1) if is_length else (_centred(add, x, axes), _count(x.shape, axes))
    squares = add("squares", "sum_of_products", x, x, axes=axes)
    squares = add("shaped", "last_axes", squares, kept=1, sizes=list(call.result_shape[1:]))
    return [add("", "times", squares, factor=1 / count) if name == "Var" else add("", "root", squares, count=count)]


def _quotient(call: Call, add: Add, *, inverse: str = "reciprocal") -> list[Tensor] | None:
    inputs = call.node.inputs
    return [add("", "multiply", inputs[0], add("reciprocal", inverse, inputs[1]))] if len(inputs) == 2 else None


def _product_along(call: Call, add: Add) -> list[Tensor] | None:
    x, axes = call.node.inputs[0], call.axes(call.layer.axis)
    if len(axes) > 1 or not 1 < _count(x.shape, list(axes)) <= _FEW_FACTORS or None in x.shape[1:]:
        return None
    product, *others = (add(f"factor_{i}", "pick", x, axis=axes[0], index=i) for i in range(x.shape[axes[0]]))
    for index, other in enumerate(others, 1):
        product = add(f"partial_{index}", "multiply", product, other)
    return [add("", "last_axes", product, kept=1, sizes=list(call.result_shape[1:]))]


def _log_softmax(call: Call, add: Add) -> list[Tensor] | None:
    x, axes = call.node.inputs[0], sorted(call.axes(getattr(call.layer, "axis", -1)))
    if 0 in axes:
        return None
    x = add("shifted", "subtract", x, add("max", "max", x, axes=axes), wide=True)
    return [add("", "subtract", x, add("log", "log", add("sum", "sum", add("exp", "exp", x), axes=axes)))]


def _merge_of_many(call: Call, add: Add) -> list[Tensor] | None:
    (x, *others), kind = call.node.inputs, type(call.layer).__name__.lower()
    if len(others) < 2 or any(each.ndim != x.ndim or mask_of(each) is not None for each in call.node.inputs):
        return None
    for index, other in enumerate(others, 1):
        is_last = index == len(others) and kind != "average"
        x = add("" if is_last else f"partial_{index}", "add" if kind == "average" else kind, x, other)
    return [add("", "times", x, factor=1 / len(call.node.inputs)) if kind == "average" else x]


def _attended(add: Add, scores: Tensor, masks: dict[str, Any], causal: bool, **options: Any) -> Tensor:
    given = {role: x for role, x in masks.items() if (mask_of(x) if role.endswith("of") else x) is not None}
    mask = (
        [add("mask", "attention_mask", scores, *given.values(), roles=[*given], causal=causal)]
        if given or causal
        else []
    )
    return add("softmax", "softmax", scores, *mask, wide=(scores.shape[-1] or math.inf) > _FEW_KEYS, **options)


def _multi_head(call: Call, add: Add) -> list[Tensor] | None:
    given, config = (
        inspect.signature(call.layer.call).bind(*call.node.args, **call.node.kwargs).arguments,
        call.layer.get_config(),
    )
    query, value, key = call.node.args[:3]
    if query.ndim != 4 or config.get("sliding_window"):
        return None
    masks = {"queries of": query, "keys of": value, "keys, also of": key, "pairs": given.get("attention_mask")}
    masks |= {"queries": given.get("query_mask"), "keys": given.get("value_mask"), "keys, also": given.get("key_mask")}
    has_softmax_layer = bool(config["dropout"] or given.get("return_attention_scores"))
    options = {"factor": config["key_dim"] ** -0.5, "zeros": has_softmax_layer and softmax_zeroes_what_is_masked()}
    scores = add("scores", "product", query, key, axes=["bthd", "bshd", "bhts"])
    weights = _attended(add, scores, masks, bool(given.get("use_causal_mask")), **options)
    dropped = add("dropout", "dropout", weights, rate=config["dropout"]) if config["dropout"] else weights
    return [add("", "product", dropped, value, axes=["bhts", "bshd", "bthd"]), weights]


def _attention(call: Call, add: Add) -> list[Tensor] | None:
    layer, (query, value, *key) = call.layer, call.node.args[0]
    is_masked = len(call.node.inputs) > 2 + len(key) or any(mask_of(x) is not None for x in call.node.inputs)
    if is_masked or layer.score_mode != "dot" or query.ndim != 3 or len(call.node.args) > 1:
        return None
    scores = add("scores", "product", query, (*key, value)[0], axes=["btd", "bsd", "bts"])
    scores = add("scaled", "scale", scores, shape=[]) if layer.use_scale else scores
    weights = _attended(add, scores, {}, bool(call.node.kwargs.get("use_causal_mask")), factor=1.0, zeros=False)
    weights = add("dropout", "dropout", weights, rate=layer.dropout) if layer.dropout else weights
    return [add("", "product", weights, value, axes=["bts", "bsd", "btd"]), weights]


_RECIPES: dict[str, Recipe] = {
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
_BY_CLASS = {name: recipe for names, recipe in _RECIPES.items() for name in names.split()}


def recipe_for(node: Node) -> Recipe | None:
    cls = type(node.op)
    if cls is keras.layers.Activation and activation_name(node.op) == "log_softmax":
        return _log_softmax
    return _BY_CLASS.get(cls.__name__) if is_from("keras", cls) or is_from("qat_plugin", cls) else None


def is_attention(node: Node) -> bool:
    return recipe_for(node) in (_multi_head, _attention)
