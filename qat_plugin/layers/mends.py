"""What calibration changed in a layer to mend damage, and what it could not mend.

A mend changes no variable. So a model takes the mends of any weights file that was saved under its settings.
"""

import enum
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from qat_plugin.layers.plans import decoded, encoded

# Keys of a layer's record. `RULED` marks a layer whose format is set by a rule of the user's.
RULED, SMOOTHED, VERDICT, MEND, IDLE = "ruled", "smoothed", "verdict", "mend", "idle"
# A weights file has these in one entry.
_FINDINGS, _FOUND_BY_CALIBRATION = "findings", (SMOOTHED, VERDICT, MEND)


class Change(enum.Enum):
    FULL_RANGE = "a range that clips nothing"
    PER_CHANNEL = "a scale per channel"
    WIDE = "16 bits"
    FLOAT = "float"


class Mend(NamedTuple):
    change: Change
    cause: str
    cost: str

    def __str__(self) -> str:
        return f"mended with {self.change.value}: {self.cause}; {self.cost}"


def tally(mends: Iterable[Mend]) -> str:
    """Such as "float for 2 tensors, 16 bits for 1 tensor"."""
    counts = Counter(mend.change.value for mend in mends)
    return ", ".join(f"{change} for {count} tensor{'s' if count > 1 else ''}" for change, count in counts.items())


class Mendable:
    """Mixin for layers."""

    record: Mapping[str, Any]
    note: Callable[..., None]

    @property
    def mend(self) -> Mend | None:
        entry = self.record.get(MEND)
        return Mend(Change[entry["change"]], entry["cause"], entry["cost"]) if entry else None

    def set_mend(self, mend: Mend | None) -> None:
        self.note(**{MEND: mend and {"change": mend.change.name, "cause": mend.cause, "cost": mend.cost}})

    def is_mended_with(self, change: Change) -> bool:
        return MEND in self.record and self.record[MEND]["change"] == change.name

    def take_findings(self, record: Mapping[str, Any]) -> None:
        """Replace what calibration found here with what it found in the layer that has `record`."""
        self.note(**{key: record.get(key) for key in _FOUND_BY_CALIBRATION})

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)  # type: ignore[misc]
        if findings := {key: dict(self.record[key]) for key in _FOUND_BY_CALIBRATION if key in self.record}:
            store[_FINDINGS] = encoded([findings])

    def load_own_variables(self, store: Any) -> None:
        entries = {key: store[key] for key in list(store.keys())}
        (findings,) = decoded(entries.pop(_FINDINGS)) if _FINDINGS in entries else [{}]
        self.take_findings(findings)
        super().load_own_variables(entries)  # type: ignore[misc]


def is_ruled(layer: Any) -> bool:
    return RULED in layer.record
