import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import qat_plugin as qat
from qat_plugin.cli.main import main
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.lookup import target_of
from qat_plugin.numerics.histogram import Histogram
from qat_plugin.numerics.qtype import QType
from tests.exporting.integer_models import wrappers
from tests.shapes import chain, nested_twice_and_frozen
from tests.support import (
    assert_same,
    calibrated,
    crossentropy,
    dense_net,
    error,
    inputs_for,
    learnable_task,
    outputs,
    quantizers,
    randomize,
    reloaded,
    residual_net,
)

BYTE, NIBBLE = (QType(bits, unsigned=True, asymmetric=True) for bits in (8, 4))


@pytest.mark.parametrize("method", ["max", "percentile", "mse"])
def test_a_histogram_finds_both_ends(method):
    values, histogram = np.random.default_rng(0).uniform(-1, 3, 10_000), Histogram()
    histogram.add(values, values.min()[None], values.max()[None])
    scale, zero_point = histogram.scale_and_zero_point(BYTE, method, 99.99)
    assert (scale * 255, zero_point) == pytest.approx((4, 64), rel=0.03)


def test_gradients_pass_inside_the_shifted_range_and_reach_a_learned_scale():
    quantizer = ActivationQuantizer(NIBBLE, "", learned=True)
    quantizer.set_scale(0.5, 3)
    x = tf.constant([[-2.0, -1.3, 0.0, 5.9, 6.5]])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = quantizer(x)
    by_x, by_gain = tape.gradient(y, [x, quantizer.gain])
    np.testing.assert_allclose(y, [[-1.5, -1.5, 0, 6, 6]])
    np.testing.assert_array_equal(by_x, [[0, 1, 1, 1, 0]])
    assert float(by_gain) * 10 == pytest.approx(-1.5 - 0.2 + 0.1 + 6, rel=1e-4)


def test_training_batches_set_the_zero_point_and_a_stray_one_leaves_it():
    quantizer, x = ActivationQuantizer(BYTE, ""), np.linspace(-1, 3, 64, dtype="float32")[None]
    for batch in x, x, -100 * x, x * np.nan:
        quantizer(batch, training=True)
    assert quantizer.ends() == pytest.approx((-1, 3), abs=0.02)


@pytest.mark.slow_after(1)
@pytest.mark.once
@pytest.mark.parametrize(
    ("target", "scheme", "policy"), [("litert", "w4a4", None), ("onnxruntime", "w8a8", "mixed_float16")]
)
def test_it_learns_without_calibration(target, scheme, policy):
    x, y = learnable_task()
    qmodel = qat.quantize(residual_net(), scheme, target=target, dtype_policy=policy)
    qmodel.compile(keras.optimizers.Adam(0.02), crossentropy(), metrics=["accuracy"])
    qmodel.fit(x, y, epochs=5, verbose=0)
    assert qmodel.evaluate(x, y, verbose=0)[1] > 0.9


@pytest.mark.once
@pytest.mark.parametrize("build", [residual_net, nested_twice_and_frozen])
@pytest.mark.filterwarnings("ignore:Quantization damages")
def test_the_model_rounds_its_biases_as_the_frozen_one_does_also_once_reloaded(build, tmp_path):
    """With so few bits, unrounded biases would change many integer values."""
    qmodel, x = calibrated(randomize(build()), qat.Scheme(weight_bits=3, activation_bits=3), target="litert")
    loaded = reloaded(qmodel, tmp_path)
    assert target_of(loaded).name == "litert"
    assert_same(outputs(qmodel, x), outputs(loaded, x))
    for model in qmodel, loaded:
        randomize(model, seed=1)
        assert error(outputs(qat.freeze(model), x), outputs(model, x)) < 1e-5
    assert len(loaded.weights) == len(qmodel.weights)


@pytest.mark.once
def test_a_shared_quantizer_survives_saving_and_follows_only_its_first_tensor(tmp_path):
    model = chain((8, 8, 3), layers.AveragePooling2D(4), layers.Conv2D(2, 1))
    qmodel, x = reloaded(qat.quantize(model, target="litert"), tmp_path), inputs_for(model)
    qmodel(x, training=True)
    assert next(iter(quantizers(qmodel).values())).ends() == pytest.approx((x.min(), x.max()), abs=0.03)


@pytest.mark.once
def test_retargeting_keeps_the_trained_integer_values_scales_and_four_bit_ranges():
    source, x = calibrated(scheme="w4a4", rules=[qat.Rule("project", weight_bits=3, activation_bits=4)])
    for layer in source.layers:
        if getattr(layer, "gain", None) is not None:
            layer.gain.assign(layer.gain + 0.01)
    learned, before, moved = quantizers(source)["depthwise.quant"].ends(), outputs(source, x), source
    for target, name in (
        ("litert", "depthwise.activation"),
        ("onnxruntime", "depthwise.activation"),
        ("tensorrt", "depthwise"),
    ):
        moved = qat.quantize(moved, target=target, calibration_data=x)
        assert target_of(moved).name == target
        assert quantizers(moved)[f"{name}.quant"].ends() == pytest.approx(learned)
        for layer, wrapper in wrappers(source).items():
            assert_same(wrapper.qvalues_and_scales(), wrappers(moved)[layer].qvalues_and_scales())
    assert set(quantizers(moved)) >= set(quantizers(source))
    assert_same(before, outputs(source, x))


def test_retargeting_does_not_take_a_layers_name_for_a_pattern():
    model = chain((6,), layers.Dense(4, name="a[1]"), layers.Dense(3, name="a1"))
    source = qat.quantize(model, rules=[qat.Rule("a1", weight_bits=5)])
    moved = qat.quantize(source, target="onnxruntime")
    assert {name: wrapper.qtype.bits for name, wrapper in wrappers(moved).items()} == {"a[1]": 8, "a1": 5}


@pytest.mark.once
def test_retargeting_takes_no_new_scheme_and_no_frozen_model():
    qmodel, _ = calibrated(dense_net())
    with pytest.raises(qat.QATError, match="already quantized, for tensorrt"):
        qat.quantize(qmodel, "w4a8", target="litert")
    with pytest.raises(qat.QATError, match="before freeze"):
        qat.quantize(qat.freeze(qmodel), target="litert")


@pytest.mark.once
def test_the_command_line_retargets_and_exports(tmp_path, capsys):
    qmodel, x = calibrated(dense_net())
    qmodel.save(source := tmp_path / "model.keras")
    np.savez(data := tmp_path / "data.npz", x=x)
    options = "--format", "litert", "--target", "litert", "--int8-io", "--calibration-data", str(data)
    assert not main(["export", str(source), str(tmp_path / "model.tflite"), *options])
    assert "int8, scale" in capsys.readouterr().out
