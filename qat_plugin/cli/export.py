"""Export a model file, and report on the result."""

import argparse
from pathlib import Path

from qat_plugin.cli.data_files import DATA_HELP, read_examples
from qat_plugin.cli.exports import DEVICE_HELP, require_fitting_target, target_for
from qat_plugin.cli.image_options import add_image_arguments
from qat_plugin.cli.model_file import add_model_arguments, as_quantized, open_model
from qat_plugin.cli.paths import require_no_input
from qat_plugin.data.images import CALIBRATION_SAMPLES
from qat_plugin.errors import QATError
from qat_plugin.exporting.devices.table import DEVICES
from qat_plugin.exporting.formats import FORMATS
from qat_plugin.exporting.pipeline import MAX_VALIDATION_SAMPLES, export
from qat_plugin.exporting.request import format_for
from qat_plugin.layers.lookup import has_ranges

EXAMPLES = """
qat-plugin export qat-run/model.keras model.engine --format tensorrt --batch-size 1 8 32 --validation-data val.npz
qat-plugin export float.keras model.tflite --format litert --calibration-data photos --preprocessing tf
qat-plugin export qat-run/model.keras model.h --device micro --validation-data val.npz
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("output", type=Path, help="the file or folder to write")
    parser.add_argument("--format", choices=list(FORMATS), help="`build` takes onnx and tftrt_graph")
    parser.add_argument("--device", choices=list(DEVICES), metavar="DEVICE", help=DEVICE_HELP)
    parser.add_argument("--calibration-data", type=Path, metavar="DATA", help=f"sets activation ranges; {DATA_HELP}")
    parser.add_argument("--validation-data", type=Path, metavar="DATA", help="runs the export beside the model")
    parser.add_argument("--batch-size", type=int, nargs="+", metavar="N", help="one size, or MIN OPT MAX")
    parser.add_argument("--input-shape", type=int, nargs="+", metavar="N", help="fixes free axes, as in 224 224 3")
    parser.add_argument("--float16", action="store_true", help="keep the parts that are not integer in float16")
    parser.add_argument(
        "--allow-fallback", action="store_true", help="accept float layers in an engine or a litert file"
    )
    parser.add_argument(
        "--int8-io", action=argparse.BooleanOptionalAction, help="give a litert file int8 inputs and outputs"
    )
    parser.add_argument("--int8-weights", action="store_true", help="store 4-bit codes unpacked")
    parser.add_argument(
        "--save-reference", type=Path, metavar="NPZ", help="save inputs and outputs for `build --reference`"
    )
    add_image_arguments(parser)


def run(options: argparse.Namespace) -> None:
    if not (options.format or options.device):
        raise argparse.ArgumentError(None, "give --format or --device")
    for output in filter(None, (options.output, options.save_reference)):
        require_no_input(output, options.model, options.calibration_data, options.validation_data)
    model = open_model(options.model, options.allow_code)
    calibration = read_examples(options.calibration_data, options, model, CALIBRATION_SAMPLES, training=True)
    validation = read_examples(options.validation_data, options, model, MAX_VALIDATION_SAMPLES)
    qmodel = as_quantized(model, options, calibration, target_for(list(filter(None, [options.format])), options.device))
    format = format_for(qmodel, options.format, options.device)
    require_fitting_target(qmodel, [format])
    if not has_ranges(qmodel):
        raise QATError(f"{options.model} has no activation ranges yet. Pass --calibration-data.")
    sizes = options.batch_size
    report = export(
        qmodel,
        options.output,
        format=format,
        device=options.device,
        validation_data=validation,
        batch_size=sizes[0] if sizes and len(sizes) == 1 else sizes,
        input_shape=options.input_shape,
        float16=options.float16,
        allow_fallback=options.allow_fallback,
        int8_io=options.int8_io,
        int8_weights=options.int8_weights,
        save_reference=options.save_reference,
    )
    print(report)
