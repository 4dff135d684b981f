"""`per_channel=False` is one scale in the file, also behind a batch norm."""

import keras
import numpy as np
import pytest

import qat_plugin as qat
from tests.quantizing.test_freezing import awkward_net
from tests.shapes import called_twice_on_different_ranges
from tests.support import (
    assert_same,
    calibrated,
    crossentropy,
    error,
    learnable_task,
    once,
    outputs,
    randomize,
    residual_net,
    wrappers,
)

pytestmark = pytest.mark.allow_minor_warnings

EIGHT = qat.Scheme(per_channel=False)
FOUR = qat.Scheme(weight_bits=4, per_channel=False, adaptive_rounding=True)


def assert_one_scale_and_the_same_results(qmodel, x):
    frozen = qat.freeze(qmodel)
    assert {wrapper.qvalues_and_scales()[1].size for wrapper in wrappers(frozen).values()} == {1}
    assert error(outputs(qmodel, x), outputs(frozen, x)) < 0.01
    return frozen


@pytest.mark.parametrize(("target", "scheme"), [("litert", EIGHT), once("onnxruntime", FOUR)])
def test_the_kernel_trains_with_the_norms_scale_and_ships_those_integers(target, scheme, tmp_path):
    model = awkward_net()
    qmodel, x = calibrated(model, scheme, target=target)
    frozen = assert_one_scale_and_the_same_results(qmodel, x)
    assert not [layer for layer in frozen.layers if layer.name.endswith("_bn")]
    for name, wrapper in wrappers(frozen).items():
        assert_same(np.abs(wrapper.qvalues_and_scales()[0]), np.abs(wrappers(qmodel)[name].qvalues_and_scales()[0]))
    assert error(outputs(model, x), outputs(qmodel, x)) < (0.05 if scheme is EIGHT else 0.3)
    qat.export(qmodel, tmp_path / "file", format="litert" if target == "litert" else "onnx", validation_data=x)


@pytest.mark.slow
@pytest.mark.once
def test_it_learns_from_gammas_of_zero():
    x, y = learnable_task()
    model = residual_net()
    model.get_layer("project_bn").gamma.assign(np.zeros(8))
    qmodel = qat.quantize(model, FOUR, target="litert", calibration_data=x)
    qmodel.compile(keras.optimizers.Adam(0.02), crossentropy(), metrics=["accuracy"])
    qmodel.fit(x, y, epochs=5, verbose=0)
    assert qmodel.evaluate(x, y, verbose=0)[1] > 0.9
    assert np.abs(qmodel.get_layer("project_bn").gamma).max() > 0.05
    assert_one_scale_and_the_same_results(qmodel, x)


@pytest.mark.once
def test_a_kernel_before_two_different_norms_leaves_them_apart():
    assert_one_scale_and_the_same_results(
        *calibrated(randomize(called_twice_on_different_ranges()), EIGHT, target="litert")
    )


@pytest.mark.once
@pytest.mark.parametrize(("first", "second"), [("tensorrt", "litert"), ("litert", "tensorrt")])
def test_retargeting_keeps_the_integers_and_the_one_scale(first, second):
    source, x = calibrated(scheme=FOUR, target=first)
    moved = qat.quantize(source, target=second, calibration_data=x)
    for name in "stem", "project":
        assert_same(wrappers(source)[name].qvalues_and_scales(), wrappers(moved)[name].qvalues_and_scales())
    assert_one_scale_and_the_same_results(moved, x)
