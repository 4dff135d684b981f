"""What `export` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rich.filesize import decimal

from qat_plugin.tables import Tabular

# The key in `details` of the warning that rounding has damaged the model or its file.
DAMAGE = "Damage"
# The key of a device's warning. Training cannot change it, so a trial export gives it too.
ON_THE_CPU = "Left on the CPU"


@dataclass(frozen=True, repr=False, kw_only=True)
class ExportReport(Tabular):
    """A figure that was not measured is None, and `not_checked` says why."""

    path: Path
    format: str
    size_bytes: int
    integer_layers: list[str]
    # The reason, by layer name.
    float_layers: dict[str, str]
    details: dict[str, str]
    not_checked: list[str]
    samples: int = 0
    relative_error: float | None = None
    top1_agreement: float | None = None
    accuracy: float | None = None
    model_accuracy: float | None = None
    # The task's scores by name, of the file and of the model on the same examples.
    scores: dict[str, float] = field(default_factory=dict)
    model_scores: dict[str, float] = field(default_factory=dict)
    latency_ms: float | None = None
    # Of the same network without quantization, in the same runtime.
    float_latency_ms: float | None = None
    float_size_bytes: int | None = None
    # The working memory and the flash that the model takes on a microcontroller. None for other devices.
    arena_bytes: int | None = None
    flash_bytes: int | None = None

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]], Sequence[str]]:
        rows = [
            ("File", f"{self.path} ({decimal(self.size_bytes)})"),
            ("Layers in integer", str(len(self.integer_layers))),
            ("Layers in float", str(len(self.float_layers))),
            *((f"  {name}", reason) for name, reason in self.float_layers.items()),
            *((name, text) for name, text in self.details.items() if name != DAMAGE),
        ]
        if self.relative_error is not None:
            rows.append(("Output error", f"{self.relative_error:.2%} on {self.samples:,} examples"))
        if self.top1_agreement is not None:
            rows.append(("Top-1 agreement", f"{self.top1_agreement:.2%}"))
        if self.accuracy is not None:
            rows.append(("Accuracy", f"{self.accuracy:.2%}, and {self.model_accuracy:.2%} in Keras"))
        if self.latency_ms is not None:
            rows.append(("Latency", f"{self.latency_ms:.3g} ms a batch"))
        if self.float_size_bytes and self.float_latency_ms and self.latency_ms:
            plain = f"{decimal(self.float_size_bytes)} and {self.float_latency_ms:.3g} ms"
            size = self.size_bytes / self.float_size_bytes
            speed = self.float_latency_ms / self.latency_ms
            rows.append(("Float model", f"{plain}; this file has {size:.2f}x the size and {speed:.2f}x the speed"))
        damage = [self.details[DAMAGE]] if DAMAGE in self.details else []
        return ["Export", self.format], rows, [*damage, *(f"Not checked: {note}" for note in self.not_checked)]
