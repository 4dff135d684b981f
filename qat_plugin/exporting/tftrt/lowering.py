"""Compute a frozen graph's nodes with the ops that TF-TRT converts correctly."""

import re
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from qat_plugin.exporting.einsum import einsum_as_matmul
from qat_plugin.exporting.tftrt.convolutions import convolve, convolve_transposed, dense
from qat_plugin.exporting.tftrt.kernels import IntegerKernel
from qat_plugin.exporting.tftrt.quantizers import quantize_activation
from qat_plugin.frontend.graph import Graph, Node
from qat_plugin.frontend.inference import infer
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import input_quantizer
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.planning.roles import is_stock

_DEPTHWISE = layers.DepthwiseConv1D, layers.DepthwiseConv2D
_TRANSPOSED = layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose


class Lowering:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # Read now, as a variable has no value while a function is traced.
        self._weights = {
            node.op: (*node.op.codes_and_steps(), _bias(node.op.layer))
            for node in graph.nodes
            if isinstance(node.op, KernelWrapper)
        }
        # The name of the tensor that each activation quantizer gives.
        self.rounded: dict[Node, str] = {}
        # What the names of a lowered node's ops begin with.
        self.scopes: dict[Node, str] = {}

    def visit(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = node.op
        if not isinstance(op, Quantizer | KernelWrapper):
            return infer(node, args, kwargs)
        if isinstance(op, KernelWrapper) and not is_stock(op.layer):
            codes, steps, _ = self._weights[op]
            return op.call_with_kernel(tf.constant(codes * steps), *args, **kwargs)
        given = args[0] if args else kwargs["inputs"]
        with tf.name_scope(re.sub(r"[^A-Za-z0-9.]+", "_", node.name).strip("_")) as scope:
            self.scopes[node] = scope
            x = tf.cast(given, tf.float32)
            if isinstance(op, Quantizer):
                y = quantize_activation(x, float(op.step()), op.grid)
                self.rounded[node] = y.name
            else:
                y = op.layer.activation(self._weighted(node, x))
        if op.supports_masking:
            op._set_mask_metadata(given, y, getattr(given, "_keras_mask", None))
        return y

    def _weighted(self, node: Node, x: Any) -> Any:
        layer = node.op.layer
        codes, steps, bias = self._weights[node.op]
        channels = np.prod([codes.shape[axis] for axis in node.op.channel_axes], dtype=int)
        quantizer = input_quantizer(self._graph, node)
        input_step = None if quantizer is None else float(quantizer.step())
        kernel = IntegerKernel(codes, np.broadcast_to(steps.ravel(), channels), bias, input_step)
        if isinstance(layer, layers.EinsumDense):
            return _einsum_dense(layer.equation, x, kernel)
        if isinstance(layer, layers.Dense):
            return dense(x, kernel)
        if layer.data_format == "channels_last":
            return _convolution(layer, x, kernel)
        # A CPU has no channels-first kernels. In 2D these transposes cancel against those of the engine's layout.
        last = x.shape.rank - 1
        x = kernel.requantized(x) if last == 3 else x
        y = _convolution(layer, tf.transpose(x, [0, *range(2, last + 1), 1]), kernel)
        return tf.transpose(y, [0, last, *range(1, last)])


def _bias(layer: keras.Layer) -> np.ndarray | None:
    return layer.bias.numpy() if is_stock(layer) and layer.bias is not None else None


def _convolution(layer: keras.Layer, x: Any, kernel: IntegerKernel) -> Any:
    geometry = layer.strides, layer.dilation_rate, layer.padding
    if isinstance(layer, _TRANSPOSED):
        *spatial, channels = x.shape[1:]
        if layer.data_format == "channels_last":
            sizes = layer.compute_output_shape((1, *spatial, channels))[1:-1]
        else:
            sizes = layer.compute_output_shape((1, channels, *spatial))[2:]
        return convolve_transposed(x, kernel.on(kernel.codes.swapaxes(-1, -2)), *geometry, sizes)
    if isinstance(layer, _DEPTHWISE):
        kernel = kernel.on(kernel.codes.reshape(*kernel.codes.shape[:-2], 1, -1))
    return convolve(x, kernel, *geometry)


def _einsum_dense(equation: str, x: Any, kernel: IntegerKernel) -> Any:
    given, own, result = equation.replace("->", ",").split(",")
    # The order in which `einsum_as_matmul` lays the kernel out: shared axes, summed axes, output channels.
    order = sorted(range(len(own)), key=lambda i: 1 if own[i] not in result else 0 if own[i] in given else 2)

    def matmul(rows: Any, matrix: Any) -> Any:
        codes = kernel.codes.transpose(order).reshape(matrix.shape)
        # The bias may vary along other axes than the channels, so it is added to the whole result.
        plain = IntegerKernel(codes, kernel.steps, None, kernel.input_step)
        if codes.ndim == 2:
            return dense(rows, plain)
        return tf.stack([dense(rows[index], plain.on(block)) for index, block in enumerate(codes)])

    y = einsum_as_matmul(equation, x, tf.zeros(kernel.codes.shape), matmul)
    return y if kernel.bias is None else y + kernel.bias
