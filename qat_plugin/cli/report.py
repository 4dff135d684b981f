"""Run `qat-plugin report`."""

import argparse
import tempfile
from pathlib import Path

import qat_plugin as qat
from qat_plugin.cli.activity import doing
from qat_plugin.cli.data_files import read_examples
from qat_plugin.cli.exports import export_each, require_fitting_target, require_no_failures, target_for
from qat_plugin.cli.image_options import ImageOptions
from qat_plugin.cli.model_file import as_quantized, open_model
from qat_plugin.cli.options import given
from qat_plugin.cli.paths import require_no_input
from qat_plugin.data.images import CALIBRATION_SAMPLES
from qat_plugin.exporting.request import check_request
from qat_plugin.exporting.staging import check_destination
from qat_plugin.guard.damage import hold_damage_warnings
from qat_plugin.layers.lookup import has_ranges, is_quantized, target_of


def run(options: argparse.Namespace) -> None:
    output = options.output.expanduser()
    require_no_input(output, options.model, options.data, options.float_model)
    check_destination(output, is_folder=False)
    doing("Opening the model")
    model = open_model(options.model, options.allow_code)
    float_model = None if is_quantized(model) else model
    if options.float_model:
        float_model = open_model(options.float_model, options.allow_code)
    doing("Reading the data")
    data, _ = read_examples(options.data, options, model, max(options.max_samples, CALIBRATION_SAMPLES))
    ready = is_quantized(model) and has_ranges(model) and options.target in (None, target_of(model).name)
    doing("Quantizing")
    # The report tells of any damage, once.
    with hold_damage_warnings():
        qmodel = as_quantized(model, options, None if ready else data, target_for(options.formats))
    require_fitting_target(qmodel, options.formats)
    images = ImageOptions(**given(ImageOptions, options))
    shape = images.shape_for(model) if images.image_size else None
    with tempfile.TemporaryDirectory() as folder, hold_damage_warnings():
        for name in options.formats:
            check_request(Path(folder, name), name, {})
        exports, failures = export_each(
            qmodel, Path(folder), options.formats, data, shape, options={"allow_damage": True}
        )
    doing("Writing the report")
    page = qat.report(qmodel, data, float_model=float_model, exports=exports, max_samples=options.max_samples)
    page.save(output)
    print(f"\n{page}\nThe report is {output}.")
    require_no_failures(failures)
