"""Write one HTML page: what is quantized, where the error is, what to change, and whether exports match.

A float model is first quantized and calibrated on DATA, without training.
"""

import argparse
import tempfile
from pathlib import Path

import qat_plugin as qat
from qat_plugin.cli.data_files import DATA_HELP, read_examples
from qat_plugin.cli.exports import export_each, require_fitting_target, require_no_failures, target_for
from qat_plugin.cli.image_options import ImageOptions, add_image_arguments
from qat_plugin.cli.model_file import add_model_arguments, as_quantized, open_model
from qat_plugin.cli.options import given, number
from qat_plugin.cli.paths import require_no_input
from qat_plugin.data.images import CALIBRATION_SAMPLES
from qat_plugin.exporting.formats import FORMATS
from qat_plugin.exporting.request import check_request
from qat_plugin.exporting.staging import check_destination
from qat_plugin.guard.damage import held_back
from qat_plugin.layers.lookup import has_ranges, is_quantized, target_of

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
        help="examples to measure on (default: 128)",
    )
    add_image_arguments(parser)


def run(options: argparse.Namespace) -> None:
    output = options.output.expanduser()
    check_destination(output, is_folder=False)
    require_no_input(output, options.model, options.data, options.float_model)
    model = open_model(options.model, options.allow_code)
    float_model = None if is_quantized(model) else model
    if options.float_model:
        float_model = open_model(options.float_model, options.allow_code)
    data = read_examples(options.data, options, model, max(options.max_samples, CALIBRATION_SAMPLES))
    ready = is_quantized(model) and has_ranges(model) and options.target in (None, target_of(model).name)
    # The report tells of any damage, once.
    with held_back():
        qmodel = as_quantized(model, options, None if ready else data, target_for(options.formats))
    require_fitting_target(qmodel, options.formats)
    images = ImageOptions(**given(ImageOptions, options))
    shape = images.shape_for(model) if images.image_size else None
    with tempfile.TemporaryDirectory() as folder, held_back():
        for name in options.formats:
            check_request(Path(folder, name), name, {})
        exports, failures = export_each(qmodel, Path(folder), options.formats, data, shape)
    page = qat.report(qmodel, data, float_model=float_model, exports=exports, max_samples=options.max_samples)
    page.save(output)
    print(f"\n{page}\nThe report is {output}.")
    require_no_failures(failures)
