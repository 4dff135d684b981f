"""Calibration mends damage with the cheapest change, which the model, its files and its exports all keep."""

import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.layers.mends import Change
from tests.exporting.runtimes import export_for
from tests.guard.models import SPREADS, mends, normal, off, outlier_token, quantized
from tests.shapes import chain
from tests.support import assert_same, once, outputs, reloaded

pytestmark = [pytest.mark.once, pytest.mark.allow_minor_warnings]
CHEAPEST = {"tensorrt": Change.FLOAT, "onnxruntime": Change.WIDE, "litert": Change.WIDE}
# In LiteRT, the last kernel's result is rounded too.
WITH_THE_OUTLIER = {"tensorrt": ["gain.quant"], "onnxruntime": ["gain.quant"], "litert": ["gain.quant", "last.quant"]}


def mended(model, x, scheme="w8a8", limit=0.08, **options):
    qmodel, alarm = quantized(model, x, scheme, **options)
    assert alarm is None
    assert max(map(off, outputs(model, x), outputs(qmodel, x))) < limit
    return qmodel


def assert_exports(qmodel, x, target, folder):
    report = export_for(target, qmodel, folder / "file", validation_data=x)
    assert report.relative_error < 0.02
    assert "match" in report.details["Layer by layer"]
    return report


def raw_regressor():
    """Its kernel makes up for the features' sizes, and so is as uneven as they are."""
    model = chain((3,), layers.Dense(16, name="first"), layers.ReLU(), layers.Dense(1))
    model.get_layer("first").kernel.assign(model.get_layer("first").kernel / SPREADS[:, None])
    return model, normal(256, 3) * SPREADS


def uneven_kernel():
    sizes = np.float32([100, 0.1, 0.1, 0.1])
    norm = layers.BatchNormalization(epsilon=1e-9, moving_variance_initializer=keras.initializers.Constant(sizes**2))
    model = chain((6,), layers.Dense(4, name="uneven"), norm, layers.Dense(2))
    model.get_layer("uneven").kernel.assign(model.get_layer("uneven").kernel * sizes)
    return model, normal(64, 6)


@pytest.mark.parametrize("target", CHEAPEST)
def test_an_outlier_token(target, tmp_path):
    model, x = outlier_token()
    qmodel = mended(model, x, target=target)
    assert mends(qmodel) == dict.fromkeys(WITH_THE_OUTLIER[target], CHEAPEST[target])
    assert CHEAPEST[target].value in assert_exports(qmodel, x, target, tmp_path).details["Mended with"]


def test_litert_has_no_more_than_sixteen_bits():
    assert set(mends(mended(*outlier_token(1000), limit=0.1, target="litert")).values()) == {Change.WIDE}
    qmodel, alarm = quantized(*outlier_token(1e7), target="litert")
    assert '"onnxruntime"' in alarm
    assert not mends(qmodel)


def test_summary_and_the_report_show_the_change_and_its_cost(tmp_path):
    model, x = outlier_token()
    qmodel = mended(model, x)
    (note,) = (row.note for row in qat.summary(qmodel).rows if row.mend)
    assert "almost no levels for positions 1 to 7" in note
    # 16 × 3 multiplications of 6 × 16 + 16 × 3.
    assert "33% of the kernels' work is done in float" in note
    assert "Calibration mended damage, with float for 1 tensor." in repr(qat.summary(qmodel))
    report = qat.report(qmodel, x[:8])
    assert note in repr(report)
    report.save(tmp_path / "report.html")
    assert '<td class="name">gain.quant</td><td>float</td>' in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_range_that_clips_nothing_comes_before_float():
    """The output is all about the rare large values, which the least squared error would clip."""
    x = np.random.default_rng(0).laplace(size=(32, 4096, 1)).astype("float32")
    model = chain(x.shape[1:], layers.Dense(1, kernel_initializer="ones"), layers.GlobalMaxPooling1D())
    assert set(mends(mended(model, x, limit=0.1)).values()) == {Change.FULL_RANGE}


def test_where_sixteen_bits_are_too_few_the_kernel_goes_float_with_its_input(tmp_path):
    model, x = outlier_token(1e7)
    qmodel = mended(model, x, target="onnxruntime")
    assert mends(qmodel) == {"gain.quant": Change.FLOAT, "last": Change.FLOAT}
    assert_exports(qmodel, x, "onnxruntime", tmp_path)


def test_so_does_a_convolution_that_could_write_only_integers(tmp_path):
    stack = layers.Conv1D(2, 1), layers.ReLU(), layers.Conv1D(2, 1, name="writer"), layers.Conv1D(2, 1, name="reader")
    model, x = chain((4, 3), *stack), normal(64, 4, 3)
    model.get_layer("writer").bias.assign([1e6, 0])
    model.get_layer("reader").kernel.assign([[[0, 0], [1, -1]]])
    qmodel = mended(model, x, target="onnxruntime")
    assert mends(qmodel) == dict.fromkeys(["writer", "writer.quant", "reader"], Change.FLOAT)
    assert_exports(qmodel, x, "onnxruntime", tmp_path)


def test_the_last_integer_kernels_get_sixteen_bits_where_float_would_take_them_all():
    model, x = chain((4, 3), layers.Conv1D(2, 1, name="writer"), layers.Conv1D(1, 1, name="reader")), normal(64, 4, 3)
    model.get_layer("writer").set_weights([np.full((1, 3, 2), 3**-0.5), np.float32([3000, 0])])
    model.get_layer("reader").kernel.assign([[[0], [1]]])
    assert mends(mended(model, x, target="onnxruntime")) == {"writer.quant": Change.WIDE}


@pytest.mark.slow
def test_a_quantizer_whose_scale_is_learned_trains_on_with_sixteen_bits():
    model, x = outlier_token()
    qmodel, alarm = quantized(model, x, qat.Scheme(activation_bits=6), target="onnxruntime")
    assert (alarm, mends(qmodel)) == (None, {"gain.quant": Change.WIDE})
    qmodel.compile("sgd", "mse")
    qmodel.fit(x, model(x), verbose=0)
    assert off(outputs(model, x)[0], outputs(qmodel, x)[0]) < 0.15


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("target", "scheme"), [("tensorrt", "w8a8"), ("onnxruntime", "w8a8"), ("onnxruntime", "w7a8")])
def test_a_regressor_that_was_trained_on_raw_features(target, scheme, tmp_path):
    model, x = raw_regressor()
    qmodel = mended(model, x, scheme, target=target)
    assert mends(qmodel)["first"] is Change.FLOAT
    assert_exports(qmodel, x, target, tmp_path)
    assert_same(outputs(qmodel, x), outputs(reloaded(qmodel, tmp_path), x))
    assert_same(model.get_layer("first").get_weights(), qat.strip(qmodel).get_layer("first").get_weights())


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", CHEAPEST)
def test_a_small_branch_that_shares_a_tensor_with_a_large_one(target, tmp_path):
    inputs = keras.Input((6,))
    large, small = layers.Dense(4, name="large")(inputs), layers.Dense(4, name="small")(inputs)
    joined = layers.Concatenate(name="joined")([layers.Rescaling(500.0)(large), small])
    depthwise = layers.DepthwiseConv1D(1, depthwise_initializer="ones", name="each")(layers.Reshape((1, 8))(joined))
    heads = {"large": layers.Dense(2)(depthwise[:, 0, :4]), "small": layers.Dense(2)(depthwise[:, 0, 4:])}
    model, x = keras.Model(inputs, heads), normal(64, 6)
    assert_exports(mended(model, x, target=target), x, target, tmp_path)


def test_one_scale_for_uneven_kernel_channels(tmp_path):
    model, x = uneven_kernel()
    scheme = qat.Scheme(per_channel=False)
    qmodel = mended(model, x, scheme)
    assert mends(qmodel) == {"uneven": Change.PER_CHANNEL}
    assert_exports(qmodel, x, "tensorrt", tmp_path)
    qmodel.save_weights(tmp_path / "m.weights.h5")
    fresh = qat.quantize(model, scheme)
    fresh.load_weights(tmp_path / "m.weights.h5")
    assert_same(outputs(qmodel, x), outputs(fresh, x))


def test_a_small_difference_of_large_values():
    stack = layers.Dense(1, name="difference"), layers.Dense(4, activation="tanh"), layers.Dense(1)
    model, x = chain((2,), *stack), normal(256, 2) * [500, 1] @ np.float32([[1, 1], [0, 1]])
    model.get_layer("difference").kernel.assign([[-1.0], [1.0]])
    assert list(mends(mended(model, x)).values()) == [Change.FLOAT]


@pytest.mark.parametrize(
    ("build", "rule"),
    [
        (outlier_token, qat.Rule("last", activation_bits=8)),
        (uneven_kernel, qat.Rule("uneven", per_channel=False)),
    ],
)
def test_a_rule_is_never_overridden(build, rule, tmp_path):
    model, x = build()
    qmodel, alarm = quantized(model, x, rules=[rule])
    assert "A rule of yours sets the format" in alarm
    loaded = reloaded(qmodel, tmp_path)
    with pytest.warns(qat.QATWarning, match="A rule of yours"):
        qat.calibrate(loaded, x)
    assert not mends(loaded)


def test_a_rule_about_the_kernel_leaves_its_input_to_be_mended():
    assert mends(mended(*outlier_token(), rules=[qat.Rule("last", weight_bits=8)]))


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("target", "saved_in_class", "loaded_in_class"),
    [("litert", False, False), ("tensorrt", True, True), ("onnxruntime", False, True), once("litert", True, True)],
)
def test_the_mends_are_in_the_model_and_in_its_weights(target, saved_in_class, loaded_in_class, tmp_path):
    model, x = outlier_token()
    qmodel = mended(model, x, target=target, keep_class=saved_in_class)
    qmodel.compile("sgd", "mse")
    qmodel.fit(x, model(x), verbose=0)
    expected = outputs(qmodel, x)
    assert off(outputs(model, x)[0], expected[0]) < 0.1
    assert_same(expected, outputs(reloaded(qmodel, tmp_path), x))

    qmodel.save_weights(tmp_path / "m.weights.h5")
    fresh = qat.quantize(model, target=target, keep_class=loaded_in_class)
    fresh(x, training=True)
    fresh.predict(x, verbose=0)
    fresh.load_weights(tmp_path / "m.weights.h5")
    assert mends(fresh) == mends(qmodel)
    np.testing.assert_allclose(fresh.predict(x, verbose=0), expected[0], atol=0.02)


def test_each_calibration_mends_for_its_own_data():
    model, x = chain((6,), layers.Dense(8, activation="relu"), layers.Dense(2)), normal(64, 6)
    qmodel, alarm = quantized(model, np.concatenate([x, 1000 * x[:1]]))
    assert alarm is None
    assert "no levels for 64 of 65 examples" in repr(qat.summary(qmodel).rows)
    with pytest.raises(qat.QATError, match="NaN"):
        qat.calibrate(qmodel, x * np.nan)
    assert mends(qmodel)
    qat.calibrate(qmodel, x)
    assert not mends(qmodel)
    assert off(outputs(model, x)[0], outputs(qmodel, x)[0]) < 0.08


@pytest.mark.parametrize(("source", "target"), [("tensorrt", "litert"), ("litert", "tensorrt")])
def test_another_target_gets_its_own_mends(source, target):
    model, x = outlier_token()
    moved = mended(mended(model, x, target=source), x, target=target)
    assert mends(moved) == dict.fromkeys(WITH_THE_OUTLIER[target], CHEAPEST[target])


def on_raw_features():
    model, x = chain((3,), layers.Dense(16, name="first"), layers.Dense(1)), normal(64, 3) * SPREADS
    model.get_layer("first").kernel.assign(model.get_layer("first").kernel / SPREADS[:, None])
    return model, x


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
def test_a_whole_h5_model_gives_its_mends_with_its_weights(tmp_path):
    model, x = on_raw_features()
    qmodel, fresh = quantized(model, x, target="onnxruntime")[0], qat.quantize(model, target="onnxruntime")
    qmodel.save(tmp_path / "model.h5")
    fresh.load_weights(tmp_path / "model.h5")
    assert mends(fresh) == mends(qmodel) != {}
    assert_same(outputs(qmodel, x), outputs(fresh, x))


@pytest.mark.once
@pytest.mark.parametrize("target", ["onnxruntime", "litert"])
def test_weights_alone_take_their_mends_to_another_target(target, tmp_path):
    model, x = on_raw_features()
    qmodel = quantized(model, x, "w8")[0]
    moved = qat.quantize(qmodel, target=target)
    assert mends(moved) == mends(qmodel) != {}
    assert export_for(target, moved, tmp_path / "file", validation_data=x).relative_error < 0.02
