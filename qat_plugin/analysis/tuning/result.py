"""What `tune` gives."""

from collections.abc import Sequence
from dataclasses import dataclass

import keras
from rich.filesize import decimal

from qat_plugin.planning.schemes import Rule
from qat_plugin.tables import Tabular

# Scores such as 0.93 and 0.92 are not exactly 0.01 apart.
_ROUNDING = 1e-6


def is_within(score: float, float_score: float, max_drop: float) -> bool:
    return float_score - score <= max_drop + _ROUNDING * abs(float_score)


@dataclass(frozen=True)
class Trial:
    rules: list[Rule]
    score: float
    # The size of the weights, as `summary` counts them.
    size_bytes: int
    meets_limit: bool


@dataclass(frozen=True, repr=False)
class Tuning(Tabular):
    """`model`, `rules`, `score` and `meets_limit` are those of the chosen trial."""

    model: keras.Model
    rules: list[Rule]
    score: float
    meets_limit: bool
    float_score: float
    trials: tuple[Trial, ...]

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]], Sequence[str]]:
        rows = []
        for number, trial in enumerate(self.trials, 1):
            verdict = "yes" if trial.meets_limit else "no"
            if trial.rules is self.rules:
                verdict += ", chosen"
            rows.append([str(number), str(len(trial.rules)), decimal(trial.size_bytes), f"{trial.score:.5g}", verdict])
        notes = [f"The float model scores {self.float_score:.5g}.", f"rules={self.rules!r}"]
        return ["Trial", "Rules", "Weights", "Score", "Within the limit"], rows, notes


def print_progress(line: str) -> None:
    """Print progress, unless Keras's own progress bars are switched off."""
    if keras.config.is_interactive_logging_enabled():
        print(line, flush=True)
