"""A layer is a part of another because the model says so, never because of its name."""

import keras
import pytest
from keras import layers

import qat_plugin as qat
from tests.shapes import chain
from tests.support import calibrated, error, once, outputs, randomize, reloaded

pytestmark = pytest.mark.allow_minor_warnings


def like_a_separable(x):
    parts = layers.DepthwiseConv1D(1, use_bias=False, name="depthwise"), layers.Conv1D(4, 1, name="pointwise")
    return keras.Sequential(parts, name="block")(x)


def beside_a_separable(x):
    x = layers.SeparableConv1D(4, 1, activation="tanh", name="s")(x)
    return layers.Conv1D(4, 1, name="s.pointwise")(layers.Dense(4, name="s.depthwise")(x))


def like_an_activation(x):
    x = layers.Activation("sigmoid", name="a.activation")(layers.Dense(4, "tanh", name="a")(x))
    return layers.Activation("tanh", name="b.activation")(layers.Dense(4, name="b")(x))


def like_a_gate(x):
    x = layers.Dense(4, name="dense")(x)
    x = layers.Multiply(name="m")([x, layers.Activation("tanh", name="m.gate")(x)])
    return layers.Activation("sigmoid", name="s.gate")(layers.Activation("swish", name="s")(x))


def like_a_partial_sum(x):
    a, b = layers.Dense(4, name="a")(x), layers.Dense(4, name="b")(x)
    product = layers.Multiply(name="sum.partial_2")([a, b])
    return layers.Add(name="total")(
        [layers.Add(name="sum")([product, a, b]), layers.Add(name="total.partial_2")([a, b])]
    )


def like_attention_parts(x):
    x = layers.Dense(4, name="m.query")(layers.MultiHeadAttention(2, 2, name="m")(x, x))
    return layers.Dense(4, name="m.attention_output")(layers.Dense(4, name="m.attention")(x))


def like_an_output_carrier(x):
    x = layers.Dense(4, name="x.quant")(layers.Dense(4, name="out.inner")(x))
    return layers.Identity(name="end", autocast=False)(layers.Dense(4, name="end.inner")(x)), layers.Dense(
        4, "tanh", name="out"
    )(x)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    "build",
    [
        like_a_separable,
        once(beside_a_separable),
        once(like_an_activation),
        once(like_a_gate),
        once(like_a_partial_sum),
        once(like_attention_parts),
        like_an_output_carrier,
    ],
)
def test_a_name_like_a_generated_one_means_nothing(build, tmp_path):
    inputs = keras.Input((3, 4), name="x")
    model = randomize(keras.Model(inputs, build(inputs)))
    kinds = {layer.name: type(layer) for layer in model.layers}
    if build is like_a_separable:
        kinds |= {"block": layers.Identity, "block.depthwise": layers.DepthwiseConv1D, "block.pointwise": layers.Conv1D}
    first, x = calibrated(model, target="onnxruntime")
    moved = qat.quantize(reloaded(first, tmp_path), target="tensorrt", calibration_data=x)
    for qmodel in first, moved:
        assert qmodel.output_names == model.output_names
        assert error(outputs(model, x), outputs(qmodel, x)) < 0.05
        stripped = qat.strip(qmodel)
        assert {layer.name: type(layer) for layer in stripped.layers} == kinds
        assert error(outputs(model, x), outputs(stripped, x)) < 1e-6


@pytest.mark.once
@pytest.mark.parametrize("rules", [[], [qat.Rule("s.depthwise", skip=True)]], ids=["both", "one in float"])
def test_the_record_holds_in_a_model_around_the_quantized_one(rules):
    model = chain((3, 4), layers.SeparableConv1D(4, 1, activation="swish", name="s"), layers.Dense(2, name="out"))
    qmodel, x = calibrated(model, target="onnxruntime", rules=rules)
    stripped = qat.strip(chain((3, 4), qmodel))
    assert type(stripped.get_layer(f"{qmodel.name}.s")) is layers.SeparableConv1D
    assert error(outputs(model, x), outputs(stripped, x)) < 1e-6
