"""Keras traces other ops where it sees a GPU. An exported file must not depend on that."""

import contextlib
from types import MethodType
from typing import Any

import keras
from keras import layers, ops

from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.graph import Graph
from qat_plugin.tracing.keras_private import sublayers
from qat_plugin.tracing.registry import is_from

# The 1D and 3D forms of each have the same `call`.
_CONVOLUTION_CALLS = layers.Conv2D.call, layers.DepthwiseConv2D.call, layers.SeparableConv2D.call


def in_cpu_form(copies: Graph) -> Graph:
    """Have these layers compute with ops that a CPU and the converters have. It changes them in place."""
    for layer in _all_layers(copies):
        if hasattr(layer, "use_cudnn"):
            layer.use_cudnn = False
        if _is_channels_first(layer) and type(layer).call in _CONVOLUTION_CALLS:
            layer.call = MethodType(_convolve_channels_last, layer)
    return copies


def on_the_cpu(graph: Graph) -> contextlib.AbstractContextManager[Any]:
    """A scope that computes on the CPU, unless the graph has channels-first code that `in_cpu_form` cannot reach."""
    import tensorflow as tf

    for op in (*_all_layers(graph), *(node.op for node in graph.nodes)):
        is_stock_layer = isinstance(op, keras.Layer) and is_from("keras", type(op).call)
        if _is_channels_first(op) and not is_stock_layer:
            return contextlib.nullcontext()
    return tf.device("CPU")


def on_this_device(graph: Graph) -> Graph:
    """The graph with its variables on the current device. XLA cannot read those of another."""
    import tensorflow as tf

    if len(tf.config.list_logical_devices()) == 1:
        return graph
    copier = Copier()
    return graph.with_ops(lambda node: copier(node.op))


def _all_layers(graph: Graph) -> list[Any]:
    return [layer for node in graph.layers() for layer in sublayers(node.op)]


def _is_channels_first(op: Any) -> bool:
    return getattr(op, "data_format", "") == "channels_first"


def _convolve_channels_last(layer: keras.Layer, inputs: Any) -> Any:
    """The layer's own `call`, between two transposes. The activation comes after them, as it may work along an axis."""
    channels_last = object.__new__(type(layer))
    vars(channels_last).update(vars(layer), data_format="channels_last", activation=None)
    rank = len(inputs.shape)
    inputs = ops.transpose(inputs, (0, *range(2, rank), 1))
    outputs = type(layer).call(channels_last, inputs)
    outputs = ops.transpose(outputs, (0, rank - 1, *range(1, rank - 1)))
    return layer.activation(outputs) if layer.activation else outputs
