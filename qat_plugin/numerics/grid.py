"""The one definition of a quantization grid that training and export share."""

from dataclasses import dataclass
from typing import Any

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

    def step_for(self, limit: Any) -> Any:
        """The step of activations that reach up to `limit`."""
        return limit * (_OFF_LATTICE / self.high)

    def covering(self, lowest: Any, highest: Any) -> tuple[Any, Any]:
        """The step and the unrounded zero point of an asymmetric grid, for `lowest <= 0 <= highest`."""
        return self.step_for(highest - lowest), self.high * -lowest / (highest - lowest)

    def __str__(self) -> str:
        return f"{self.low}..{self.high}"
