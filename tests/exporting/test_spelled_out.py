"""The calls that LiteRT does in several integer ops."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import qat_plugin as qat
from tests.exporting.shipping import assert_strips_to, shipped, side_by_side
from tests.support import error, inputs_for, once, outputs, randomize, reloaded


def other(x):
    return layers.Dense(x.shape[-1])(x)


def between_kernels(calls):
    return {name: lambda x, call=call: layers.Dense(2)(call(other(x))) for name, call in calls.items()}


def twice(layer):
    return lambda x: layer(layer(x) * x)


def with_scores(x):
    result, scores = layers.MultiHeadAttention(2, 3, dropout=0.1)(x, other(x), return_attention_scores=True)
    return layers.Concatenate()([result, scores[:, 0]])


def usual():
    return {
        "norm": layers.LayerNormalization(),
        "attention": lambda x: layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True),
    }


def norms():
    return {
        "shared": twice(layers.LayerNormalization([1, 2], center=False)),
        "rms": layers.RMSNormalization(),
        "groups": layers.GroupNormalization(2),
        "unit": layers.UnitNormalization(),
        "bare": ops.layer_normalization,
        "cosine": lambda x: layers.Dot(1, normalize=True)([x[:, 0], x[:, 1]]),
        "variance": lambda x: ops.var(x, 1),
        "deviation": lambda x: ops.std(x, -1, keepdims=True),
        "length": lambda x: ops.norm(x, axis=-1),
    }


def others():
    return {
        "quotient": lambda x: x / (abs(other(x)) + 1),
        "logarithms": lambda x: layers.Dense(5, "log_softmax")(x),
        "average": lambda x: layers.Average()([x, other(x), other(x)]),
        "largest": lambda x: layers.Maximum()([x, other(x), other(x)]),
        "scores": with_scores,
        "luong": lambda x: layers.Attention(use_scale=True)([x, other(x)], use_causal_mask=True),
    }


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("calls", [usual, once(norms), once(others)])
def test_they_are_integer_and_can_be_put_back(calls, tmp_path):
    model = randomize(side_by_side(between_kernels(calls()), (6, 8)))
    qmodel, report = shipped(model, "litert", tmp_path, device="npu")
    assert not report.float_layers
    assert f" {len(model.outputs)} DEQUANTIZE" in f" {report.details['Ops']}"
    assert_strips_to(model, reloaded(qmodel, tmp_path), inputs_for(model))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")
@pytest.mark.parametrize(
    ("length", "dropout", "scheme"), [(6, 0.1, "w8a8"), once(40, 0.0, "w8a8"), once(6, 0.0, "w8a16")]
)
def test_a_transformer_on_padded_tokens(length, dropout, scheme, tmp_path):
    ids = keras.Input((length,), dtype="int32")
    x = layers.Embedding(50, 8, keras.initializers.RandomNormal(stddev=1), mask_zero=True)(ids)
    y = layers.LayerNormalization()(x)
    x = layers.Add()([x, layers.MultiHeadAttention(2, 4, dropout=dropout)(y, y)])
    x = layers.Add()([x, layers.Dense(8)(layers.Dense(16, "gelu")(layers.LayerNormalization()(x)))])
    model = randomize(keras.Model(ids, [layers.Dense(2)(layers.GlobalAveragePooling1D()(x)), layers.Dense(2)(x)]))
    tokens = np.random.default_rng(0).integers(1, 50, (16, length), "int32")
    tokens[::2, length // 2 :] = 0
    _, report = shipped(model, "litert", tmp_path, tokens, scheme, device="npu")
    assert not report.float_layers


@pytest.mark.once
def test_a_norm_survives_tokens_that_are_all_zero_and_trains():
    norm = layers.LayerNormalization(epsilon=1e-12, name="norm")
    model = keras.Sequential([keras.Input((4, 8)), layers.Dense(8, use_bias=False), norm, layers.Dense(2)])
    x = inputs_for(model) * np.float32([[1], [1], [0.1], [0]])
    qmodel = qat.quantize(model, calibration_data=x, target="litert", dtype_policy="mixed_float16")
    assert error(outputs(model, x), outputs(qmodel, x)) < 0.1
    qmodel.compile("sgd", "mse")
    assert np.isfinite(qmodel.train_on_batch(x, x[..., :2]))
    assert (qat.strip(qmodel).get_layer("norm").gamma.numpy() != 1).all()
