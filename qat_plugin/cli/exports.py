"""Export one model in several formats."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras

from qat_plugin.cli.activity import stage
from qat_plugin.cli.description import Description
from qat_plugin.errors import QATError
from qat_plugin.exporting.devices.table import DEVICES
from qat_plugin.exporting.formats import FORMATS, SUFFIXES
from qat_plugin.exporting.pipeline import export
from qat_plugin.exporting.report import ExportReport
from qat_plugin.exporting.request import check_request, check_target, wanted_options
from qat_plugin.exporting.signature import BatchSizes
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import has_blocks, layers_of, target_of
from qat_plugin.planning.targets import TARGETS

FILE_NAMES = {name: f"model{SUFFIXES[name]}" if name in SUFFIXES else name for name in FORMATS}
_FOR_ANY_FORMAT = "batch_size", "allow_damage"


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
                f"The model is quantized for {target}, whose ranges the format {name} cannot hold. To move it, pass "
                f"--target {target_for([name])}, and data to calibrate on."
            )
        check_target(qmodel, name, {})


def _options_for(name: str, options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key in (*_FOR_ANY_FORMAT, *FORMATS[name].options)}


def _device_for(name: str, device: str | None) -> str | None:
    return device if device and name in DEVICES[device].formats else None


def require_fitting_options(
    qmodel: keras.Model, formats: Sequence[str], device: str | None, options: dict[str, Any]
) -> None:
    """Raises now what `export_each` would refuse after training."""
    for name in formats:
        own = _device_for(name, device)
        given = _options_for(name, options)
        check_target(qmodel, name, given | {"device": own})
        wanted_options(name, own, dict.fromkeys(options) | given)


def check_exports(folder: Path, formats: Sequence[str], options: dict[str, Any]) -> None:
    """Each option goes to the formats that take it, and at least one must."""
    for name in formats:
        check_request(folder / FILE_NAMES[name], name, _options_for(name, options))
    for key, value in options.items():
        takers = [name for name in FORMATS if key in _options_for(name, options)]
        if value and formats and not set(takers) & set(formats):
            flag = f"--{key.replace('_', '-')}"
            raise QATError(f"{flag} is for the formats {', '.join(takers)}. Add one to --formats, or leave it out.")
    if options["batch_size"]:
        BatchSizes.parse(options["batch_size"])


def export_each(
    qmodel: keras.Model,
    folder: Path,
    formats: Sequence[str],
    data: Any,
    input_shape: Sequence[int] | None,
    device: str | None = None,
    options: dict[str, Any] | None = None,
    description: Description | None = None,
) -> tuple[list[ExportReport], dict[str, str]]:
    """The reports, and the reason for each format that failed. A failure does not cost the others."""
    reports = []
    failures = {}
    for name in formats:
        stage(f"Exporting {name}")
        try:
            path = folder / FILE_NAMES[name]
            batches = _with_progress(data) if hasattr(data, "cardinality") else data
            own = _device_for(name, device)
            given: dict[str, Any] = _options_for(name, options or {}) | {"input_shape": input_shape}
            given |= description.options_for(name, own, path) if description else {}
            reports.append(export(qmodel, path, format=name, device=own, validation_data=batches, **given))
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
