"""Run `qat-plugin export`."""

import argparse

from qat_plugin.cli.activity import doing
from qat_plugin.cli.data_files import class_count, read_examples
from qat_plugin.cli.description import Description
from qat_plugin.cli.exports import require_fitting_target, target_for
from qat_plugin.cli.image_options import ImageOptions
from qat_plugin.cli.model_file import as_quantized, open_model
from qat_plugin.cli.options import given, one_or_all
from qat_plugin.cli.paths import require_no_input
from qat_plugin.cli.training.folder import description_of_run
from qat_plugin.data.images import CALIBRATION_SAMPLES
from qat_plugin.errors import QATError, some
from qat_plugin.exporting.pipeline import MAX_VALIDATION_SAMPLES, export
from qat_plugin.exporting.request import format_for
from qat_plugin.layers.lookup import has_ranges


def run(options: argparse.Namespace) -> None:
    for output in filter(None, (options.output, options.save_reference)):
        require_no_input(output, options.model, options.calibration_data, options.validation_data)
    doing("Opening the model")
    model = open_model(options.model, options.allow_code)
    doing("Reading the data")
    calibration, of_calibration = read_examples(
        options.calibration_data, options, model, CALIBRATION_SAMPLES, training=True
    )
    validation, of_validation = read_examples(options.validation_data, options, model, MAX_VALIDATION_SAMPLES)
    description = _description(options, of_validation.completed_by(of_calibration))
    # A wrong number of names should not cost a calibration.
    _require_one_name_each(description.class_names, class_count(model))
    doing("Quantizing")
    qmodel = as_quantized(model, options, calibration, target_for(list(filter(None, [options.format])), options.device))
    format = format_for(qmodel, options.format, options.device)
    require_fitting_target(qmodel, [format])
    if not has_ranges(qmodel):
        raise QATError(f"{options.model} has no activation ranges yet. Pass --calibration-data.")
    doing("Exporting and checking the file")
    report = export(
        qmodel,
        options.output,
        format=format,
        device=options.device,
        validation_data=validation,
        batch_size=one_or_all(options.batch_size),
        input_shape=options.input_shape,
        float16=options.float16,
        allow_fallback=options.allow_fallback,
        allow_damage=options.allow_damage,
        int8_io=options.int8_io,
        int8_weights=options.int8_weights,
        assume_vnni=options.assume_vnni,
        save_reference=options.save_reference,
        **description.options_for(format, options.device, options.output),
    )
    print(report)


def _description(options: argparse.Namespace, of_data: Description) -> Description:
    """The flags come first, then the run that made the model, and then the data."""
    images = ImageOptions(**given(ImageOptions, options))
    scaling = images.scaling() if images.states_scaling else None
    # For arrays that are scaled already, raw says nothing of the model's pixels.
    has_data = options.calibration_data or options.validation_data
    flags = Description(images.class_names, of_data.preprocessing if has_data else scaling)
    return flags.completed_by(description_of_run(options.model)).completed_by(of_data)


def _require_one_name_each(names: list[str] | None, count: int | None) -> None:
    # A single score tells two classes apart.
    if names and count and len(names) not in (count, max(count, 2)):
        raise QATError(f"The model has {count} scores, but {len(names)} names: {some(names)}. Pass --class-names.")
