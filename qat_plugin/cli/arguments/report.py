"""Write one HTML page: the score, what is quantized, where the error is, what to change, and whether exports match.

A float model is first quantized and calibrated on DATA, without training.
"""

import argparse
from pathlib import Path

from qat_plugin.cli.arguments.common import DATA_HELP, add_model_arguments
from qat_plugin.cli.image_options import add_image_arguments
from qat_plugin.cli.options import number
from qat_plugin.exporting.formats import FORMATS

EXAMPLES = """
qat-plugin report qat-run/model.keras photos --preprocessing tf --float-model float.keras --formats onnx
qat-plugin report float.keras val.npz --scheme w4a4
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("data", type=Path, help=DATA_HELP)
    parser.add_argument("-o", "--output", type=Path, default=Path("report.html"), help="default: report.html")
    parser.add_argument("--float-model", type=Path, metavar="FILE", help="the model that a quantized one came from")
    parser.add_argument(
        "--calibrated-model", type=Path, metavar="FILE", help="a trained one, as it was before training"
    )
    parser.add_argument(
        "--formats",
        nargs="+",
        default=[],
        choices=list(FORMATS),
        metavar="FORMAT",
        help=f"exports to make, check and discard: {', '.join(FORMATS)}",
    )
    parser.add_argument(
        "--max-samples",
        type=number(int, least=1),
        default=128,
        metavar="N",
        help="examples to measure errors on (default: 128); scores take 80 times as many, up to 10,000",
    )
    add_image_arguments(parser)
