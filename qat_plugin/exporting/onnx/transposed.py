"""ONNX Runtime has no integer ConvTranspose, so a transposed convolution becomes an ordinary one on the same codes.

The new kernel has a set of output channels for each position within a stride, and these are then interleaved.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from keras import layers

from qat_plugin.frontend.graph import Graph, Node, Tensor
from qat_plugin.layers.lookup import integer_nodes
from qat_plugin.layers.wrapper import FrozenLayer
from qat_plugin.planning.forms import stock_name


def without_transposed(graph: Graph) -> Graph:
    transposed = {node for node in integer_nodes(graph) if stock_name(node.op.layer).endswith("DTranspose")}
    return graph.with_nodes([part for node in graph.nodes for part in (_parts(node) if node in transposed else [node])])


def _parts(node: Node) -> list[Node]:
    layer = node.op.layer
    rank, strides = layer.rank, layer.strides
    taps = [math.ceil(size / stride) for size, stride in zip(layer.kernel_size, strides, strict=True)]
    # One more at the end, for `output_padding`.
    widths = [
        ((n - 1) * gap, (n - 1) * gap + bool(layer.output_padding))
        for n, gap in zip(taps, layer.dilation_rate, strict=True)
    ]
    options = {"data_format": "channels_last", "dtype": "float32"}
    padding = getattr(layers, f"ZeroPadding{rank}D")(widths[0] if rank == 1 else widths, **options)
    first, nodes = layer.data_format == "channels_first", []

    def call(suffix: str, op: Any, *inputs: Tensor) -> Tensor:
        nodes.append(Node(node.name + suffix, op, inputs, {}, [Tensor((None,) * (rank + 2))]))
        return nodes[-1].outputs[0]

    x = node.inputs[0]
    if first:
        x = call(".channels_last", layers.Permute((*range(2, rank + 2), 1), dtype="float32"), x)
    y = call("", _convolution(node.op, taps), call(".pad", padding, x))
    y = call(".interleave", partial(_interleave, layer, taps, [after for _, after in widths]), y, x)
    if first:
        call(".channels_first", layers.Permute((rank + 1, *range(1, rank + 1)), dtype="float32"), y)
    return [*nodes[:-1], replace(nodes[-1], outputs=node.outputs)]


def _convolution(wrapper: FrozenLayer, taps: list[int]) -> FrozenLayer:
    layer = wrapper.layer
    kernel, *bias = layer.get_weights()
    rank, phases, depth = layer.rank, math.prod(layer.strides), kernel.shape[-1]
    split = [size for both in zip(taps, layer.strides, strict=True) for size in both]
    missing = [(0, n * stride - size) for n, stride, size in zip(taps, layer.strides, layer.kernel_size, strict=True)]
    kernel = np.pad(kernel, [*missing, (0, 0), (0, 0)]).reshape(*split, layer.filters, depth)
    kernel = kernel.transpose(*range(0, 2 * rank, 2), 2 * rank + 1, *range(1, 2 * rank, 2), 2 * rank)
    kernel = np.flip(kernel, tuple(range(rank))).reshape(*taps, depth, phases * layer.filters)
    conv = getattr(layers, f"Conv{rank}D")(
        kernel.shape[-1],
        taps,
        dilation_rate=layer.dilation_rate,
        use_bias=layer.use_bias,
        data_format="channels_last",
        name=layer.name,
        dtype="float32",
    )
    conv.build((None,) * (rank + 1) + (depth,))
    conv.set_weights([kernel, *(np.tile(values, phases) for values in bias)])
    steps = np.tile(np.broadcast_to(wrapper.steps(None), layer.filters), phases)
    return FrozenLayer(conv, "kernel", (-1,), wrapper.grid, steps=steps)


def _interleave(layer: Any, taps: list[int], growth: list[int], x: Any, given: Any) -> Any:
    """The sizes come from the layer's input, `given`: a Shape op on `x` would keep the convolution in float."""
    rank, strides = layer.rank, layer.strides
    sizes = [(given.shape[axis] or tf.shape(given)[axis]) + more for axis, more in enumerate(growth, 1)]
    order = [axis for both in zip(range(1, rank + 1), range(rank + 1, 2 * rank + 1), strict=True) for axis in both]
    x = tf.transpose(tf.reshape(x, [-1, *sizes, *strides, layer.filters]), [0, *order, 2 * rank + 1])
    x = tf.reshape(x, [-1, *(size * stride for size, stride in zip(sizes, strides, strict=True)), layer.filters])
    return x[(slice(None), *_crops(layer, taps))]


def _crops(layer: Any, taps: list[int]) -> list[slice]:
    """What is cut from each end does not depend on the input's size, so any size tells."""
    size, crops = 64, []
    shape = layer.compute_output_shape((1, *[size] * (layer.rank + 1)))
    lengths = shape[2:] if layer.data_format == "channels_first" else shape[1:-1]
    for length, n, width, stride, gap in zip(
        lengths, taps, layer.kernel_size, layer.strides, layer.dilation_rate, strict=True
    ):
        reach = (size - 1) * stride + (width - 1) * gap + 1
        start = max(reach - length, 0) // 2 if layer.padding == "same" else 0
        computed = (size + (n - 1) * gap + bool(layer.output_padding)) * stride
        crops.append(slice(start, start + length - computed or None))
    return crops
