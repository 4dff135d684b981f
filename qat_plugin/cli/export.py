"""Export a model file, and report on the result."""

import argparse
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from qat_plugin.cli.model_file import add_model_arguments, open_model
from qat_plugin.errors import QATError
from qat_plugin.exporting.pipeline import FORMATS, export
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.lookup import layers_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arrays = "an .npz file of preprocessed inputs x (or one array per input name) and optional labels y"
    add_model_arguments(parser)
    parser.add_argument("output", type=Path, help="the file or folder to write")
    parser.add_argument("--format", required=True, choices=list(FORMATS))
    parser.add_argument("--calibration-data", type=Path, metavar="NPZ", help=f"sets activation ranges; {arrays}")
    parser.add_argument("--validation-data", type=Path, metavar="NPZ", help="runs the export beside the model")
    parser.add_argument("--batch-size", type=int, nargs="+", metavar="N", help="one size, or MIN OPT MAX")
    parser.add_argument("--input-shape", type=int, nargs="+", metavar="N", help="fixes free axes, as in 224 224 3")
    parser.add_argument("--float16", action="store_true", help="keep the parts that are not integer in float16")
    parser.add_argument("--allow-fallback", action="store_true", help="accept an engine that is not all INT8")
    parser.add_argument("--int8-io", action="store_true", help="give a litert file int8 inputs and outputs")
    parser.add_argument("--int8-weights", action="store_true", help="store 4-bit codes unpacked")


def run(options: argparse.Namespace) -> None:
    calibration, validation = read_arrays(options.calibration_data), read_arrays(options.validation_data)
    sizes = options.batch_size
    qmodel = open_model(options, calibration, "litert" if options.format == "litert" else "tensorrt")
    if not all(quantizer.has_range() for quantizer in layers_of(qmodel, ActivationQuantizer)):
        raise QATError(f"{options.model} has no activation ranges yet. Pass --calibration-data.")
    report = export(
        qmodel,
        options.output,
        format=options.format,
        validation_data=validation,
        batch_size=sizes[0] if sizes and len(sizes) == 1 else sizes,
        input_shape=options.input_shape,
        float16=options.float16,
        allow_fallback=options.allow_fallback,
        int8_io=options.int8_io,
        int8_weights=options.int8_weights,
    )
    print(report)


def read_arrays(path: Path | None) -> Any:
    if path is None:
        return None
    try:
        arrays = dict(np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False))
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise QATError(f"Cannot read {path}: {error}. Write it with numpy.savez(path, x=inputs, y=labels).") from error
    labels = arrays.pop("y", None)
    inputs = next(iter(arrays.values())) if len(arrays) == 1 else arrays
    return inputs if labels is None else (inputs, labels)
