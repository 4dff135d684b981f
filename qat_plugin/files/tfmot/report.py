"""What `from_tfmot` reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qat_plugin.tables import Tabular


class Change(NamedTuple):
    quantizer: str
    old_grid: str
    new_grid: str
    outcome: str


@dataclass(frozen=True, repr=False, kw_only=True)
class TfmotReport(Tabular):
    """What became of each quantizer. A figure that was not measured is None, and `not_measured` says why."""

    changes: list[Change]
    without_range: list[str]
    notes: list[str]
    not_measured: str | None = None
    samples: int = 0
    # The L2 norm of the difference divided by that of tfmot's output, for the worst output.
    relative_error: float | None = None
    # For the first output, if it looks like class scores.
    top1_agreement: float | None = None

    def advice(self) -> list[str]:
        if not self.without_range:
            return self.notes
        return [
            f"tfmot learned no range for {len(self.without_range)} quantizer(s), such as {self.without_range[0]!r}, "
            "so the model cannot predict yet. Train it with fit(), or pass calibration_data to from_tfmot.",
            *self.notes,
        ]

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]], Sequence[str]]:
        if self.relative_error is None:
            agreement = f"not measured, as {self.not_measured}"
        else:
            top1 = "" if self.top1_agreement is None else f"top-1 {self.top1_agreement:.2%}, "
            agreement = f"{top1}output error {self.relative_error:.2%} on {self.samples:,} examples"
        notes = [f"Agreement with the tfmot model: {agreement}.", *self.advice()]
        return ["Quantizer", "In tfmot", "Now", "Change"], self.changes, notes
