"""Try training and both engine routes on this machine's hardware, and print a table for a bug report."""

import argparse
from pathlib import Path

from qat_plugin.cli.arguments.common import DATA_HELP, add_code_argument
from qat_plugin.cli.image_options import add_image_arguments
from qat_plugin.cli.options import number
from qat_plugin.planning.schemes import SCHEMES

EXAMPLES = """
qat-plugin confirm
qat-plugin confirm model.keras --data photos --preprocessing tf
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        default=["MobileNetV2", "ResNet50"],
        metavar="MODEL",
        help="a model file, or a name of keras.applications, which gets random weights (default: MobileNetV2 ResNet50)",
    )
    add_code_argument(parser)
    parser.add_argument("--data", type=Path, help=f"in place of random inputs; {DATA_HELP}")
    parser.add_argument("--scheme", choices=list(SCHEMES), default="w8a8", help="default: w8a8")
    parser.add_argument("--batch-size", type=number(int, least=1), default=8, metavar="N", help="default: 8")
    add_image_arguments(parser)
