"""The second moments of the vectors that a layer multiplies its kernel with."""

import math
from collections.abc import Callable

import numpy as np
from keras import layers, ops

from qat_plugin.ir.ops import Conv, Einsum, MatMul
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.numerics.adaptive_rounding import Moments, in_groups
from qat_plugin.numerics.blocks import summed_axes
from qat_plugin.numerics.channels import as_columns
from qat_plugin.numerics.padding import same_padding
from qat_plugin.tracing.graph import Node
from qat_plugin.tracing.importing import op_of

_CONVOLUTIONS = layers.Conv1D | layers.Conv2D | layers.Conv3D | layers.DepthwiseConv1D | layers.DepthwiseConv2D
# The moments grow with the square of this, and the work on them with its cube.
_MAX_INPUTS = 4608
_ROWS = 16384
_LEAST_ROWS_PER_BATCH = 128

# Given the number of vectors, returns the indices of those to use.
_Pick = Callable[[int], np.ndarray]


def has_moments(node: Node) -> bool:
    op = op_of(node)
    wrapper = node.op
    known = isinstance(op, Conv | MatMul)
    if isinstance(op, Einsum):
        given, kernel, _ = op.axes
        summed = "".join(kernel[axis] for axis in summed_axes(len(kernel), wrapper.channel_axes))
        known = bool(summed) and given.endswith(summed) and not op.stacked_axes
    return known and _size(wrapper) <= _MAX_INPUTS


def _size(wrapper: QuantizedLayer) -> int:
    return math.prod(wrapper.kernel.shape[axis] for axis in summed_axes(wrapper.kernel.ndim, wrapper.channel_axes))


class InputMoments:
    """Gathers `sums` from about the same number of vectors of each batch."""

    def __init__(self, wrapper: QuantizedLayer) -> None:
        self._wrapper = wrapper
        self._random = np.random.default_rng(0)
        self.sums = Moments()

    def add(self, inputs: np.ndarray, batches: int, exact: np.ndarray | None = None) -> None:
        """`exact` is what the float model has in place of `inputs`."""
        seed = self._random.integers(2**31)
        count = max(_ROWS // batches, _LEAST_ROWS_PER_BATCH)

        def pick(total: int) -> np.ndarray:
            return np.random.default_rng(seed).choice(total, min(total, count), replace=False)

        vectors = self._vectors(inputs, pick)
        transposed = vectors.transpose(0, 2, 1)
        self.sums.squares += transposed @ vectors
        self.sums.rows += vectors.shape[1]
        if exact is not None:
            lost = self._vectors(exact, pick) - vectors
            columns = ops.convert_to_numpy(as_columns(self._wrapper.exact_kernel(), self._wrapper.channel_axes))
            kernel = in_groups(columns, len(vectors))
            # Multiply in the cheaper order.
            is_wide = kernel.shape[2] > kernel.shape[1]
            shortfall = (transposed @ lost) @ kernel if is_wide else transposed @ (lost @ kernel)
            self.sums.shortfall = shortfall if self.sums.shortfall is None else self.sums.shortfall + shortfall

    def _vectors(self, inputs: np.ndarray, pick: _Pick) -> np.ndarray:
        """(groups, rows, inputs), in the kernel's order."""
        if isinstance(self._wrapper.layer, _CONVOLUTIONS):
            return self._patches(inputs, pick)
        vectors = inputs.reshape(1, -1, _size(self._wrapper))
        return vectors[:, pick(vectors.shape[1])]

    def _patches(self, inputs: np.ndarray, pick: _Pick) -> np.ndarray:
        layer = self._wrapper.layer
        x = np.moveaxis(inputs, 1, -1) if layer.data_format == "channels_first" else inputs
        spans = [(size - 1) * rate + 1 for size, rate in zip(layer.kernel_size, layer.dilation_rate, strict=True)]
        if layer.padding == "same":
            widths = same_padding(x.shape[1:-1], layer.kernel_size, layer.strides, layer.dilation_rate)
            x = np.pad(x, [(0, 0), *widths, (0, 0)])
        elif layer.padding == "causal":
            x = np.pad(x, [(0, 0), (spans[0] - 1, 0), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(1, x.ndim - 1)))
        every = [slice(None, None, stride) for stride in (1, *layer.strides, 1, *layer.dilation_rate)]
        windows = windows[tuple(every)]
        places = windows.shape[: x.ndim - 1]
        patches = windows[np.unravel_index(pick(math.prod(places)), places)]
        taps = math.prod(layer.kernel_size)
        grouped = patches.reshape(len(patches), -1, _size(self._wrapper) // taps, taps)
        return np.ascontiguousarray(grouped.transpose(1, 0, 3, 2)).reshape(grouped.shape[1], len(patches), -1)
