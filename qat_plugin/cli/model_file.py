"""Open the model file that a command is given."""

import argparse
from pathlib import Path

import keras

from qat_plugin.calibration.ranges import calibrate
from qat_plugin.errors import QATError, warn
from qat_plugin.files.loading import load_model
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.lookup import has_ranges, is_quantized, layers_of, target_of
from qat_plugin.quantization import quantize


def open_model(path: Path, allow_code: bool, compile: bool = False) -> keras.Model:
    try:
        return load_model(path, compile=compile, safe_mode=not allow_code)
    except QATError as error:
        raise QATError(str(error).replace("safe_mode=False", "--allow-code")) from error


def as_quantized(
    model: keras.Model, options: argparse.Namespace, calibration_data: object = None, usual_target: str = "tensorrt"
) -> keras.Model:
    """The file's model, quantized now if it is a float one."""
    if not is_quantized(model):
        return quantize(model, options.scheme, calibration_data=calibration_data, target=options.target or usual_target)
    if options.scheme:
        raise QATError(f"{options.model} is already quantized, so --scheme does not apply. Leave it out.")
    if options.target not in (None, target_of(model).name):
        return quantize(model, calibration_data=calibration_data, target=options.target)
    if calibration_data is not None:
        if layers_of(model, ActivationQuantizer) and has_ranges(model):
            message = f"--calibration-data replaces the ranges that {options.model} has. Leave it out to keep them."
            warn(message)
        calibrate(model, calibration_data)
    return model
