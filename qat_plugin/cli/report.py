"""Run `qat-plugin report`."""

import argparse
import tempfile
from pathlib import Path

import qat_plugin as qat
from qat_plugin.analysis.scoring import scored_count
from qat_plugin.cli.activity import doing
from qat_plugin.cli.data_files import first_images, read_examples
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
from qat_plugin.tracing.tasks import compile_like


def run(options: argparse.Namespace) -> None:
    output = options.output.expanduser()
    require_no_input(output, options.model, options.data, options.float_model, options.calibrated_model)
    check_destination(output, is_folder=False)
    doing("Opening the model")
    # The page has the metrics that it is compiled with.
    model = open_model(options.model, options.allow_code, compile=True)
    float_model = None if is_quantized(model) else model
    if options.float_model:
        float_model = open_model(options.float_model, options.allow_code, compile=True)
    calibrated_model = open_model(options.calibrated_model, options.allow_code) if options.calibrated_model else None
    doing("Reading the data")
    data, _ = read_examples(
        options.data, options, model, max(scored_count(options.max_samples) or 0, CALIBRATION_SAMPLES)
    )
    ready = is_quantized(model) and has_ranges(model) and options.target in (None, target_of(model).name)
    doing("Quantizing")
    # The report tells of any damage, once.
    with hold_damage_warnings():
        qmodel = as_quantized(
            model, options, None if ready else first_images(data, CALIBRATION_SAMPLES), target_for(options.formats)
        )
    if calibrated_model is None and not is_quantized(model):
        calibrated_model = qmodel
    if options.formats and not qmodel.compiled and (compiled := model if model.compiled else float_model):
        # So that the files get the same scores.
        compile_like(qmodel, compiled)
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
    page = qat.report(
        qmodel,
        data,
        float_model=float_model,
        calibrated_model=calibrated_model,
        exports=exports,
        max_samples=options.max_samples,
    )
    page.save(output)
    print(f"\n{page}\nThe report is {output}.")
    require_no_failures(failures)
