"""A separable convolution is a depthwise one and a pointwise one."""

import inspect
from dataclasses import replace
from typing import Any

import keras
from keras import layers

from qat_plugin.decompose.builders import PartBuilder, WholeBuilder
from qat_plugin.tracing.graph import Node, Tensor
from qat_plugin.tracing.parts import take_weights

_PARTS = {
    layers.SeparableConv1D: (layers.DepthwiseConv1D, layers.Conv1D),
    layers.SeparableConv2D: (layers.DepthwiseConv2D, layers.Conv2D),
}
_WHOLES = {parts: whole for whole, parts in _PARTS.items()}
_COMMON = ("data_format", "dtype", "trainable")
_SLIDING = ("kernel_size", "strides", "padding", "dilation_rate", "depth_multiplier")
_TRAITS = ("initializer", "regularizer", "constraint")


def applies_to(node: Node) -> bool:
    return type(node.op) in _PARTS


def split(parts: PartBuilder) -> Tensor:
    call = parts.whole
    depthwise = parts.layer("depthwise", lambda name: _depthwise(call.op, name, call.inputs[0]))
    x = depthwise(*call.args, **call.kwargs)
    pointwise = parts.layer("pointwise", lambda name: _pointwise(call.op, name, x))
    return pointwise(x)


def _depthwise(whole: Any, name: str, x: Tensor) -> keras.Layer:
    config = whole.get_config()
    keys = (*_COMMON, *_SLIDING, *(f"depthwise_{trait}" for trait in _TRAITS))
    own = {key: config[key] for key in keys}
    layer = _PARTS[type(whole)][0].from_config({**own, "use_bias": False, "name": name})
    layer.build(x.shape)
    take_weights(layer.weights, whole.weights[:1])
    return layer


def _pointwise(whole: Any, name: str, x: Tensor) -> keras.Layer:
    config = whole.get_config()
    own = {key: config.get(key) for key in (*_COMMON, "filters", "activation", "use_bias", "activity_regularizer")}
    for trait in _TRAITS:
        own[f"bias_{trait}"] = config[f"bias_{trait}"]
        own[f"kernel_{trait}"] = config[f"pointwise_{trait}"]
    layer = _PARTS[type(whole)][1].from_config({**own, "kernel_size": 1, "name": name})
    layer.build(x.shape)
    take_weights(layer.weights, whole.weights[1:])
    return layer


def join(wholes: WholeBuilder, pointwise: Node) -> Node | None:
    depthwise = wholes.graph.producer.get(pointwise.inputs[0])
    if depthwise is None:
        return None
    # A part that stayed in float has no record.
    name = depthwise.whole_if("depthwise") or pointwise.whole_if("pointwise")
    if name is None or not _can_be_one(depthwise.op, pointwise.op):
        return None
    if wholes.graph.sole_consumer(depthwise.outputs[0]) is None:
        return None
    layer = wholes.layer(pointwise, lambda: _whole(depthwise, pointwise, wholes.unused_name(name)))
    return replace(depthwise, name=layer.name, op=layer, outputs=pointwise.outputs, part=None)


def _can_be_one(first: Any, second: Any) -> bool:
    if (type(first), type(second)) not in _WHOLES:
        return False
    is_bare = not first.use_bias and first.activation is keras.activations.linear
    is_pointwise = {*second.kernel_size, *second.strides, second.groups} == {1}
    return is_bare and is_pointwise


def _whole(depthwise: Node, pointwise: Node, name: str) -> keras.Layer:
    first, second = depthwise.op.get_config(), pointwise.op.get_config()
    config = {key.replace("kernel_", "pointwise_"): value for key, value in second.items() if key != "kernel_size"}
    config |= {key: value for key, value in first.items() if key in _SLIDING or key.startswith("depthwise_")}
    cls = _WHOLES[type(depthwise.op), type(pointwise.op)]
    accepted = config.keys() & {*inspect.signature(cls).parameters, *_COMMON}
    whole = cls.from_config({key: config[key] for key in accepted} | {"name": name})
    whole.build(depthwise.inputs[0].shape)
    whole.set_weights(depthwise.op.get_weights() + pointwise.op.get_weights())
    return whole
