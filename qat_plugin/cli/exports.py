"""Export one model in several formats."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras

from qat_plugin.errors import QATError
from qat_plugin.exporting.devices.table import DEVICES
from qat_plugin.exporting.formats import FORMATS, SUFFIXES
from qat_plugin.exporting.pipeline import export
from qat_plugin.exporting.report import ExportReport
from qat_plugin.exporting.request import check_target
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import has_blocks, layers_of, target_of
from qat_plugin.planning.targets import TARGETS

FILE_NAMES = {name: f"model{SUFFIXES[name]}" if name in SUFFIXES else name for name in FORMATS}
DEVICE_HELP = "write for micro, openvino or an Ethos-U such as ethos-u55-128, and let its tool judge the file"


def target_for(formats: Sequence[str], device: str | None = None) -> str:
    """The first target that all of the formats can hold. A device's own comes first."""
    for target in [DEVICES[device].target, *TARGETS] if device else TARGETS:
        if all(target in FORMATS[name].targets for name in formats):
            return target
    raise QATError(f"No one target suits the formats {', '.join(formats)}. Give litert a run of its own.")


def require_fitting_target(qmodel: keras.Model, formats: Sequence[str]) -> None:
    is_bound = layers_of(qmodel, Quantizer) or has_blocks(qmodel)
    for name in formats:
        if (target := target_of(qmodel).name) not in FORMATS[name].targets and is_bound:
            raise QATError(
                f"The model is quantized for {target}, whose grids the format {name} cannot hold. To move it, pass "
                f"--target {target_for([name])}, and data to calibrate on."
            )
        check_target(qmodel, name, {})


def export_each(
    qmodel: keras.Model,
    folder: Path,
    formats: Sequence[str],
    data: Any,
    input_shape: Sequence[int] | None,
    device: str | None = None,
) -> tuple[list[ExportReport], dict[str, str]]:
    """The reports, and the reason for each format that failed. A failure does not cost the others."""
    reports, failures = [], {}
    for name in formats:
        print(f"\nExporting {name}")
        try:
            path = folder / FILE_NAMES[name]
            batches = _with_progress(data) if hasattr(data, "cardinality") else data
            own = device if device and name in DEVICES[device].formats else None
            reports.append(
                export(qmodel, path, format=name, device=own, validation_data=batches, input_shape=input_shape)
            )
            print(reports[-1])
        except QATError as error:
            failures[name] = str(error)
    return reports, failures


def _with_progress(dataset: Any) -> Iterator[Any]:
    """Checking a large model's file takes minutes."""
    progress = keras.utils.Progbar(len(dataset), interval=1, unit_name="batch")
    for batch in dataset:
        progress.add(1)
        yield batch


def require_no_failures(failures: dict[str, str]) -> None:
    if failures:
        raise QATError(" ".join(f"The {name} export failed: {reason}" for name, reason in failures.items()))
