"""The one definition of a quantization grid that training and export share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# The runtimes compute on codes of this width, and narrower ones ride inside them.
BYTE_BITS = 8
# And, more slowly, on codes of this one.
WORD_BITS = 16
# A zero range gives NaN under XLA and is refused by TensorRT.
MIN_STEP = 1e-20
# Pixels lie on a lattice of their own. On a round range such as ±1 many of them would sit exactly between two
# codes, where FakeQuant rounds up and the runtimes round to even.
_OFF_LATTICE = 1.00053
# From this width on, clipping would be most of the error. So one bit goes to values beyond those that were seen.
_BITS_TO_SPARE = 12


@dataclass(frozen=True)
class Grid:
    """The integer codes `low..high`. A value is its code, less a zero point if `asymmetric`, times a step."""

    bits: int
    narrow: bool = False
    unsigned: bool = False
    asymmetric: bool = False

    @property
    def low(self) -> int:
        return 0 if self.unsigned else -(2 ** (self.bits - 1)) + self.narrow

    @property
    def high(self) -> int:
        return 2 ** (self.bits - 1 + self.unsigned) - 1

    @property
    def is_coarse(self) -> bool:
        """Whether rounding costs more than clipping a few values. Such a grid's step is learned."""
        return self.bits < BYTE_BITS

    @property
    def is_wide(self) -> bool:
        """Whether a code needs two bytes."""
        return self.bits > BYTE_BITS

    @property
    def steps_in_a_byte_step(self) -> int:
        """How many of its steps make one of 8 bits on the same range, and at least one."""
        return 2 ** max(self.bits - BYTE_BITS, 0)

    @property
    def packs(self) -> bool:
        """Whether two codes fit in a byte."""
        return 2 * self.bits <= BYTE_BITS

    def step_for(self, limit: Any) -> Any:
        """The step of activations that reach up to `limit`."""
        return limit * (_OFF_LATTICE / self.high) * (2 if self.bits >= _BITS_TO_SPARE else 1)

    def covering(self, lowest: Any, highest: Any) -> tuple[Any, Any]:
        """The step and the unrounded zero point of an asymmetric grid, for `lowest <= 0 <= highest`."""
        return self.step_for(highest - lowest), self.high * -lowest / (highest - lowest)

    def __str__(self) -> str:
        return f"{self.low}..{self.high}"


INT8, UINT8 = Grid(BYTE_BITS), Grid(BYTE_BITS, unsigned=True, asymmetric=True)
INT16, INT32 = Grid(WORD_BITS), Grid(32)


class Scale(NamedTuple):
    """What an activation's codes stand for."""

    step: float
    zero_point: int
    is_wide: bool = False

    @property
    def storage(self) -> Grid:
        """The codes that its tensors can hold in a runtime that has zero points."""
        return INT16 if self.is_wide else UINT8

    def code(self, value: Any, grid: Grid | None = None) -> Any:
        grid = grid or self.storage
        return np.clip(np.round(np.divide(value, self.step)) + self.zero_point, grid.low, grid.high)

    def widened(self) -> "Scale":
        """A wide scale that has each of this one's values."""
        return self if self.is_wide else Scale(self.step * (UINT8.high + 1) / -INT16.low, 0, True)
