"""Run `qat-plugin build`."""

import argparse

from qat_plugin.cli import build_tensorrt
from qat_plugin.cli.options import one_or_all
from qat_plugin.errors import QATError
from qat_plugin.exporting.signature import BatchSizes


def run(options: argparse.Namespace) -> None:
    source = options.source.expanduser()
    given = options.batch_size
    sizes = given and BatchSizes.parse(one_or_all(given))
    if source.is_file() or (source.suffix == ".onnx" and not source.exists()):
        if options.check or options.validation_data:
            raise QATError("--check and --validation-data are for a tftrt_graph. An ONNX file takes --reference.")
        build_tensorrt.run(source, sizes, options)
    elif options.reference:
        raise QATError(f"--reference is for an ONNX file, and {source} is none. A tftrt_graph takes --validation-data.")
    else:
        # Not at the top, as it needs TensorFlow.
        from qat_plugin.cli import build_tftrt

        build_tftrt.run(source, sizes, options)
