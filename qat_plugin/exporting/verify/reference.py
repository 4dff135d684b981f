"""Some inputs and the trained model's outputs on them, to check an engine where there is no Keras."""

import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qat_plugin.errors import QATError
from qat_plugin.exporting.signature import Input, Run
from qat_plugin.numerics.error import relative, squares

_VERSION = 1
_REMEDY = 'Write the two files together, with export(..., format="onnx", validation_data=..., save_reference=...).'


@dataclass(frozen=True)
class Reference:
    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]
    # The relative error that the export's own check would have accepted.
    allowed_error: float

    @property
    def samples(self) -> int:
        return len(next(iter(self.inputs.values())))

    def write(self, path: Path) -> None:
        sides = {"input": self.inputs, "output": self.outputs}
        arrays = {f"{side}/{name}": array for side, named in sides.items() for name, array in named.items()}
        # Given a name, NumPy would add a suffix to it.
        with path.open("wb") as file:
            np.savez_compressed(file, version=_VERSION, allowed_error=self.allowed_error, **arrays)  # type: ignore[arg-type]

    @classmethod
    def read(cls, path: Path) -> "Reference":
        try:
            with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
                if file["version"] > _VERSION:
                    raise QATError(f"{path} is from a later version of qat-plugin. Upgrade it on this machine.")
                inputs, outputs = (
                    {key.removeprefix(side): file[key] for key in file if key.startswith(side)}
                    for side in ("input/", "output/")
                )
                return cls(inputs, outputs, float(file["allowed_error"]))
        except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise QATError(f"{path} is not a file of reference outputs ({error}). {_REMEDY}") from error

    def require_fit(self, inputs: list[Input], output_names: list[str]) -> None:
        ours = {name: array.shape[1:] for name, array in self.inputs.items()}, sorted(self.outputs)
        theirs = {spec.name: spec.shape[1:] for spec in inputs}, sorted(output_names)
        if ours != theirs:
            raise QATError(
                f"The reference is of another model: it maps {ours[0]} to {ours[1]}, and the ONNX file maps "
                f"{theirs[0]} to {theirs[1]}. {_REMEDY}"
            )

    def error_of(self, run: Run, inputs: list[Input], output_names: list[str]) -> float:
        """The relative error of the worst output. Raises if that is more than is allowed."""
        found = run([self.inputs[spec.name] for spec in inputs])
        errors = []
        for name, actual in zip(output_names, found, strict=True):
            expected = self.outputs[name]
            error = relative(squares(expected, actual)) if expected.shape == actual.shape else np.inf
            errors.append(float(error))
            if not errors[-1] <= self.allowed_error:
                raise QATError(
                    f"The engine disagrees with the reference: its output {name!r} is {errors[-1]:.1%} off, where "
                    f"rounding explains {self.allowed_error:.1%}. If both files come from one export, and that was "
                    "with float16, export without it."
                )
        return max(errors)
