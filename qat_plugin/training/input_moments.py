"""The second moments of the vectors that a layer multiplies its kernel with."""

import math
from typing import Any

import numpy as np
from keras import layers

from qat_plugin.frontend.graph import Node
from qat_plugin.frontend.importing import op_of
from qat_plugin.ir.ops import Conv, Einsum, MatMul
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.numerics.blocks import summed_axes
from qat_plugin.numerics.padding import same_padding

_CONVOLUTIONS = layers.Conv1D | layers.Conv2D | layers.Conv3D | layers.DepthwiseConv1D | layers.DepthwiseConv2D
# The moments grow with the square of this, and the work on them with its cube.
_MAX_INPUTS = 4608
_ROWS = 16384
_LEAST_ROWS_PER_BATCH = 128
_IMAGES_PER_BATCH = 16


def has_moments(node: Node) -> bool:
    op, wrapper = op_of(node), node.op
    known = isinstance(op, Conv | MatMul)
    if isinstance(op, Einsum):
        given, kernel, _ = op.axes
        summed = "".join(kernel[axis] for axis in summed_axes(len(kernel), wrapper.channel_axes))
        known = bool(summed) and given.endswith(summed) and not op.stacked_axes
    return known and _size(wrapper) <= _MAX_INPUTS


def _size(wrapper: QuantizedLayer) -> int:
    return math.prod(wrapper.kernel.shape[axis] for axis in summed_axes(wrapper.kernel.ndim, wrapper.channel_axes))


def worth_reading(node: Node, inputs: Any) -> Any:
    """A few images hold more vectors than are needed."""
    return inputs[:_IMAGES_PER_BATCH] if len(inputs.shape) > 3 and not isinstance(op_of(node), Einsum) else inputs


class InputMoments:
    def __init__(self, wrapper: QuantizedLayer, batches: int | None) -> None:
        self._wrapper = wrapper
        self._count = max(_ROWS // (batches or 32), _LEAST_ROWS_PER_BATCH)
        self._random = np.random.default_rng(0)
        self.sums: Any = 0.0
        self.rows = 0

    def add(self, inputs: np.ndarray) -> None:
        if isinstance(self._wrapper.layer, _CONVOLUTIONS):
            vectors = self._patches(inputs)
        else:
            vectors = inputs.reshape(1, -1, _size(self._wrapper))
            vectors = vectors[:, self._pick(vectors.shape[1])]
        self.sums += vectors.transpose(0, 2, 1) @ vectors
        self.rows += vectors.shape[1]

    def _pick(self, total: int) -> np.ndarray:
        return self._random.choice(total, min(total, self._count), replace=False)

    def _patches(self, inputs: np.ndarray) -> np.ndarray:
        """(groups, rows, inputs), in the kernel's order."""
        layer = self._wrapper.layer
        x = np.moveaxis(inputs, 1, -1) if layer.data_format == "channels_first" else inputs
        spans = [(size - 1) * rate + 1 for size, rate in zip(layer.kernel_size, layer.dilation_rate, strict=True)]
        if layer.padding == "same":
            widths = same_padding(x.shape[1:-1], layer.kernel_size, layer.strides, layer.dilation_rate)
            x = np.pad(x, [(0, 0), *widths, (0, 0)])
        elif layer.padding == "causal":
            x = np.pad(x, [(0, 0), (spans[0] - 1, 0), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(1, x.ndim - 1)))
        every = [slice(None, None, step) for step in (1, *layer.strides, 1, *layer.dilation_rate)]
        windows = windows[tuple(every)]
        places = windows.shape[: x.ndim - 1]
        patches = windows[np.unravel_index(self._pick(math.prod(places)), places)]
        taps = math.prod(layer.kernel_size)
        grouped = patches.reshape(len(patches), -1, _size(self._wrapper) // taps, taps)
        return grouped.transpose(1, 0, 3, 2).reshape(grouped.shape[1], len(patches), -1)
