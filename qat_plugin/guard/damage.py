"""What the guard finds."""

import contextlib
from dataclasses import dataclass, field

from qat_plugin.errors import QATError, held_warnings, warn
from qat_plugin.guard.remedies import Changes
from qat_plugin.guard.simulation import rounder_nodes
from qat_plugin.layers.mends import VERDICT
from qat_plugin.tracing.graph import Graph

_OPENING = "Quantization damages the model"


class DamageError(QATError):
    """`export` refuses a damaged model."""


@dataclass(frozen=True)
class Damage:
    # Such as "the output 'scores' is 98% off".
    symptom: str
    cause: str
    remedy: str
    # The remedy as rules, if rules alone fix the damage.
    changes: Changes = field(default_factory=dict)
    # Whether the cause is a range that was set on other data.
    needs_calibration: bool = False

    def __str__(self) -> str:
        return f"{_OPENING}: against the float model, {self.symptom}. {self.cause} {self.remedy}"


def has_failed_to_mend(graph: Graph) -> bool:
    """Whether the last calibration left damage."""
    return any(VERDICT in node.op.record for node in rounder_nodes(graph))


def warn_of(damage: Damage | str | None) -> None:
    if damage:
        warn(str(damage))


def hold_damage_warnings() -> contextlib.AbstractContextManager[list[str]]:
    """Silence the damage warning, where the model is thrown away or a report is about to show the damage."""
    return held_warnings(_OPENING)
