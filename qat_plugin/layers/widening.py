"""A layer or quantizer that got more bits than its scheme's, and the checkpoints from before it did."""

import dataclasses
import warnings
from typing import Any

from qat_plugin.errors import QATError, QATWarning
from qat_plugin.numerics.grid import Grid

_MARK = "widened"


class Widenable:
    """Mixin for layers with a `grid`. A widened layer has the variables that it would have on `widened_from`.

    A weights file holds no configs, so it is marked: a step means nothing without its grid.
    """

    name: str
    grid: Grid
    widened_from: Grid | None = None

    def remember_narrow_grid(self, grid: Grid | dict[str, Any] | None) -> None:
        self.widened_from = Grid(**grid) if isinstance(grid, dict) else grid

    def get_config(self) -> dict[str, Any]:
        narrow = self.widened_from and dataclasses.asdict(self.widened_from)
        return {**super().get_config(), "widened_from": narrow}  # type: ignore[misc]

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)  # type: ignore[misc]
        if self.widened_from:
            store[_MARK] = self.grid.bits

    def load_own_variables(self, store: Any) -> None:
        keys = list(store.keys())
        if _MARK in keys and (bits := int(store[_MARK][()])) != self.grid.bits:
            raise QATError(
                f"The file has {self.name!r} at {bits} bits, and this model at {self.grid.bits}. "
                "Quantize with the scheme and the rules of the model that was saved."
            )
        super().load_own_variables({key: store[key] for key in keys if key != _MARK})  # type: ignore[misc]
        if _MARK not in keys:
            self.narrow_again()

    def narrow_again(self) -> None:
        if self.widened_from:
            self.grid, self.widened_from = self.widened_from, None
            warnings.warn(
                f"The file has {self.grid.bits} bits in its first and last layers or its residual skips, so this model "
                "now has too. If it has run before, compile it again. A Scheme without first_last_bits and "
                "residual_bits gives that model from the start.",
                QATWarning,
                stacklevel=1,
            )
