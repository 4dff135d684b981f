import keras
import pytest
from keras import layers, ops

import qat_plugin as qat
from qat_plugin.layers.activation import Quantizer
from qat_plugin.tracing.tracer import trace
from tests.support import quantizers, residual_net


def conv(name, filters=4, **options):
    return layers.Conv2D(filters, 3, padding="same", name=name, **options)


def bn(name):
    return layers.BatchNormalization(name=name)


def relu(name):
    return layers.ReLU(name=name)


def sites(build, scheme="w8a8", rules=()):
    """Each quantized tensor's producer, with the readers that get the quantized version."""
    x = keras.Input((8, 8, 4), name="x")
    graph = trace(qat.quantize(keras.Model(x, build(x)), scheme, rules=rules))
    return {
        node.name.rpartition(".quant")[0]: sorted(reader.name for reader in graph.consumers[node.outputs[0]])
        for node in graph.nodes
        if isinstance(node.op, Quantizer)
    }


def add(*tensors):
    return layers.Add(name="add")(list(tensors))


def squeeze_excite(x):
    y = conv("a")(x)
    gate = conv("gate", activation="sigmoid")(layers.GlobalAveragePooling2D(keepdims=True, name="pool")(y))
    return layers.Multiply(name="scale")([y, gate])


CASES = {
    "only inputs of weighted layers": (
        lambda x: conv("b")(relu("r")(bn("n")(conv("a")(x)))),
        {"x": ["a"], "r": ["b"]},
    ),
    "an identity skip shares the branch's quantizer": (
        lambda x: add(x, bn("n")(conv("a")(x))),
        {"x": ["a", "add"]},
    ),
    "the deeper branch fuses into the add": (
        lambda x: add(bn("n")(conv("short")(x)), conv("b")(conv("a")(x))),
        {"x": ["a", "short"], "a": ["b"], "n": ["add"]},
    ),
    "an activation keeps a branch from fusing": (
        lambda x: add(x, relu("r")(conv("a")(x))),
        {"x": ["a", "add"], "r": ["add"]},
    ),
    "a broadcast operand is no skip": (
        lambda x: add(conv("a")(x), ops.max(x, axis=1, keepdims=True)),
        {"x": ["a"]},
    ),
    "what is added to scores may be a mask": (
        lambda x: layers.Softmax()(layers.Add(name="sum")([conv("a")(x), x]) + conv("b")(x)),
        {"x": ["a", "b"]},
    ),
    "both sides of an average pool": (
        lambda x: layers.Dense(2)(layers.Flatten(name="flat")(layers.AveragePooling2D(2, name="pool")(conv("a")(x)))),
        {"x": ["a"], "a": ["pool"], "pool": ["flat"]},
    ),
    "a max pool needs none": (
        lambda x: conv("b")(layers.MaxPooling2D(name="pool")(conv("a")(x))),
        {"x": ["a"], "pool": ["b"]},
    ),
    "above dropout and padding": (
        lambda x: conv("b")(layers.ZeroPadding2D()(layers.Dropout(0.5, name="drop")(conv("a")(x)))),
        {"x": ["a"], "a": ["drop"]},
    ),
    "both inputs of a gate": (
        squeeze_excite,
        {"x": ["a"], "a": ["pool", "scale"], "pool": ["gate"], "gate": ["scale"]},
    ),
    "hard-swish is no gate": (
        lambda x: (y := conv("a")(x)) * ops.relu6(y + 3),
        {"x": ["a"]},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_sites(case):
    build, expected = CASES[case]
    assert sites(build) == expected


def test_an_output_quantizer_follows_the_epilogue_and_serves_later_layers():
    def build(x):
        return conv("b")(layers.MaxPooling2D(name="pool")(relu("r")(bn("n")(conv("a")(x)))))

    assert sites(build, rules=[qat.Rule("a", quantize_output=True)]) == {"x": ["a"], "r": ["pool"]}
    assert sites(build, qat.Scheme(quantize_output=True)) == {"x": ["a"], "r": ["pool"], "b": []}


@pytest.mark.parametrize("scheme", ["w8", "w4"])
def test_weight_only_schemes_have_no_sites(scheme):
    assert sites(squeeze_excite, scheme) == {}


def test_four_bits_are_unsigned_only_where_no_value_can_be_negative():
    qtypes = {
        name: str(layer.qtype)
        for name, layer in quantizers(
            qat.quantize(residual_net(), "w4a4", rules=[qat.Rule("*", activation_bits=4)])
        ).items()
    }
    assert qtypes == {
        "images.quant": "-8..7",
        "stem_relu.quant": "0..15",
        "depthwise.quant": "0..15",
        "relu.quant": "0..15",
        "pool.quant": "0..15",
    }


@pytest.mark.parametrize(
    "between", [layers.ReLU(negative_slope=0.1), layers.Activation("silu"), lambda x: ops.relu(x) + -1.0]
)
def test_what_can_be_negative_stays_signed(between):
    x = keras.Input((4,))
    qmodel = qat.quantize(keras.Model(x, layers.Dense(2)(between(x))), rules=[qat.Rule("*", activation_bits=4)])
    assert [str(layer.qtype) for layer in quantizers(qmodel).values()] == ["-8..7"]
