"""Number formats, and arrays that are stored in one.

A format is a type and a block shape. The type says which codes there are, and the block shape which values share a
step: a whole tensor, a channel, or a block of a channel's weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qat_plugin.numerics.qtype import Grid


@dataclass(frozen=True)
class NumberFormat:
    type: Grid
    # For each axis, how many neighbours share a step; None is all of them. Empty if the whole array has one step.
    block: tuple[int | None, ...] = ()
    # If given, each channel is cut into blocks of so many weights, in their order.
    block_size: int | None = None

    @classmethod
    def per_channel(
        cls, grid: Grid, rank: int, channel_axes: Sequence[int], block_size: int | None = None
    ) -> "NumberFormat":
        channels = {axis % rank for axis in channel_axes}
        return cls(grid, tuple(1 if axis in channels else None for axis in range(rank)), block_size)

    def step_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the steps for an array of this shape."""
        return tuple(-(-size // (block or size)) for size, block in zip(shape, self.block, strict=False))


@dataclass(frozen=True, eq=False)
class QuantizedArray:
    # For FP8 and FP4, these are held as float32.
    codes: np.ndarray
    # In the format's `step_shape`. With blocks, each weight has its block's step here.
    steps: np.ndarray
    format: NumberFormat

    @classmethod
    def along_last_axis(cls, codes: np.ndarray, steps: np.ndarray, grid: Grid) -> "QuantizedArray":
        """`steps` has one entry for each index of the last axis, or is a scalar."""
        own = NumberFormat.per_channel(grid, codes.ndim, [-1]) if steps.ndim else NumberFormat(grid)
        return cls(codes, steps.reshape(own.step_shape(codes.shape)), own)

    @property
    def grid(self) -> Grid:
        return self.format.type

    def values(self, dtype: type = np.float32) -> np.ndarray:
        return self.codes.astype(dtype) * self.steps

    def channel_steps(self) -> np.ndarray:
        """One step for each index of the last axis. The steps must not vary along any other."""
        return np.broadcast_to(self.steps.ravel(), self.codes.shape[-1])

    def with_steps(self, steps: np.ndarray) -> "QuantizedArray":
        """The nearest values on other steps of the same shape."""
        codes = self.grid.nearest(self.codes * (self.steps / steps.astype(np.float64)))
        return replace(self, codes=codes.astype(self.codes.dtype), steps=steps)


# In float32, or as codes.
Weights = np.ndarray | QuantizedArray


def rearranged(weights: Weights, move: Callable[[np.ndarray], np.ndarray]) -> Weights:
    """`move` must put the channels on the last axis, in their order. It may repeat them there."""
    if isinstance(weights, np.ndarray):
        return move(weights)
    codes = move(weights.codes)
    steps = weights.steps
    if size := weights.format.block_size:
        return QuantizedArray(codes, move(steps), NumberFormat.per_channel(weights.grid, codes.ndim, [-1], size))
    return QuantizedArray.along_last_axis(
        codes, np.resize(steps, codes.shape[-1]) if steps.ndim else steps, weights.grid
    )


def spread(values: np.ndarray, shape: Sequence[int], channel_axes: Sequence[int]) -> np.ndarray:
    """One value per channel (or one in all), shaped to broadcast against a kernel."""
    if values.ndim == 0:
        return values
    channels = {axis % len(shape) for axis in channel_axes}
    return values.reshape([size if axis in channels else 1 for axis, size in enumerate(shape)])


def bit_patterns(codes: np.ndarray, grid: Grid) -> np.ndarray:
    """The bit patterns of FP8 or FP4 codes, one byte each."""
    size = np.abs(codes)
    spacing = grid.spacing(size)
    # Each doubling of the spacing is one more in the exponent, which lies above the mantissa's bits.
    passed = (np.frexp(spacing / grid.finest_spacing)[1] - 1) << grid.mantissa_bits
    sign = np.signbit(codes) * 2 ** (grid.bits - 1)
    return (passed + size / spacing + sign).astype(np.uint8)


def packed(codes: np.ndarray) -> bytes:
    """Two 4-bit codes a byte, the first in the low half, as both LiteRT and ONNX have them."""
    padding = np.zeros(codes.size % 2, codes.dtype)
    halves = np.append(codes.ravel(), padding).view(np.uint8) & 0x0F
    return (halves[0::2] | halves[1::2] << 4).tobytes()
