"""Calibrating and training in blocks, FP8 and NVFP4, through adapters, and with outliers."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import qat_plugin as qat
from qat_plugin.calibration import ranges
from tests.shapes import chain
from tests.support import assert_same, calibrated, error, inputs_for, once, outputs, quantizers, reloaded, wrappers
from tests.transformers import encoder, language_model, token_ids


def distil(qmodel, model, x, rate=1e-4, epochs=8, **options):
    qmodel.compile(keras.optimizers.Adam(rate), **options)
    callbacks = [qat.callbacks.Distillation(model), qat.callbacks.QuantizationSchedule()]
    qmodel.fit(x, batch_size=8, epochs=epochs, callbacks=callbacks)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("scheme", "policy", "xla"),
    [
        ("w4-block", None, False),
        once("nvfp4", "mixed_float16", False),
        once("fp8", "mixed_bfloat16", True),
        once("w4-block", "mixed_float16", True),
    ],
)
def test_a_format_trains_and_is_the_same_when_saved_and_frozen(scheme, policy, xla, tmp_path):
    model = encoder(length=6)
    qmodel, x = calibrated(model, scheme, dtype_policy=policy)
    before, weights = error(outputs(model, x), outputs(qmodel, x)), qmodel.trainable_weights
    first = [weight.numpy() for weight in weights]
    distil(qmodel, model, x, 3e-5, jit_compile=xla)
    # A key's bias has no effect on the softmax.
    assert all((a != b).numpy().any() for a, b in zip(weights, first, strict=True) if "bias" not in a.path)
    trained = outputs(qmodel, x)
    assert error(outputs(model, x), trained) < before * (1 if scheme == "w4-block" else 1.3)
    assert_same(trained, outputs(reloaded(qmodel, tmp_path), x))
    frozen = qat.freeze(qmodel)
    assert_same(outputs(frozen, x), outputs(reloaded(frozen, tmp_path), x))
    in_float32, _ = calibrated(model, scheme)
    in_float32.set_weights(qmodel.get_weights())
    assert error(outputs(in_float32, x), outputs(frozen, x)) < 1e-5
    # In 16 bits some values round the other way, and on few examples their effect varies with the CPU.
    many = inputs_for(model, 256)
    assert error(outputs(qmodel, many), outputs(frozen, many)) < (0.1 if policy else 1e-5)
    assert error(outputs(model, x), outputs(qat.strip(qmodel), x)) < 1.5 * before


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [once("fp8"), once("nvfp4"), once("w4-block"), "w4a8"])
def test_a_language_model_trains_on_batches_of_any_size_and_length(scheme):
    model = language_model()
    batches = tf.data.Dataset.from_generator(
        lambda: (token_ids(count, 3 * count) for count in (2, 5)), output_signature=tf.TensorSpec((None, None), "int32")
    )
    qmodel = qat.quantize(model, scheme, calibration_data=batches)
    qmodel.compile(keras.optimizers.Adam(1e-5), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert np.isfinite(qmodel.fit(batches.map(lambda ids: (ids, ids))).history["loss"]).all()
    on_any_shape = tf.function(qmodel, input_signature=[batches.element_spec])
    assert error(outputs(qmodel, ids := token_ids(3, 7)), [on_any_shape(ids).numpy()]) < 0.02


@pytest.mark.parametrize("scheme", ["w4-block", "nvfp4"])
def test_calibration_rounds_better_than_to_nearest(scheme):
    model = chain((4,), layers.Dense(128), layers.Dense(128, name="inner"), layers.Dense(8))
    rules = [qat.Rule("*", activation_bits=None)]
    qmodel, x = qat.quantize(model, scheme, rules=rules), inputs_for(model, 512)
    nearest = error(outputs(model, x), outputs(qmodel, x))
    qat.calibrate(qmodel, x)
    assert error(outputs(model, x), outputs(qmodel, x)) < nearest / 2


@pytest.mark.slow
@pytest.mark.once
def test_blocks_move_to_another_target_and_have_a_report():
    model = encoder(128, length=6)
    qmodel, x = calibrated(model, "w4-block")
    assert_same(outputs(qmodel, x), outputs(qat.quantize(qmodel, target="litert"), x))
    for scheme in "w4-block", "nvfp4":
        qmodel, x = calibrated(model, scheme)
        rules = qat.report(qmodel, x, float_model=model).rules
        better = qat.quantize(model, scheme, rules=rules, calibration_data=x)
        assert error(outputs(model, x), outputs(better, x)) < error(outputs(model, x), outputs(qmodel, x))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("scheme", ["w4-block", "w8a8"])
def test_adapters_train_through_the_rounding_and_merge_into_the_integer_values(scheme, tmp_path):
    model = chain((8,), layers.Dense(128), layers.Dense(16, name="inner"), layers.Dense(3))
    for layer in model.layers:
        layer.trainable = layer.name == "inner"
    model.get_layer("inner").enable_lora(2, lora_alpha=4)
    qmodel, x = calibrated(model, scheme)
    inner = wrappers(qmodel)["inner"]
    kernel, qvalues = inner.kernel.numpy(), inner.qvalues_and_scales()[0]
    qmodel.compile(keras.optimizers.Adam(0.02), "mse")
    losses = qmodel.fit(x, x[:, :3], epochs=20).history["loss"]
    assert losses[-1] < losses[0] / 2
    np.testing.assert_array_equal(inner.kernel, kernel)
    assert (inner.qvalues_and_scales()[0] != qvalues).mean() > 0.2
    for twin in reloaded(qmodel, tmp_path), qat.freeze(qmodel):
        np.testing.assert_array_equal(wrappers(twin)["inner"].qvalues_and_scales()[0], inner.qvalues_and_scales()[0])
        assert error(outputs(qmodel, x), outputs(twin, x)) < 1e-5


@pytest.mark.parametrize("scheme", ["w8", "w4"])
def test_a_lookup_rounds_its_rows_as_the_tied_head_and_the_file_do(scheme):
    table, ids = wrappers(qat.quantize(language_model(), scheme, calibration_data=token_ids()))["table"], token_ids()
    values = table.quantized_kernel().values()
    np.testing.assert_allclose(table(ids), values[ids], rtol=1e-6)
    np.testing.assert_allclose(table(np.eye(64, dtype="float32"), reverse=True), values.T, rtol=1e-6)
    with tf.GradientTape() as tape:
        rows = table(ids, training=True)
    assert isinstance(tape.gradient(rows, table.kernel.value), tf.IndexedSlices)


def with_outliers(*readers):
    """Four channels of the norm are a hundred times the others, and the kernels behind it make up for that."""
    x, norm = keras.Input((6, 64)), layers.LayerNormalization(name="norm")
    normed = norm(layers.Dense(64)(x))
    model = keras.Model(x, layers.Concatenate()([reader(normed) for reader in readers]))
    sizes = np.where(np.arange(64) < 4, 100.0, 1.0)
    norm.gamma.assign(sizes)
    for reader in filter(lambda reader: reader.weights, readers):
        reader.kernel.assign(reader.kernel / sizes[:, None].astype("float32"))
    return model


@pytest.mark.filterwarnings("ignore:Quantization damages")
def test_outlier_channels_move_into_the_kernels_and_the_float_function_stays(monkeypatch):
    model = with_outliers(layers.Dense(16), layers.Dense(16))
    qmodel, x = calibrated(model)
    assert_same(outputs(model, x), outputs(qat.strip(qmodel), x))
    assert sum(row.note.startswith("smoothed") for row in qat.summary(qmodel).rows) == 2
    gamma = qmodel.get_layer("norm").gamma.numpy()
    qat.calibrate(qmodel, x)
    np.testing.assert_array_equal(qmodel.get_layer("norm").gamma, gamma)
    monkeypatch.setattr(ranges, "sites_of", lambda _: [])
    monkeypatch.setattr(ranges, "mend", lambda *_, **__: None)
    plain, _ = calibrated(model)
    assert error(outputs(model, x), outputs(qmodel, x)) < error(outputs(model, x), outputs(plain, x)) / 3


@pytest.mark.filterwarnings("ignore:Quantization damages")
def test_a_norm_that_more_than_kernels_read_keeps_its_weights():
    model = with_outliers(layers.Dense(16), layers.Activation("tanh"))
    assert_same(model.get_layer("norm").get_weights(), calibrated(model)[0].get_layer("norm").get_weights())


@pytest.mark.once
@pytest.mark.slow
def test_attention_whose_weights_round_to_zero_goes_float_as_a_whole():
    """The first token draws half of all attention, and sets the range for the 399 others."""
    x, attention = keras.Input((400, 4)), layers.MultiHeadAttention(1, 16, name="attention")
    model = keras.Model(x, attention(x, x))
    data = np.random.default_rng(0).uniform(0, 1, (4, 400, 4)).astype("float32")
    data[..., 0], data[:, 0, 0], data[..., 1] = 0, 1, 1
    weights = attention.get_weights()
    weights[0][:], weights[2][:] = 0, 0
    weights[0][1, 0, 0], weights[2][0, 0, 0] = 4, 6
    attention.set_weights(weights)
    qmodel = qat.quantize(model, calibration_data=data)
    mended = [row for row in qat.summary(qmodel).rows if row.mend]
    assert [row.activation_bits for row in mended] == [None] * 4
    assert any("the small weights of attention" in row.note for row in mended)
    assert error(outputs(model, data), outputs(qmodel, data)) < 0.03


class Feedforward(keras.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.dropout, self.down = layers.Dense(8, "relu"), layers.Dropout(0.1), layers.Dense(4)

    def call(self, x):
        return self.dropout(self.down(self.dropout(self.up(x))))


def test_a_dropout_that_serves_two_tensors_rounds_only_the_one_that_a_kernel_reads():
    model = chain((4,), Feedforward())
    model.layers[-1].down.kernel.assign(model.layers[-1].down.kernel * 300)
    qmodel, x = calibrated(model, keep_class=True)
    assert len(quantizers(qmodel)) == 2
    assert error(outputs(model, x), outputs(qmodel, x)) < 0.03


def test_the_float_models_weights_can_be_freed():
    model = encoder(length=6)
    qmodel, kernel = qat.quantize(model, keep_class=True), weakref.ref(model.get_layer("block_up").kernel)
    del model
    gc.collect()
    assert kernel() is None
    assert qmodel.get_layer("block_up").kernel.shape == (64, 128)
