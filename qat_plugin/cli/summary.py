"""Run `qat-plugin summary`."""

import argparse

from qat_plugin.analysis.summary import summary
from qat_plugin.cli.model_file import as_quantized, open_model


def run(options: argparse.Namespace) -> None:
    print(summary(as_quantized(open_model(options.model, options.allow_code), options)))
