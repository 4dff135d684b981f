"""The one definition of a quantization grid that training and export share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# The runtimes compute on codes of this width, and narrower ones ride inside them.
BYTE_BITS = 8
# A zero range gives NaN under XLA and is refused by TensorRT.
MIN_STEP = 1e-20
# Pixels lie on a lattice of their own. On a round range such as ±1 many of them would sit exactly between two
# codes, where FakeQuant rounds up and the runtimes round to even.
_OFF_LATTICE = 1.00053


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
    def packs(self) -> bool:
        """Whether two codes fit in a byte."""
        return 2 * self.bits <= BYTE_BITS

    def step_for(self, limit: Any) -> Any:
        """The step of activations that reach up to `limit`."""
        return limit * (_OFF_LATTICE / self.high)

    def covering(self, lowest: Any, highest: Any) -> tuple[Any, Any]:
        """The step and the unrounded zero point of an asymmetric grid, for `lowest <= 0 <= highest`."""
        return self.step_for(highest - lowest), self.high * -lowest / (highest - lowest)

    def __str__(self) -> str:
        return f"{self.low}..{self.high}"


class Scale(NamedTuple):
    """What an activation's codes stand for."""

    step: float
    zero_point: int

    def code(self, value: Any, grid: Grid) -> Any:
        return np.clip(np.round(np.divide(value, self.step)) + self.zero_point, grid.low, grid.high)


INT8, UINT8, INT32 = Grid(BYTE_BITS), Grid(BYTE_BITS, unsigned=True, asymmetric=True), Grid(32)
