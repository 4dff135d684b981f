"""Let a layer keep its class, attributes and weights, while a layer of ours, its handler, answers its calls."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from types import MethodType
from typing import Any

import keras

from qat_plugin.errors import QATError
from qat_plugin.tracing.graph import KNOWN_CALL, KnownCall, Node
from qat_plugin.tracing.keras_private import (
    add_keyword,
    add_sublayer,
    calls_of,
    mask_on,
    producing_call,
    standardized_inputs,
    sublayers,
    takes_mask,
    unlocked,
    with_mask,
)

# The layer's attribute that holds the handler. It is part of the paths in weights files.
HANDLER = "qat_in_place"
# All the attributes that a layer gets with its handler.
INSTALLED = frozenset({HANDLER, "call", "get_build_config"})
_SAVES_THE_RECORD = ContextVar("saves_the_record", default=False)


class Holder:
    """A plain object with layers in it, which Keras neither tracks nor saves. It is copied with its owner."""


class KeptClass:
    """First base of the subclass that a quantized copy of `own_class` gets."""

    own_class: type


def own_class(cls: type) -> type:
    return cls.own_class if issubclass(cls, KeptClass) else cls


def handler_of(op: Any) -> Any:
    return vars(op).get(HANDLER)


def has_handlers(op: Any) -> bool:
    return isinstance(op, keras.Layer) and any(handler_of(layer) is not None for layer in sublayers(op))


def install_handler(layer: keras.Layer, handler: keras.Layer) -> None:
    """From now on, `handler.answer(layer, own_call, args, kwargs, path)` is the layer's `call`."""
    with unlocked(layer):
        setattr(layer, HANDLER, handler)
        add_sublayer(layer, handler)
    # Torch keeps an attribute that is a layer elsewhere.
    vars(layer).setdefault(HANDLER, handler)
    _redirect_calls(layer)
    vars(layer)["get_build_config"] = MethodType(_build_config, layer)


@contextlib.contextmanager
def saving_the_record() -> Iterator[None]:
    """The layers that are serialized in the block may be so in float, as their kept class saves their quantizers."""
    token = _SAVES_THE_RECORD.set(True)
    try:
        yield
    finally:
        _SAVES_THE_RECORD.reset(token)


def _build_config(layer: keras.Layer) -> Any:
    """Keras asks for it only to serialize the layer, which by itself would load in float."""
    if not (isinstance(layer, KeptClass) or _SAVES_THE_RECORD.get()):
        raise QATError(
            f"{layer.name!r} belongs to a model or block that kept its class, and would lose its quantizers if it were "
            "saved apart from that. Save the whole quantized model and cut it after loading, or use save_weights or "
            "freeze, or quantize with keep_class=False."
        )
    return type(layer).get_build_config(layer)


def make_known(node: Node, known: KnownCall) -> None:
    """Keras's record of the call gets its path, and so does any model that is cut from the one which has the call."""
    add_keyword(producing_call(node.outputs[0]), KNOWN_CALL, known)
    _redirect_calls(node.op)


def _redirect_calls(op: keras.Operation) -> None:
    @functools.wraps(type(op).call, updated=())
    def call(self: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        own_call = type(self).call.__get__(self)
        known = kwargs.pop(KNOWN_CALL, None) or KnownCall(handler_of(self), ())
        if known.handler is None:
            # It is glue, which its block rounds.
            return own_call(*args, **kwargs)
        return known.handler.answer(self, own_call, args, kwargs, known.path)

    vars(op)["call"] = MethodType(call, op)


def flat_inputs(model: keras.Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """What a Functional model makes of its arguments before it runs its graph."""
    inputs = standardized_inputs(model, args[0] if args else kwargs["inputs"])
    for tensor, mask in zip(inputs, keras.tree.flatten(kwargs.get("mask")), strict=False):
        if mask is not None:
            with_mask(tensor, mask)
    return inputs


def build_without_trace(layer: keras.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Build on symbolic tensors, and leave no inbound node, which would upset the node indices of an outer model."""

    def is_built() -> bool:
        return all(part.built for part in sublayers(layer))

    if not is_built():
        layer(*args, **kwargs)
        calls_of(layer).pop()
    if not is_built():
        # Keras has not run the `call` of a layer that states its output's shape.
        masks = {"mask": keras.tree.map_structure(mask_on, args[0])} if args and takes_mask(layer) else {}
        keras.Operation.compute_output_spec(layer, *args, **masks | kwargs)
