"""What the guard finds."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from qat_plugin.errors import QATWarning, warn
from qat_plugin.planning.schemes import Rule

_OPENING = "Quantization damages the model"


@dataclass(frozen=True)
class Damage:
    # Such as "the output 'scores' is 98% off".
    symptom: str
    cause: str
    remedy: str
    # Those of the remedy, if they are all of it.
    rules: tuple[Rule, ...] = ()
    # Whether the cause is a range that was set on other data.
    misfit: bool = False

    def __str__(self) -> str:
        return f"{_OPENING}: against the float model, {self.symptom}. {self.cause} {self.remedy}"


def warn_of(damage: Damage | str | None) -> None:
    if damage:
        warn(str(damage))


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """For steps whose model is thrown away, or whose damage a report is about to tell."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _OPENING, QATWarning)
        yield
