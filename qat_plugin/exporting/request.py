"""Whether a format and a device can hold this model, with these options and on this machine."""

import os
from pathlib import Path
from typing import Any

import keras

from qat_plugin.errors import QATError, require, require_installed
from qat_plugin.exporting.devices import c_array
from qat_plugin.exporting.devices.table import Device, device_named
from qat_plugin.exporting.formats import FORMATS, SUFFIXES
from qat_plugin.exporting.signature import BatchSizes
from qat_plugin.exporting.staging import check_destination
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import (
    has_blocks,
    layers_of,
    require_quantized,
    target_of,
    target_of_files,
)
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.planning.support import Target


def format_for(qmodel: keras.Model, name: str | None, device: str | None) -> str:
    """Where none is named, the device's format for this model."""
    if name is not None:
        return name
    if device is None:
        raise QATError(f"export needs a format or a device. Choose a format from {', '.join(FORMATS)}.")
    require_quantized(qmodel, "export")
    names = device_named(device).formats
    return next((name for name in names if target_of(qmodel).name in FORMATS[name].targets), names[0])


def wanted_options(name: str, device_name: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """The `given` options, and what the format and the device want in place of those left out."""
    device = None if device_name is None else device_named(device_name)
    options = given | {"int8_io": bool(given["int8_io"]), "device": device}
    if FORMATS[name].has_fixed_batch or (device and device.is_embedded):
        sizes = BatchSizes.parse(1 if given["batch_size"] is None else given["batch_size"])
        if not sizes.fixed:
            raise QATError(f"A file for {device_name or name} has one batch size. Give batch_size as one number.")
        options["batch_size"] = sizes.fixed
    if device:
        options["prefers_int8_io"] = device.is_embedded and given["int8_io"] is None
        options["int8_weights"] = given["int8_weights"] or not device.takes_packed_qvalues
    return options


def _check_device(device: Device, name: str, path: Path) -> None:
    if name not in device.formats:
        raise QATError(f"The device {device.name} takes the format {' or '.join(device.formats)}, not {name}.")
    if device.name == "openvino" and path.suffix != SUFFIXES[name]:
        raise QATError(
            f"OpenVINO goes by a file's name, and this model's ends in {SUFFIXES[name]}. Rename {path.name}."
        )
    if c_array.is_source(path) and device.name != "micro":
        raise QATError(
            f"Only the device micro gets a C array. For {device.name}, choose another name than {path.name}."
        )
    require_installed(device.package, extra=device.extra, purpose=f'device="{device.name}"')


def why_no_metadata(name: str, device: str | None, path: Path) -> str:
    """Why the file cannot hold class names or a preprocessing, or nothing if it can."""
    if not FORMATS[name].has_metadata:
        takers = ", ".join(other for other, known in FORMATS.items() if known.has_metadata)
        return f"Only the formats {takers} hold them, and {name} does not."
    if device and device_named(device).is_embedded and not c_array.is_source(path):
        other = " A C array, such as model.h, has them as constants." if device == "micro" else ""
        return f"On {device} they would take flash, and nothing would read them.{other}"
    return ""


def check_request(path: str | os.PathLike[str], name: str, options: dict[str, Any]) -> Path:
    """The destination, if the format can be written there, on this machine and with these options."""
    if name not in FORMATS:
        raise QATError(f"Unknown format {name!r}. Choose from {', '.join(FORMATS)}.")
    for option, value in options.items():
        takers = [other for other, known in FORMATS.items() if option in known.options]
        if takers and name not in takers and value:
            raise QATError(f"{option} applies to the formats {', '.join(takers)}, not to {name}. Leave it out.")
    if keras.backend.backend() != "tensorflow":
        raise QATError("export runs on TensorFlow. Save the model, and load it with KERAS_BACKEND=tensorflow.")
    for package in FORMATS[name].packages:
        require(package, extra=FORMATS[name].extra, purpose=f'format="{name}"')
    for package in FORMATS[name].packages_to_write:
        require_installed(package, extra=FORMATS[name].extra, purpose=f'format="{name}"')
    for package in FORMATS[name].packages_to_run if options.get("validation_data") is not None else ():
        require_installed(package, extra=FORMATS[name].extra, purpose=f'Checking format="{name}" on validation_data')
    destination = Path(path).expanduser()
    if options.get("device") is not None:
        _check_device(device_named(options["device"]), name, destination)
    elif name == "litert" and c_array.is_source(destination):
        raise QATError(f'{destination.name} would be a binary file. For a C array, pass device="micro".')
    described = [option for option in ("class_names", "preprocessing") if options.get(option) is not None]
    if described and (reason := why_no_metadata(name, options.get("device"), destination)):
        raise QATError(f"Leave out {' and '.join(described)}. {reason}")
    check_destination(destination, FORMATS[name].is_folder)
    if options.get("save_reference"):
        _check_reference(Path(options["save_reference"]).expanduser(), destination, options.get("validation_data"))
    if FORMATS[name].has_builder:
        FORMATS[name].writer().check_builder()
    return destination


def _check_reference(path: Path, destination: Path, validation_data: Any) -> None:
    if validation_data is None:
        raise QATError("save_reference stores the model's outputs on validation_data. Pass that too.")
    if path.suffix != ".npz" or path.resolve() == destination.resolve():
        raise QATError(f"save_reference is a second file, whose name ends in .npz, but got {path}.")
    check_destination(path, is_folder=False)


def target_in(name: str, qmodel: keras.Model, options: dict[str, Any]) -> Target:
    """The target to write for. A weights-only model takes the default one, unless the format is mainly for its own."""
    own = target_of(qmodel)
    is_for_an_engine = options.get("float16") or options.get("save_reference")
    return own if FORMATS[name].targets[0] == own.name and not is_for_an_engine else target_of_files(qmodel)


def check_target(qmodel: keras.Model, name: str, options: dict[str, Any]) -> None:
    require_quantized(qmodel, "export")
    target = target_in(name, qmodel, options)
    fitting = FORMATS[name].targets
    has_floats = any(wrapper.qtype.is_float for wrapper in layers_of(qmodel, KernelWrapper))
    if (has_floats or has_blocks(qmodel)) and not FORMATS[name].has_all_formats:
        raise QATError('TF-TRT has no FP8, no FP4 and no weights in blocks. Export format="tensorrt".')
    if has_floats and target.name not in fitting:
        raise QATError(f'format="{name}" has no FP8 or FP4. Quantize strip(qmodel) with a scheme such as "w8a8".')
    if target.name not in fitting and not (layers_of(qmodel, Quantizer) or has_blocks(qmodel)):
        raise QATError(
            f'This model quantizes only weights, and for {target_of(qmodel).name}. For format="{name}", quantize '
            f'strip(qmodel) with target="{fitting[0]}" and, if it has convolutions, a scheme such as "w8a8".'
        )
    if target.name not in fitting:
        raise QATError(
            f'This model was quantized for {target.name}, and format="{name}" cannot hold its number formats. To '
            f'move it and keep its trained weights, call quantize(qmodel, target="{fitting[0]}", calibration_data=...).'
        )
    if (options.get("device") or FORMATS[name].has_fixed_batch) and not layers_of(qmodel, Quantizer):
        raise QATError(
            f"This model quantizes only weights, and {options.get('device') or name} computes on integer activations. "
            'Quantize strip(qmodel) with a scheme such as "w8a8".'
        )
    if options.get("device") and (has_floats or options.get("float16")):
        raise QATError(f"A file for {options['device']} is in int8 and float32. Use neither FP8, FP4 nor float16.")
    if options.get("assume_vnni") and not (
        options.get("device") == "openvino" or (name == "onnx" and target.may_overflow)
    ):
        raise QATError('assume_vnni applies to the target onnxruntime and to device="openvino". Leave it out.')
    if options.get("float16") and target.quantizes_results:
        raise QATError(f"The integer kernels of {target.name} take float32 scales. Leave out float16.")
    if options.get("save_reference") and target.quantizes_results:
        raise QATError(f"save_reference is for building an engine, but this model is for {target.name}. Leave it out.")
