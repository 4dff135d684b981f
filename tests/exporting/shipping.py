"""Take a model to a target's own format, with every check that `export` has."""

import contextlib
from unittest import mock

import keras

import qat_plugin as qat
from qat_plugin.exporting.verify import agreement
from tests.support import error, inputs_for, outputs

FORMATS = {"tensorrt": "onnx", "onnxruntime": "onnx", "litert": "litert"}


def side_by_side(builders, shape, **options):
    """One model with an output for each builder, which saves most of an export's cost."""
    x = keras.Input(shape, **options)
    return keras.Model(x, {name: build(x) for name, build in builders.items()})


def shipped(model, target, folder, x=None, scheme="w8a8", rules=(), limit=0.06, **options):
    """The quantized model and the report. The file is compared with that model, and that model with the float one."""
    x = inputs_for(model) if x is None else x
    qmodel = qat.quantize(model, scheme, calibration_data=x, target=target, rules=rules)
    errors = [error([a], [b]) for a, b in zip(outputs(model, x), outputs(qmodel, x), strict=True)]
    assert max(errors) < limit, dict(zip(model.output_names, errors, strict=True))
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(agreement, "_costs", return_value={}))
        report = qat.export(qmodel, folder / "file", format=FORMATS[target], validation_data=x, **options)
    assert "match" in report.details["Layer by layer"]
    return qmodel, report


def assert_strips_to(model, qmodel, x):
    stripped = qat.strip(qmodel)
    assert sorted(type(layer).__name__ for layer in stripped.layers) == sorted(type(x).__name__ for x in model.layers)
    assert error(outputs(model, x), outputs(stripped, x)) < 1e-5
