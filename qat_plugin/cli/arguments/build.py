"""Build an export into a static INT8 engine, on the machine that is to run it.

An ONNX file becomes a TensorRT engine, which needs only NumPy, TensorRT and cuda-bindings.
A tftrt_graph folder becomes a SavedModel with one TF-TRT engine.
"""

import argparse
from pathlib import Path

EXAMPLES = """
qat-plugin build model.onnx model.engine --batch-size 1 8 32 --reference reference.npz
qat-plugin build graph --check
qat-plugin build graph engine --batch-size 1 8 8 --validation-data val.npz
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="from export, with --format onnx or --format tftrt_graph")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("output", type=Path, nargs="?", help="the file or, for TF-TRT, the folder to write")
    action.add_argument("--check", action="store_true", help="only run TF-TRT's segmenter, which needs no GPU")
    parser.add_argument(
        "--batch-size",
        type=int,
        nargs="+",
        metavar="N",
        help="one size, or MIN OPT MAX (default: the export's, or else 1 to 32)",
    )
    parser.add_argument(
        "--reference", type=Path, metavar="NPZ", help="for ONNX: the outputs to match, from export --save-reference"
    )
    parser.add_argument(
        "--validation-data",
        type=Path,
        metavar="NPZ",
        help="for TF-TRT: preprocessed inputs x, on which the engine runs beside the graph",
    )
    parser.add_argument("--allow-fallback", action="store_true", help="accept an engine that is not all INT8")
