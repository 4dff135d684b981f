"""The primitives that layers are split into, where no stock layer does the job. Each is one op.

A primitive hands on the mask of its first input. It computes in float32, unless it only moves values.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops as k

from qat_plugin.ir import ops
from qat_plugin.tracing.call import Call, OwnLayer
from qat_plugin.tracing.keras_private import mask_on, set_own_trainable
from qat_plugin.versioning import Versioned, serializable

_VERY_NEGATIVE = -1e9
# A floor under square roots, whose gradient is infinite at zero.
_TINY = 1e-30


class _Kind(NamedTuple):
    # Both take the primitive's options as keywords. The kind "scale" also gets its `layer` that way.
    compute: Callable[..., Any]
    row: Callable[..., ops.Op]


def _fold(x: Any) -> Any:
    return k.reshape(x, (-1, *k.shape(x)[2:]))


def _unfold(x: Any, like: Any = None, *, length: int | None) -> Any:
    batch_and_time = (-1, length) if like is None else k.shape(like)[:2]
    return k.reshape(x, (*batch_and_time, *k.shape(x)[1:]))


def _scaled(x: Any, *, layer: Any, shape: list[int]) -> Any:
    factor, offset = _factor_and_offset(layer)
    x = x if factor is None else x * k.reshape(k.cast(factor, x.dtype), shape)
    return x if offset is None else x + k.reshape(k.cast(offset, x.dtype), shape)


def _scaled_op(call: Call, *, layer: Any, shape: list[int]) -> ops.Op:
    constants = zip(("factor", "offset"), map(call.read, _factor_and_offset(layer)), strict=True)
    given = {name: array.reshape(shape) for name, array in constants if array is not None}
    return ops.Affine(is_normalization=True, **given)


def _factor_and_offset(norm: Any) -> tuple[Any, Any]:
    return (norm.gamma, norm.beta) if hasattr(norm, "gamma") else (norm.scale, None)


def _softmax(scores: Any, mask: Any = None, *, factor: float, zeros: bool, wide: bool) -> Any:
    if mask is None:
        return k.softmax(scores * factor)
    weights = k.softmax(k.where(mask, scores * factor, _VERY_NEGATIVE))
    return k.where(mask, weights, 0.0) if zeros else weights


def _softmax_op(call: Call, *, factor: float, zeros: bool, wide: bool) -> ops.Op:
    traits = {"masked": len(call.node.inputs) > 1, "zeros_where_masked": zeros, "needs_wide_result": wide}
    return ops.Softmax(axes=call.axes(-1), factor=factor, never_negative=True, **traits)  # type: ignore[arg-type]


def _attention_mask(scores: Any, *given: Any, roles: list[str], causal: bool) -> Any:
    """For scores of (batch, ..., queries, keys). A role that ends in "of" is a tensor whose own mask is meant."""
    rows, columns = (k.arange(size) for size in k.shape(scores)[-2:])
    rank = len(scores.shape)
    pairs = rows[:, None] >= columns if causal else k.ones((1, 1), "bool")
    mask = pairs[None]
    if rank == 4:
        mask = mask[:, None]
    for role, tensor in zip(roles, given, strict=True):
        own = mask_on(tensor) if role.endswith("of") else tensor
        if own is None:
            continue
        own = k.cast(own, "bool")
        if role.startswith("queries"):
            own = own[..., None]
        elif role.startswith("keys"):
            own = own[:, None]
        while len(own.shape) < rank:
            own = k.expand_dims(own, -3)
        mask = k.logical_and(mask, own)
    return mask


def _inverse_root(x: Any, *, count: int, epsilon: float, least: float) -> Any:
    """Zero below `least`, where it multiplies zeros anyway. The true value there would swamp the quantized range."""
    return k.where(x / count > least, k.rsqrt(k.maximum(x / count, least) + epsilon), 0.0)


def _squares_op(call: Call, *, axes: list[int]) -> ops.Op:
    letters = "abcdefgh"[: len(call.shape)]
    kept = "".join(letter for axis, letter in enumerate(letters) if axis not in axes)
    return ops.Product(axes=(letters, letters, kept), needs_wide_result=True)


def _function(compute: Callable[..., Any], **traits: Any) -> _Kind:
    return _Kind(compute, lambda _, **__: ops.Pointwise(needs_wide_result=True, **traits))


def _reduction(compute: Callable[..., Any], op: type[ops.Reduction]) -> _Kind:
    return _Kind(
        lambda x, *, axes: compute(x, axes, keepdims=True),
        lambda _, *, axes: op(axes=tuple(axes), needs_wide_result=True),
    )


def _merge(compute: Callable[[Any, Any], Any], op: type[ops.Merge]) -> _Kind:
    return _Kind(lambda a, b, **_: compute(a, b), lambda _, wide=False: op(needs_wide_result=wide))


def _one_along(axis: int, index: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(index, index + 1))


_MOVES = {
    "pick": _Kind(
        lambda x, **place: x[_one_along(**place)],
        lambda _, **place: ops.Slice(key=_one_along(**place)),
    ),
    "fold_time": _Kind(_fold, lambda _: ops.Reshape()),
    "unfold_time": _Kind(_unfold, lambda call, **_: ops.Reshape(kept=2 * (len(call.node.inputs) - 1))),
    "last_axes": _Kind(
        lambda x, *, kept, sizes: k.reshape(x, (*k.shape(x)[:kept], *sizes)),
        lambda _, *, kept, sizes: ops.Reshape(kept=kept),
    ),
    "concatenate": _Kind(lambda a, b: k.concatenate([a, b], -1), lambda call: ops.Concatenate(axis=call.axes(-1)[0])),
    "attention_mask": _Kind(_attention_mask, lambda _, **__: ops.Mask()),
}
_KINDS = {
    **_MOVES,
    "add": _merge(k.add, ops.Add),
    "subtract": _merge(k.subtract, ops.Subtract),
    "multiply": _merge(k.multiply, ops.Multiply),
    "average": _merge(lambda a, b: (a + b) / 2, ops.Average),
    "maximum": _merge(k.maximum, ops.Maximum),
    "minimum": _merge(k.minimum, ops.Minimum),
    "times": _Kind(lambda x, *, factor: x * factor, lambda _, *, factor: ops.Line(factor=factor)),
    "reciprocal": _function(k.reciprocal),
    "reciprocal_or_zero": _function(lambda x: k.divide_no_nan(1.0, x)),
    "exp": _function(k.exp, function="exponential"),
    "log": _function(k.log),
    "root": _Kind(lambda x, *, count: k.sqrt(k.maximum(x / count, _TINY)), lambda _, **__: ops.Pointwise()),
    "inverse_root": _function(_inverse_root, may_normalize=True),
    "mean": _reduction(k.mean, ops.Mean),
    "sum": _reduction(k.sum, ops.Sum),
    "max": _reduction(k.max, ops.Max),
    "sum_of_products": _Kind(lambda a, b, *, axes: k.sum(a * b, axes, keepdims=True), _squares_op),
    "scale": _Kind(_scaled, _scaled_op),
    "product": _Kind(
        lambda a, b, *, axes: k.einsum("{},{}->{}".format(*axes), a, b), lambda _, *, axes: ops.Product(axes=(*axes,))
    ),
    "softmax": _Kind(_softmax, _softmax_op),
}


@functools.cache
def _time_keeps_masks() -> bool:
    """Keras's TimeDistributed hands a mask on in some versions only."""
    return keras.layers.TimeDistributed(keras.layers.Identity(name="probe"), name="probe").supports_masking


@serializable
class Step(OwnLayer, Versioned, keras.Layer):
    """A primitive of some `kind`. Saved models and weights files have the name of this class in them.

    One of a whole's primitives holds the original `layer`, for its weights and so that `strip` can put it back. The one
    that `ends` the whole casts its result to the whole's dtype.
    """

    def __init__(
        self, kind: str, options: dict[str, Any], layer: Any = None, ends: bool = False, **kwargs: Any
    ) -> None:
        trainable = kwargs.pop("trainable", getattr(layer, "trainable", True))
        super().__init__(**{**kwargs, "autocast": False})
        self.kind, self.options, self.layer, self.ends = kind, options, layer, ends
        set_own_trainable(self, trainable)
        self.supports_masking = kind != "unfold_time" or _time_keeps_masks()
        self.built = True

    def _plain_options(self) -> dict[str, Any]:
        """The options with plain lists in the place of Keras's tracked ones."""
        return {key: list(value) if isinstance(value, list) else value for key, value in self.options.items()}

    def _arguments(self) -> dict[str, Any]:
        return self._plain_options() | ({"layer": self.layer} if self.kind == "scale" else {})

    def call(self, inputs: list[Any]) -> Any:
        if self.kind not in _MOVES:
            inputs = [x if keras.backend.standardize_dtype(x.dtype) == "bool" else k.cast(x, "float32") for x in inputs]
        result = _KINDS[self.kind].compute(*inputs, **self._arguments())
        return k.cast(result, self.compute_dtype) if self.ends else result

    def compute_mask(self, inputs: list[Any], masks: list[Any]) -> Any:
        if self.kind == "fold_time":
            return _fold(masks[0]) if masks[0] is not None and len(masks[0].shape) > 2 else None
        if self.kind == "unfold_time":
            return masks[1] if len(masks) > 1 else None
        return None if self.kind == "attention_mask" else masks[0]

    def as_op(self, call: Call) -> ops.Op:
        op = _KINDS[self.kind].row(call, **self._arguments())
        return dataclasses.replace(op, origin=self.kind.replace("_", " "))

    def get_config(self) -> dict[str, Any]:
        own = {"kind": self.kind, "options": self._plain_options(), "ends": self.ends}
        held = {} if self.layer is None else {"layer": keras.saving.serialize_keras_object(self.layer)}
        return {**super().get_config(), **own, **held}
