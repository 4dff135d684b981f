"""What a command knows of a model's classes and pixels, for its exports to state."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qat_plugin.exporting.request import why_no_metadata
from qat_plugin.preprocessing import Scaling


@dataclass(frozen=True)
class Description:
    class_names: list[str] | None = None
    preprocessing: Scaling | None = None

    def completed_by(self, other: "Description") -> "Description":
        return Description(self.class_names or other.class_names, self.preprocessing or other.preprocessing)

    def options_for(self, format: str, device: str | None, path: Path) -> dict[str, Any]:
        """Arguments of `export`. Where the file has no place for them, it says so and gives none."""
        known = {name: value for name, value in vars(self).items() if value}
        if known and (reason := why_no_metadata(format, device, path)):
            print(f"{path.name} gets neither class names nor the preprocessing. {reason}")
            return {}
        return known
