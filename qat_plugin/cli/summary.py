"""Show what is quantized in a model file or, for a float model, what would be."""

import argparse

from qat_plugin.analysis.summary import summary
from qat_plugin.cli.model_file import add_model_arguments, open_model

add_arguments = add_model_arguments


def run(options: argparse.Namespace) -> None:
    print(summary(open_model(options)))
