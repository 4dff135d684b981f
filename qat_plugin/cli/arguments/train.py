"""Quantize a classifier, fine-tune it on your images, export it and write the report.

DATA is a folder with one folder a class, an .npz file of x and y, or ImageNet-style TFRecords. It may
hold train and val (or test) splits. The output folder gets model.keras, the exports, report.html,
settings.json and metrics.json. It trains on all GPUs, and on the workers in TF_CONFIG. After Ctrl-C or
SIGTERM, the same command goes on where it stopped.
"""

import argparse
import dataclasses
from pathlib import Path

from qat_plugin.cli.arguments.common import add_code_argument
from qat_plugin.cli.options import add_options
from qat_plugin.cli.training.settings import RunSettings, settings_from

EXAMPLES = """
qat-plugin train model.keras photos --preprocessing tf --scheme w4a8 --distill
qat-plugin train MobileNetV2 flowers --new-head --formats litert
qat-plugin train model.keras photos --preprocessing tf --scheme w4a8 --max-drop 0.005
qat-plugin train ResNet50 imagenet --augment crop --batch-size 256 --dtype-policy mixed_float16
qat-plugin train --settings qat-run/settings.json --seed 1 --output second-run
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a .keras or .h5 file, or a keras.applications name")
    parser.add_argument("data", nargs="?", metavar="DATA", help="the images and their classes")
    parser.add_argument("-o", "--output", type=Path, default=Path("qat-run"), metavar="FOLDER", help="default: qat-run")
    parser.add_argument("--settings", type=Path, metavar="JSON", help="the options below, and rules; flags win over it")
    add_code_argument(parser)
    add_options(parser.add_argument_group("settings"), dataclasses.fields(RunSettings))


def check(options: argparse.Namespace) -> None:
    # Kept for `run`, since a settings file that is a pipe can be read only once.
    options.run_settings = settings_from(options)
