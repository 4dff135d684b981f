"""The arguments that several commands share."""

import argparse
from pathlib import Path

from qat_plugin.planning.schemes import SCHEMES
from qat_plugin.planning.targets import TARGETS

DATA_HELP = "a folder of images or TFRecords, or an .npz file of inputs x (or one array an input) and optional labels y"
DEVICE_HELP = "write for micro, npu, openvino or an Ethos-U such as ethos-u55-128, and let its tool judge the file"
DEFAULT_SCHEME_HELP = "default: w8a8, with 7-bit weights for onnxruntime"
EXPORT_HELP = {
    "float16": "export the parts that are not integer in float16",
    "allow_fallback": "accept float layers in an engine or a litert file",
    "allow_damage": "export a model even if rounding has ruined one of its outputs",
    "int8_io": "give a litert file int8 inputs and outputs",
    "int8_weights": "store 4-bit weights unpacked",
    "assume_vnni": "faster 8-bit kernels for ONNX Runtime or OpenVINO, which are wrong on x86 without VNNI",
}


def add_code_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-code", action="store_true", help="run the Python code of Lambda layers; only for files you trust"
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a .keras or .h5 file of Keras 3 or Keras 2, float or quantized")
    add_code_argument(parser)
    parser.add_argument(
        "--scheme",
        type=str.lower,
        choices=list(SCHEMES),
        help=f"for a float model, without training ({DEFAULT_SCHEME_HELP})",
    )
    parser.add_argument(
        "--target",
        choices=list(TARGETS),
        help="the runtime to quantize a float model for, or to move a quantized one to",
    )
