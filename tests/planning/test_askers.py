import keras
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import target_of
from qat_plugin.planning.askers import askers_of
from qat_plugin.tracing.importing import Imported


def askers(target, rules=()):
    inputs = keras.Input((4, 4, 3), name="x")
    x = layers.ReLU(name="relu")(layers.BatchNormalization()(layers.Conv2D(4, 1, name="stem")(inputs)))
    x = layers.Add(name="add")([x, layers.Conv2D(4, 1, name="branch")(layers.Dropout(0.1)(x))])
    model = keras.Model(inputs, layers.Dense(2, name="head")(layers.Flatten()(x)))
    qmodel = qat.quantize(model, target=target, rules=rules)
    imported, found = Imported(trace_quantized(qmodel, "test")), {}
    for node, instruction in imported.instruction.items():
        if isinstance(node.op, Quantizer):
            readers, writer = askers_of(imported.program, instruction, node.op.reason, target_of(qmodel))
            found[node.name] = {reader.name for reader in readers}, writer and writer.name
    return found


def test_on_tensorrt_only_readers_ask():
    assert askers("tensorrt") == {
        "x.quant": ({"stem"}, None),
        "relu.quant": ({"branch", "add"}, None),
        "add.quant": ({"head"}, None),
    }


@pytest.mark.parametrize("target", ["litert", "onnxruntime"])
def test_an_integer_op_asks_for_its_own_result(target):
    found = askers(target)
    assert found["x.quant"] == ({"stem"}, None)
    assert found["relu.quant"] == ({"branch", "add"}, "stem")
    assert found["add.quant"] == ({"head"}, "add")


def test_a_layer_asks_with_quantize_output_and_a_skipped_one_does_not_ask():
    found = askers("tensorrt", [qat.Rule("stem", quantize_output=True), qat.Rule("branch", skip=True)])
    assert found["relu.quant"] == ({"add"}, "stem")
