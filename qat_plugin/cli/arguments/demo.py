"""Train, quantize and export a small MobileNet-style net on a sample of Fashion-MNIST. Needs no download."""

import argparse
from pathlib import Path

from qat_plugin.cli.options import number

EXAMPLES = "qat-plugin demo --scheme w4a4"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, default=Path("qat-demo"), help="where files go (default: qat-demo)")
    parser.add_argument("--scheme", default="w4a8", choices=["w8a8", "w4a8", "w4a4"], help="default: w4a8")
    parser.add_argument(
        "--epochs", type=number(int, least=1), default=8, help="of float training; fine-tuning takes a quarter as many"
    )
