"""Show what is quantized in a model file or, for a float model, what would be."""

import argparse

from qat_plugin.analysis.summary import summary
from qat_plugin.cli.model_file import add_model_arguments, as_quantized, open_model

EXAMPLES = """
qat-plugin summary qat-run/model.keras
qat-plugin summary float.keras --scheme w4a8
"""
add_arguments = add_model_arguments


def run(options: argparse.Namespace) -> None:
    print(summary(as_quantized(open_model(options.model, options.allow_code), options)))
