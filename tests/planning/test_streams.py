"""The residual stream of a pre-norm network stays in float."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import qat_plugin as qat
from qat_plugin.layers.activation import Quantizer
from qat_plugin.tracing.tracer import trace
from tests.support import error, inputs_for, once, outputs

pytestmark = pytest.mark.allow_minor_warnings


class OwnNorm(keras.Layer):
    def call(self, x):
        return x / ops.sqrt(ops.mean(x * x, -1, keepdims=True) + 1e-6)


def layer_norm(x):
    return layers.LayerNormalization()(x)


def spelled_out(x):
    return x * ops.rsqrt(ops.mean(ops.square(x), -1, keepdims=True) + 1e-6)


def feed_forward(x):
    return layers.Dropout(0.1)(layers.Dense(8)(layers.Dense(16, "gelu")(x)))


def pre_norm(x, norm=layer_norm):
    y = norm(x)
    x = layers.Add()([x, layers.MultiHeadAttention(2, 4)(y, y)])
    return x + feed_forward(norm(x))


def network(block):
    inputs = keras.Input((6, 4))
    x = block(block(layers.Dense(8)(inputs)))
    return keras.Model(inputs, layers.Dense(3)(layer_norm(layers.GlobalAveragePooling1D()(x))))


def rounded_around_sums(qmodel):
    """How many operands and results of the adds and pools are rounded."""
    graph = trace(qmodel)
    count = 0
    for node in graph.nodes:
        if type(node.op).__name__.endswith(("Add", "Pooling1D")):
            for tensor in node.inputs:
                while isinstance(graph.producer[tensor].op, layers.Dropout):
                    tensor = graph.producer[tensor].inputs[0]
                count += isinstance(graph.producer[tensor].op, Quantizer)
    return count


FLOAT = {
    "layer norm": pre_norm,
    "a norm of the user's": lambda x: pre_norm(x, lambda x: OwnNorm()(x)),
    "a norm that is spelled out": lambda x: pre_norm(x, spelled_out),
    "parallel branches": lambda x: layers.Add()([feed_forward(y := layer_norm(x)), x, feed_forward(y)]),
}
ROUNDED = {
    "post-norm": lambda x: layer_norm(x + feed_forward(x)),
    "batch norm first": lambda x: x + feed_forward(layers.BatchNormalization()(x)),
    "a norm inside the branch": lambda x: x + feed_forward(layer_norm(layers.DepthwiseConv1D(3, padding="same")(x))),
}


@pytest.mark.parametrize("target", ["tensorrt", once("onnxruntime")])
@pytest.mark.parametrize("name", [name if name == "layer norm" else once(name) for name in FLOAT | ROUNDED])
def test_only_a_stream_that_is_read_through_norms_stays_in_float(name, target):
    qmodel = qat.quantize(network((FLOAT | ROUNDED)[name]), target=target)
    assert bool(rounded_around_sums(qmodel)) == (name in ROUNDED)


@pytest.mark.slow_after(1)
@pytest.mark.once
@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime"])
@pytest.mark.filterwarnings("ignore:Quantization damages")
@pytest.mark.usefixtures("without_mending")
def test_one_huge_token_costs_the_others_nothing_and_a_kernel_on_the_stream_still_reads_integers(target, tmp_path):
    inputs, huge = keras.Input((6, 4)), np.zeros((6, 8), "float32")
    huge[5, 0] = 500
    middle = pre_norm(layers.Dense(8)(inputs)) + huge
    last = layers.Dense(3)(layer_norm(pre_norm(middle))[:, 0])
    model = keras.Model(inputs, [last, layers.Dense(2, name="side")(middle)])
    x = inputs_for(model)
    qmodel = qat.quantize(model, calibration_data=x, target=target)
    assert error(outputs(model, x), outputs(qmodel, x)) < 0.05
    report = qat.export(qmodel, tmp_path / "model.onnx", format="onnx", validation_data=x, allow_damage=True)
    assert "side" in report.integer_layers
    assert len(report.integer_layers) == 15
