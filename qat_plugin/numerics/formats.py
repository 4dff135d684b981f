"""Number formats, and arrays that are stored in one.

A format is a type and a block shape. The type says which quantized values there are. The block shape says which
values share a scale: a whole tensor, a channel, or a block of a channel's weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qat_plugin.numerics.qtype import QType


@dataclass(frozen=True)
class NumberFormat:
    type: QType
    # For each axis, how many neighbours share a scale; None is all of them. Empty if the whole array has one scale.
    block: tuple[int | None, ...] = ()
    # If given, each channel is cut into blocks of so many weights, in their order.
    block_size: int | None = None

    @classmethod
    def per_channel(
        cls, qtype: QType, rank: int, channel_axes: Sequence[int], block_size: int | None = None
    ) -> "NumberFormat":
        channels = {axis % rank for axis in channel_axes}
        return cls(qtype, tuple(1 if axis in channels else None for axis in range(rank)), block_size)

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the scales for an array of this shape."""
        return tuple(-(-size // (block or size)) for size, block in zip(shape, self.block, strict=False))


@dataclass(frozen=True, eq=False)
class QuantizedArray:
    # For FP8 and FP4, these are held as float32.
    qvalues: np.ndarray
    # In the format's `scale_shape`. With blocks, one axis is shorter than the values', and each scale stands for a run.
    scales: np.ndarray
    format: NumberFormat

    @classmethod
    def along_last_axis(cls, qvalues: np.ndarray, scales: np.ndarray, qtype: QType) -> "QuantizedArray":
        """`scales` has one entry for each index of the last axis, or is a scalar."""
        own = NumberFormat.per_channel(qtype, qvalues.ndim, [-1]) if scales.ndim else NumberFormat(qtype)
        return cls(qvalues, scales.reshape(own.scale_shape(qvalues.shape)), own)

    @property
    def qtype(self) -> QType:
        return self.format.type

    def values(self, dtype: type = np.float32) -> np.ndarray:
        return self.qvalues.astype(dtype) * self.broadcasting_scales()

    def broadcasting_scales(self) -> np.ndarray:
        scales = self.scales
        if self.format.block_size:
            axis = int(np.argmax(np.not_equal(scales.shape, self.qvalues.shape)))
            return np.repeat(scales, self.qvalues.shape[axis] // scales.shape[axis], axis)
        return scales

    def channel_scales(self) -> np.ndarray:
        """One scale for each index of the last axis. The scales must not vary along any other."""
        return np.broadcast_to(self.scales.ravel(), self.qvalues.shape[-1])

    def with_scales(self, scales: np.ndarray) -> "QuantizedArray":
        """The array quantized again with other scales of the same shape."""
        qvalues = self.qtype.nearest(self.qvalues * (self.scales / scales.astype(np.float64)))
        return replace(self, qvalues=qvalues.astype(self.qvalues.dtype), scales=scales)


# In float32, or quantized.
Weights = np.ndarray | QuantizedArray


def rearranged(weights: Weights, move: Callable[[np.ndarray], np.ndarray]) -> Weights:
    """`move` must put the channels on the last axis, in their order. It may repeat them there."""
    if isinstance(weights, np.ndarray):
        return move(weights)
    qvalues = move(weights.qvalues)
    scales = weights.scales
    if size := weights.format.block_size:
        scales = move(weights.broadcasting_scales())[::size].copy()
        return QuantizedArray(qvalues, scales, NumberFormat.per_channel(weights.qtype, qvalues.ndim, [-1], size))
    if scales.ndim:
        scales = np.resize(scales, qvalues.shape[-1])
    return QuantizedArray.along_last_axis(qvalues, scales, weights.qtype)


def spread(values: np.ndarray, shape: Sequence[int], channel_axes: Sequence[int]) -> np.ndarray:
    """One value per channel (or one in all), shaped to broadcast against a kernel."""
    if values.ndim == 0:
        return values
    channels = {axis % len(shape) for axis in channel_axes}
    return values.reshape([size if axis in channels else 1 for axis, size in enumerate(shape)])


def bit_patterns(qvalues: np.ndarray, qtype: QType) -> np.ndarray:
    """The bit patterns of FP8 or FP4 values, one byte each."""
    size = np.abs(qvalues)
    spacing = qtype.spacing(size)
    # Each doubling of the spacing is one more in the exponent, which lies above the mantissa's bits.
    passed = (np.frexp(spacing / qtype.finest_spacing)[1] - 1) << qtype.mantissa_bits
    sign = np.signbit(qvalues) * 2 ** (qtype.bits - 1)
    return (passed + size / spacing + sign).astype(np.uint8)


def packed(qvalues: np.ndarray) -> bytes:
    """Two 4-bit values a byte, the first in the low half, as both LiteRT and ONNX have them."""
    padding = np.zeros(qvalues.size % 2, qvalues.dtype)
    halves = np.append(qvalues.ravel(), padding).view(np.uint8) & 0x0F
    return (halves[0::2] | halves[1::2] << 4).tobytes()
