"""The one definition of a quantized type, and of its scale and zero point, that training and export share."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

# The runtimes compute on integers of this width, and store narrower ones in it.
BYTE_BITS = 8
# And, more slowly, on integers of this one.
WORD_BITS = 16
# The sizes of INT4 blocks that full TensorRT documents. TensorRT-RTX builds others too.
TENSORRT_BLOCKS = 64, 128
# A zero range gives NaN under XLA and is refused by TensorRT.
MIN_SCALE = 1e-20
# Widens each range a little. Pixel values are evenly spaced, so on a round range such as ±1 many would lie exactly
# between two integers, where FakeQuant rounds up and the runtimes round to even.
_OFF_LATTICE = 1.00053
# From this width on, clipping would be most of the error. So one bit goes to values beyond those that were seen.
_BITS_TO_SPARE = 12
# By width, the largest value of FP8 (E4M3) and of FP4 (E2M1).
_LARGEST_FLOATS = {8: 448, 4: 6}


@dataclass(frozen=True)
class QType:
    """The quantized values `low..high`: integers or, with `exponent_bits`, small floats.

    A real value is its quantized value, less a zero point if `asymmetric`, times a scale.
    """

    bits: int
    narrow: bool = False
    unsigned: bool = False
    asymmetric: bool = False
    exponent_bits: int = 0
    # For activations: the size of blocks on the last axis that each get a scale at run time, at most the tensor's.
    dynamic_block: int = 0
    # For weights: 8 bits less one, so that no CPU's sums of products overflow. It trains as 8 bits do.
    reduced: bool = False

    @property
    def nominal_bits(self) -> int:
        """The width that the scheme asked for."""
        return self.bits + self.reduced

    def with_reduced(self, reduced: bool) -> "QType":
        return replace(self, bits=self.nominal_bits - reduced, reduced=reduced)

    @property
    def is_float(self) -> bool:
        return self.exponent_bits > 0

    @property
    def mantissa_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits

    @property
    def finest_spacing(self) -> float:
        """The smallest distance between two quantized values."""
        if not self.is_float:
            return 1.0
        lowest_exponent = 2 - 2 ** (self.exponent_bits - 1)
        return 2.0 ** (lowest_exponent - self.mantissa_bits)

    @property
    def low(self) -> int:
        if self.is_float:
            return -self.high
        if self.unsigned:
            return 0
        return -self.high if self.narrow else -self.high - 1

    @property
    def high(self) -> int:
        if self.is_float:
            return _LARGEST_FLOATS[self.bits]
        magnitude_bits = self.bits if self.unsigned else self.bits - 1
        return 2**magnitude_bits - 1

    @property
    def has_few_bits(self) -> bool:
        return self.nominal_bits < BYTE_BITS

    @property
    def is_coarse(self) -> bool:
        """Whether rounding costs more than clipping a few values. Such a type's scale is learned."""
        return self.has_few_bits and not self.is_float

    @property
    def covers_the_peak(self) -> bool:
        """Whether it has so many levels for small values that clipping gains nothing."""
        return self.is_wide or self.is_float

    @property
    def is_wide(self) -> bool:
        """Whether a value needs two bytes."""
        return self.bits > BYTE_BITS

    @property
    def needs_every_qvalue(self) -> bool:
        """Whether narrow range would give up one integer value in eight, or more."""
        return self.bits < 4

    @property
    def levels_in_a_byte_level(self) -> int:
        """How many of its levels make one level of an 8-bit type on the same range. At least one."""
        return 2 ** max(self.bits - BYTE_BITS, 0)

    @property
    def packs(self) -> bool:
        """Whether two values fit in a byte."""
        return 2 * self.bits <= BYTE_BITS

    def spacing(self, exact: Any) -> Any:
        """The distance between the two quantized values around `exact`, which is in units of the scale."""
        if not self.is_float:
            return 1.0
        leading = np.ldexp(np.float32(0.5), np.frexp(exact)[1]) * (exact != 0)
        return np.maximum(leading * 2.0**-self.mantissa_bits, self.finest_spacing)

    def nearest(self, exact: Any) -> Any:
        """The nearest quantized values to `exact`, which is in units of the scale. A tie goes to the even one."""
        exact = np.clip(exact, self.low, self.high)
        if not self.is_float:
            return np.round(exact)
        spacing = self.spacing(exact)
        return np.round(exact / spacing) * spacing

    def scale_for(self, limit: Any) -> Any:
        """The scale of activations that reach up to `limit`."""
        headroom = 2 if self.bits >= _BITS_TO_SPARE else 1
        return limit * (_OFF_LATTICE / self.high) * headroom

    def covering(self, lowest: Any, highest: Any) -> tuple[Any, Any]:
        """The scale and the unrounded zero point of an asymmetric type, for `lowest <= 0 <= highest`."""
        return self.scale_for(highest - lowest), self.high * -lowest / (highest - lowest)

    def __str__(self) -> str:
        return f"FP{self.bits}" if self.is_float else f"{self.low}..{self.high}"


INT8 = QType(BYTE_BITS)
UINT8 = QType(BYTE_BITS, unsigned=True, asymmetric=True)
INT16 = QType(WORD_BITS)
INT32 = QType(32)
FP8 = QType(BYTE_BITS, exponent_bits=4)
FP4 = QType(4, exponent_bits=2)
# NVIDIA's format of activations: FP4 in blocks whose scales are FP8. Its kernels have blocks of the same size.
NVFP4 = QType(4, exponent_bits=2, dynamic_block=16)


# The smallest normal FP8 number. No block's scale is stored as a smaller one.
LEAST_BLOCK_QVALUE = 2.0**-6
# The largest scale times this, rounded down to a power of two, is `unit_of_scales`.
UNIT_FACTOR = 1.999999 / FP8.high


def unit_of_scales(largest: float) -> float:
    """What the FP8 values of scales up to `largest` are multiplied by. As a power of two, it adds no rounding."""
    unrounded = np.float32(max(largest, MIN_SCALE)) * np.float32(UNIT_FACTOR)
    _, exponent = np.frexp(unrounded)
    return float(np.ldexp(0.5, exponent))


class QParams(NamedTuple):
    """The scale and zero point of an activation."""

    scale: float
    zero_point: int
    is_wide: bool = False

    @property
    def storage(self) -> QType:
        """The type that its tensors are stored in by a runtime that has zero points."""
        return INT16 if self.is_wide else UINT8

    def qvalue(self, value: Any, qtype: QType | None = None) -> Any:
        qtype = qtype or self.storage
        # An overflow gives infinity, which clips like any large value.
        with np.errstate(over="ignore"):
            return np.clip(np.round(np.divide(value, self.scale)) + self.zero_point, qtype.low, qtype.high)

    def widened(self) -> "QParams":
        """The 16-bit parameters that represent each of this one's values exactly."""
        return self if self.is_wide else QParams(self.scale * (UINT8.high + 1) / -INT16.low, 0, True)
