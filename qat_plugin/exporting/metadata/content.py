"""What a file says of its input and its classes, in any format."""

import json
from dataclasses import dataclass
from typing import Any

from qat_plugin.errors import some
from qat_plugin.preprocessing import Scaling


@dataclass(frozen=True)
class Metadata:
    class_names: tuple[str, ...] = ()
    # The place of the output that has the classes on its last axis.
    output: int = 0
    # Where one score tells two classes apart, the value above which it means the second.
    threshold: float | None = None
    scaling: Scaling | None = None
    # The place of the input that takes the scaled values.
    input: int = 0

    def __bool__(self) -> bool:
        return bool(self.class_names or self.scaling)

    def entries(self) -> dict[str, Any]:
        """As JSON holds them."""
        entries: dict[str, Any] = {}
        if self.class_names:
            entries["class_names"] = list(self.class_names)
        if self.scaling:
            entries["preprocessing"] = {
                "name": self.scaling.name,
                "to_bgr": self.scaling.to_bgr,
                "mean": list(self.scaling.mean),
                "std": list(self.scaling.std),
            }
        return entries

    def as_json(self) -> str:
        return json.dumps(self.entries(), ensure_ascii=False)

    def as_properties(self) -> dict[str, str]:
        """For a format whose metadata is a table of texts."""
        return {key: json.dumps(value, ensure_ascii=False) for key, value in self.entries().items()}

    def details(self) -> dict[str, str]:
        """Lines of the export's result."""
        details = {}
        if self.class_names:
            details["Class names"] = some(list(map(repr, self.class_names)))
        if self.threshold is not None:
            details["Class names"] += f". A score above {self.threshold:g} means the second"
        if self.scaling:
            details["Preprocessing"] = f"{self.scaling}. The file states it, and the application applies it"
        return details
