"""`from_tfmot`: bring a tensorflow-model-optimization model over, and measure it against the original."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import keras

from qat_plugin.calibration.batches import Batches
from qat_plugin.errors import QATError
from qat_plugin.files.keras2.conversion import convert_live, is_keras2_model
from qat_plugin.files.keras2.graph import Converted
from qat_plugin.files.loading import open_file
from qat_plugin.files.tfmot.original import open_with_tfmot, with_agreement
from qat_plugin.files.tfmot.report import TfmotReport
from qat_plugin.files.tfmot.transfer import transfer
from qat_plugin.planning.schemes import Rule, Scheme
from qat_plugin.planning.settings import Settings
from qat_plugin.quantizing.pipeline import quantize_keras3
from qat_plugin.tracing.tracer import trace

_MAX_SAMPLES = 4096


def from_tfmot(
    source: Any,
    *,
    validation_data: Any = None,
    calibration_data: Any = None,
    rules: Sequence[Rule] = (),
    target: str = "tensorrt",
    custom_objects: dict[str, Any] | None = None,
    safe_mode: bool = True,
) -> tuple[keras.Model, TfmotReport]:
    """A quantized Keras 3 model with the weights, bit widths and ranges of a tfmot one, and a report of the changes.

    Args:
        source: A live tfmot model, which is left as it is, or the path of its `.h5` or `.keras` file.
        validation_data: Data on which to compare the two models. For a file, this needs the `tfmot` extra.
        calibration_data: Data for the ranges that tfmot did not learn. It changes no other range.
        rules: Exceptions, which come before the rules that follow from tfmot's wrappers.
        target: As in `quantize`.
        custom_objects: As in `load_model`.
        safe_mode: As in `load_model`.
    """
    settings = Settings(Scheme(), rules)
    is_path = isinstance(source, str | os.PathLike)
    root: object = None
    if is_path:
        root = open_file(source, custom_objects, False, safe_mode)
    elif is_keras2_model(source):
        root = convert_live(source, custom_objects)
    if not (isinstance(root, Converted) and root.marked):
        raise QATError(
            f"from_tfmot takes a model that tfmot quantized or annotated, or its file, but {source!r} has no tfmot "
            "layers. For other models use qat_plugin.load_model and qat_plugin.quantize."
        )
    quantize = partial(quantize_keras3, calibration_data=calibration_data, target=target)
    qmodel, report = transfer(root, settings, quantize)
    if validation_data is None:
        return qmodel, replace(report, not_measured="no validation_data was given")
    graph = trace(qmodel)
    batches = Batches(validation_data, graph, "validation_data", _MAX_SAMPLES)
    if report.without_range:
        return qmodel, replace(report, not_measured="some quantizers have no range")
    try:
        original = open_with_tfmot(Path(source).expanduser(), safe_mode) if is_path else source
    except QATError as reason:
        return qmodel, replace(report, not_measured=f"tfmot did not open the file. {reason}".removesuffix("."))
    return qmodel, with_agreement(report, original, graph, batches)
