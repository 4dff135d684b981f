"""Export a model file, and report on the result."""

import argparse
from pathlib import Path

from qat_plugin.cli.arguments.common import DATA_HELP, DEVICE_HELP, EXPORT_HELP, add_model_arguments
from qat_plugin.cli.image_options import add_image_arguments
from qat_plugin.exporting.devices.table import DEVICES
from qat_plugin.exporting.formats import FORMATS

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
    for name, text in EXPORT_HELP.items():
        action = argparse.BooleanOptionalAction if name == "int8_io" else "store_true"
        parser.add_argument(f"--{name.replace('_', '-')}", action=action, help=text)
    parser.add_argument(
        "--save-reference", type=Path, metavar="NPZ", help="save inputs and outputs for `build --reference`"
    )
    add_image_arguments(parser)


def check(options: argparse.Namespace) -> None:
    if not (options.format or options.device):
        raise argparse.ArgumentError(None, "give --format or --device")
