"""What the structure of a model says must not be rounded: masked scores, last probabilities and ids."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from keras import layers, ops

import qat_plugin as qat
from tests.exporting.shipping import shipped, side_by_side
from tests.exporting.tflite_files import types_at_the_ends, versions
from tests.support import error, outputs, reloaded

RNG = np.random.default_rng(0)
LOWER = np.tril(np.ones((5, 5), "float32"))
CAUSAL = (1 - LOWER) * -1e9


def written_out(x):
    powers = ops.exp(x - ops.max(x, -1, keepdims=True))
    return powers / ops.sum(powers, -1, keepdims=True)


def selected(both):
    scores, mask = both
    return tf.where(mask[:, None] > 0, scores, -1e9)


# From the scores and a mask of zeros and ones to the weights.
SPELLINGS = {
    "constant": lambda s, _: ops.softmax(s + CAUSAL),
    "of 100": lambda s, _: ops.softmax(s - 100 * (1 - LOWER)),
    "infinite": lambda s, _: ops.softmax(s + np.where(LOWER, 0, -np.inf).astype("float32")),
    "scaled after": lambda s, _: layers.Activation("softmax")(ops.cast((s + CAUSAL) / 2, "float32")),
    "computed": lambda s, m: ops.softmax(layers.Add()([s, (1 - m[:, None]) * -1e4])),
    "subtracted": lambda s, m: ops.softmax(s - 1e9 * (1 - m[:, None])),
    "blended": lambda s, m: ops.softmax(s * m[:, None] + (m[:, None] - 1) * 1e9),
    "compared": lambda s, m: ops.softmax(s + ops.cast(ops.equal(m, 0), "float32")[:, None] * -1e9),
    "selected": lambda s, m: ops.softmax(ops.where(m[:, None] > 0, s, -1e9)),
    "in a Lambda": lambda s, m: ops.softmax(layers.Lambda(selected)([s, m])),
    "all in a Lambda": lambda s, m: layers.Lambda(lambda both: tf.nn.softmax(selected(both)))([s, m]),
    "argument": lambda s, m: layers.Softmax()(s, mask=m[:, None]),
    "written out": lambda s, _: written_out(s + CAUSAL),
}


def attending(spellings, x, mask):
    """The scores come from a dense layer, which writes integers for ONNX Runtime too."""
    scores = layers.Dense(5)(x)
    return {name: layers.Dense(2)(weights_of(scores, mask)) for name, weights_of in spellings.items()}


def masked_inputs():
    mask = (np.arange(5) < RNG.integers(1, 6, (32, 1))).astype("float32")
    return [keras.Input((5, 3)), keras.Input((5,))], [RNG.normal(size=(32, 5, 3)).astype("float32"), mask]


@pytest.mark.parametrize("target", ["litert", "onnxruntime"])
def test_a_mask_never_shares_a_range_with_the_scores(target, tmp_path):
    inputs, x = masked_inputs()
    model = keras.Model(inputs, attending(SPELLINGS, *inputs))
    _, report = shipped(model, target, tmp_path, x)
    assert len(report.integer_layers) == 1 + len(SPELLINGS)


class WithStoredMask(keras.Layer):
    def build(self, shape):
        self.first, self.last = layers.Dense(5), layers.Dense(2)
        self.mask = self.add_weight((5, 5), keras.initializers.Constant(CAUSAL), trainable=False)

    def call(self, x, additive):
        scores = self.first(x)
        return self.last(tf.nn.softmax(scores + self.mask) + tf.nn.softmax(scores + additive[:, None]))


def test_masks_in_a_block_that_stays_and_an_int8_file_that_takes_one(tmp_path):
    inputs, (x, mask) = masked_inputs()
    model = keras.Model(inputs, WithStoredMask()(*inputs))
    _, report = shipped(model, "litert", tmp_path, [x, (mask - 1) * 1e4], int8_io=True)
    assert types_at_the_ends((tmp_path / "file").read_bytes()) == ["INT8", "FLOAT32", "INT8"]
    assert all("a mask" in reason for reason in report.float_layers.values())


def test_a_small_bias_before_a_softmax_stays_integer(tmp_path):
    inputs, x = masked_inputs()
    model = keras.Model(inputs[0], attending({"biased": lambda s, _: ops.softmax(s + LOWER)}, *inputs))
    assert not shipped(model, "litert", tmp_path, x[0])[1].float_layers


@pytest.mark.parametrize(
    "unknown",
    [
        lambda s, _: ops.softmax(ops.cumsum(s, -1)),
        lambda s, _: ops.softmax(ops.where(s > 0, s, s / 8)),
        lambda s, _: ops.softmax(ops.sort(s + CAUSAL) * ops.sort(s)),
        lambda s, m: ops.softmax(layers.Lambda(lambda both: tf.cumsum(both[0] * both[1][:, None], -1))([s, m])),
        lambda s, _: layers.Lambda(lambda x: tf.nn.softmax(tf.cumsum(x, -1)))(s),
    ],
    ids=["alone", "a choice", "after a mask", "with an input", "with the softmax"],
)
def test_an_unknown_call_that_masks_nothing_needs_allow_fallback(unknown, tmp_path):
    inputs, x = masked_inputs()
    model = keras.Model(inputs, [*attending({"": unknown}, *inputs).values(), layers.Dense(1)(inputs[1] * 2)])
    with pytest.warns(qat.QATWarning, match="export will refuse"):
        qmodel = qat.quantize(model, target="litert", calibration_data=x)
    with pytest.raises(qat.QATError, match="allow_fallback"):
        qat.export(qmodel, tmp_path / "file", format="litert")


def test_an_input_that_kernels_read_too_is_no_mask(tmp_path):
    x = keras.Input((4, 4, 3))
    correction = layers.Conv2D(3, 3)(layers.ZeroPadding2D()(x))
    model = keras.Model(x, layers.Softmax()(x + correction))
    assert not shipped(model, "litert", tmp_path, int8_io=True)[1].float_layers


def rare(x):
    return layers.Dense(2, "sigmoid", bias_initializer=keras.initializers.Constant(-7.5))(x)


def many(x):
    return layers.Dense(600, "softmax")(x)


LAST = {
    "rare": rare,
    "many": many,
    "moved": lambda x: layers.Reshape((20, 30))(many(x)),
    "cast": lambda x: layers.Activation("linear", dtype="float32")(ops.cast(many(x), "float32")),
    "best": lambda x: ops.top_k(many(x), 2)[0],
}


def test_last_probabilities_are_not_rounded(tmp_path):
    mean = {"mean": lambda x: ops.matmul(layers.Flatten()(many(x)), np.linspace([0], [1], 600, dtype="float32"))}
    qmodel, report = shipped(side_by_side(LAST | mean, (4,)), "litert", tmp_path)
    assert report.relative_error < 0.01
    assert not any("prescribes" in row.note for row in qat.summary(qmodel).rows)


@pytest.mark.filterwarnings("ignore:Quantization damages")
def test_int8_outputs_are_rounded_in_integer_ops(tmp_path):
    x = RNG.normal(size=(16, 4)).astype("float32")
    qmodel = qat.quantize(side_by_side(LAST, (4,)), target="litert", calibration_data=x)
    assert not qat.export(qmodel, tmp_path / "file", format="litert", int8_io=True, allow_damage=True).float_layers
    assert "DEQUANTIZE" not in versions((tmp_path / "file").read_bytes())


@keras.saving.register_keras_serializable("fine_values")
class Words(keras.Layer):
    def build(self, shape):
        self.rows, self.table, self.dense = layers.Reshape((3, 2)), layers.Embedding(5000, 4), layers.Dense(4)

    def call(self, ids):
        return self.dense(self.table(tf.reverse(self.rows(ids), [1])))


IDS = {
    "plain": lambda x: layers.Embedding(5000, 4)(x),
    "moved": lambda x: layers.Embedding(5000, 4)(layers.Reshape((3, 2))(x + 1)),
    "by step": lambda x: layers.TimeDistributed(layers.Embedding(5000, 4))(layers.Reshape((3, 2))(x)),
    "beside features": lambda x: layers.Embedding(5000, 4)(layers.Concatenate()([x, layers.Dense(1)(x * 0)])[:, :6]),
    "kept": lambda x: Words()(x),
}


@pytest.mark.parametrize(("policy", "keep_class"), [("mixed_float16", False), ("mixed_bfloat16", True)])
def test_ids_keep_their_rows_in_training(policy, keep_class, tmp_path):
    model, ids = side_by_side(IDS, (6,)), RNG.integers(2100, 4990, (8, 6)).astype("float32")
    qmodel = qat.quantize(model, calibration_data=ids, dtype_policy=policy, keep_class=keep_class)
    for each in qmodel, reloaded(qmodel, tmp_path):
        found = each(ids, training=True)
        assert all(error([rows], [np.float32(found[name])]) < 0.05 for name, rows in model.predict(ids).items())


@keras.saving.register_keras_serializable("fine_values")
class Tagger(keras.Model):
    """Its code mixes an input with the results of layers."""

    def __init__(self, policy, **kwargs):
        super().__init__(**{"dtype": policy, **kwargs})
        self.policy = policy
        self.rows, self.norm = layers.Reshape((6,), dtype=policy), layers.LayerNormalization(dtype=policy)
        self.table, self.dense = layers.Embedding(5000, 4, dtype=policy), layers.Dense(4, dtype=policy)

    def call(self, inputs):
        ids, features = inputs
        return self.dense(self.norm(self.table(self.rows(ids)) + features)) * features

    def get_config(self):
        return {"policy": self.policy}


@pytest.mark.parametrize("keep_class", [True, False])
def test_ids_keep_their_rows_in_a_class_that_was_built_in_16_bits(keep_class, tmp_path):
    x = [RNG.integers(2100, 4990, (8, 6)).astype("float32"), RNG.normal(0, 0.03, (8, 6, 4)).astype("float32")]
    exact, model = Tagger("float32"), Tagger("mixed_float16")
    expected = outputs(exact, x)
    model(x)
    model.set_weights(exact.get_weights())
    qmodel = qat.quantize(model, calibration_data=x, keep_class=keep_class)
    for each in qmodel, reloaded(qmodel, tmp_path):
        assert error(expected, outputs(each, x)) < 0.05
        each.compile("sgd", "mse")
        assert isinstance(each.optimizer, keras.optimizers.LossScaleOptimizer)
    assert model.rows.compute_dtype == "float16"


def test_ids_keep_their_rows_in_a_float16_file(tmp_path):
    model, ids = side_by_side(IDS, (6,)), RNG.integers(2100, 4990, (8, 6)).astype("float32")
    qat.export(qat.quantize(model, calibration_data=ids), tmp_path / "file", format="onnx", float16=True)
    session = onnxruntime.InferenceSession(tmp_path / "file")
    found = session.run(None, {session.get_inputs()[0].name: ids})
    assert all(error([a], [b]) < 0.05 for a, b in zip(outputs(model, ids), found, strict=True))
