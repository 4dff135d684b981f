"""Damage that calibration cannot mend raises one alarm, whose remedy heals the model. Ordinary error raises none."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import qat_plugin as qat
from qat_plugin.guard.diagnosis import Diagnosis
from qat_plugin.in_place.flat_view import trace_quantized
from tests.guard.models import (
    MEANS,
    SPREADS,
    alarm_of_int8_ends,
    detector,
    mends,
    normal,
    off,
    pre_norm_transformer,
    quantized,
    tabular,
)
from tests.shapes import chain
from tests.support import error, once, outputs, randomize, residual_net, throughout


def assert_healthy(model, x, scheme="w8a8", limit=0.08, **options):
    qmodel, alarm = quantized(model, x, scheme, **options)
    assert (alarm, mends(qmodel)) == (None, {})
    assert max(map(off, outputs(model, x), outputs(qmodel, x))) < limit
    return qmodel


def test_scores_beside_pixel_boxes(tmp_path):
    joined, separate, x = detector()
    qmodel, _ = quantized(joined, (batch for batch in np.split(x, 2)), target="litert")
    assert off(outputs(joined, x)[0], outputs(qmodel, x)[0]) < 0.08
    alarm = alarm_of_int8_ends(joined, x, tmp_path)
    assert "the output 'detections' is" in alarm
    assert "the tensor 'detections.quant', and leaves almost no levels for channels 4 to 6" in alarm
    assert alarm.endswith("Return the inputs of 'detections' as separate outputs, and join them outside the model.")
    assert_healthy(separate, x, target="litert")


@pytest.mark.parametrize("scheme", ["w8a8", once("w4a4")])
@pytest.mark.filterwarnings("ignore:Every quantized layer")
def test_raw_features_before_normalization(scheme, tmp_path):
    model, without_normalization, x = tabular()
    assert_healthy(model, x, scheme, target="litert")
    alarm = alarm_of_int8_ends(model, x, tmp_path, scheme)
    assert "the tensor 'raw.quant', and leaves almost no levels for channels 1, 2" in alarm
    assert "move a Normalization layer out of it" in alarm
    assert_healthy(without_normalization, (x - MEANS) / SPREADS, scheme, target="litert")


@pytest.mark.slow_after(1)
@pytest.mark.once
@pytest.mark.parametrize(
    ("shape", "scale", "offset", "words"),
    [
        ((3,), [100, 100, 0.1], 0, "off in channel 2"),
        ((5, 3), [[100], [100], [0.1], [100], [100]], 0, "off in position 2"),
        ((1,), 1, 1000, "no levels for all values"),
    ],
)
def test_an_output_whose_parts_differ_in_size(shape, scale, offset, words, tmp_path):
    x = normal(64, *shape[:-1], 6)
    standardized = chain(x.shape[1:], layers.Dense(8, activation="relu"), layers.Dense(shape[-1]))
    model = keras.Model(standardized.input, layers.Rescaling(np.float32(scale), offset)(standardized.output))
    assert_healthy(model, x, target="litert")
    alarm = alarm_of_int8_ends(model, x, tmp_path)
    assert words in alarm
    assert "Have the float model return standardized values" in alarm
    assert_healthy(standardized, x, target="litert")


@pytest.mark.slow_after(1)
@pytest.mark.once
@pytest.mark.allow_minor_warnings
@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime"])
@pytest.mark.filterwarnings("ignore:Quantization damages")
def test_outlier_channels_in_a_quantized_residual_stream(target):
    model, x = pre_norm_transformer()
    stream = [qat.Rule(layers.Add, quantize_output=True), qat.Rule("embedding", quantize_output=True)]
    qmodel, alarm = quantized(model, x, target=target, rules=stream)
    assert "leaves almost no levels" in alarm
    assert "Drop that rule" in alarm
    rules = qat.report(qmodel, x).rules
    assert_healthy(model, x, target=target, limit=0.15, rules=[*rules, *stream])


@pytest.mark.once
def test_masks_and_text_pass_through():
    words = layers.TextVectorization(vocabulary=["a", "b", "c"], output_sequence_length=8)
    stack = words, layers.Embedding(5, 8, mask_zero=True), layers.Dense(8), layers.GlobalAveragePooling1D()
    model = chain((1,), *stack, layers.Dense(2), dtype="string")
    x = np.array([["a b"], ["c"], ["b b c"], ["a"]] * 4, object)
    qmodel, alarm = quantized(model, x)
    assert alarm is None
    diagnosis = Diagnosis(trace_quantized(qmodel, "the test"), [x])
    np.testing.assert_allclose(diagnosis.outputs[0], qmodel(tf.constant(x)), atol=1e-6)
    # Without its mask, the mean would be mostly that of the padding.
    assert error([np.asarray(model(tf.constant(x)))], diagnosis.outputs) < 0.03


@pytest.mark.once
def test_too_few_bits():
    model = chain((16,), *(layers.Dense(16, activation="tanh") for _ in range(6)), layers.Dense(4))
    _, alarm = quantized(model, normal(64, 16), qat.Scheme(weight_bits=2, activation_bits=2))
    assert "2 bits are too few" in alarm
    assert 'the scheme "w8a8"' in alarm
    assert_healthy(model, normal(64, 16))


@pytest.mark.once
def test_one_faulty_example_is_not_mended_by_leaving_a_deep_model_in_float():
    model, x = chain((6,), *(layers.Dense(6, kernel_initializer="orthogonal") for _ in range(10))), normal(64, 6)
    qmodel, alarm = quantized(model, np.concatenate([x, 1000 * x[:1]]))
    assert "no levels for 64 of 65 examples" in alarm
    assert "are faulty, calibrate without them" in alarm
    assert not mends(qmodel)
    assert_healthy(model, x)


@pytest.mark.parametrize(("scheme", "target"), [("w8a8", "litert"), ("w4a8", "onnxruntime"), ("w4a4", "tensorrt")])
def test_ordinary_error_is_no_damage(scheme, target):
    model, x = randomize(residual_net()), normal(32, 8, 8, 3)
    qmodel, alarm = quantized(model, x, throughout(scheme), target=target)
    assert (alarm, mends(qmodel)) == (None, {})


def test_starved_channels_that_nothing_reads_are_no_damage():
    model, x = chain((3,), layers.Dense(2, name="only")), normal(64, 3) * SPREADS
    model.get_layer("only").kernel.assign(np.float32([[1, -1], [0, 0], [0, 0]]))
    assert_healthy(model, x)
