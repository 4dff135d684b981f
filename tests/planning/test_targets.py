import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import input_quantizer
from qat_plugin.tracing.tracer import trace
from tests.exporting import integer_models
from tests.shapes import chain
from tests.support import assert_same, dense_net, inputs_for, outputs, quantizers, randomize, residual_net


def rounded(qmodel):
    """The layer before each call of a quantizer, and the quantizer's bits."""
    graph = trace(qmodel)
    calls = [(graph.producer.get(n.inputs[0]), n.op) for n in graph.nodes if isinstance(n.op, Quantizer)]
    return [(source.name if source else "input", quantizer.qtype.bits) for source, quantizer in calls]


@pytest.mark.parametrize(("target", "last"), [("litert", ["logits"]), ("onnxruntime", [])])
def test_quantizers_follow_the_fused_norm_and_activation(target, last):
    qmodel = qat.quantize(residual_net(), target=target)
    expected = ["input", "stem_relu", "depthwise.activation", "project_bn", "relu", "pool", *last]
    assert rounded(qmodel) == [(name, 8) for name in expected]
    assert f"quantized for {target}" in str(qat.summary(qmodel))


@pytest.mark.once
def test_only_inner_kernels_read_four_bits_and_the_skip_keeps_eight():
    graph = trace(qat.quantize(residual_net(), "w4a4", target="litert"))
    nodes = {node.name: node for node in graph.nodes}
    read = {
        name: input_quantizer(graph, nodes[name]).qtype.bits
        for name in ("stem", "depthwise", "project", "add", "logits")
    }
    assert read == {"stem": 8, "depthwise": 4, "project": 4, "add": 8, "logits": 8}
    assert [nodes[name].op.qtype.bits for name in ("stem", "project", "logits")] == [8, 4, 8]


@pytest.mark.once
def test_a_concatenation_rounds_its_parts_with_one_quantizer():
    names = [name for name, _ in rounded(qat.quantize(integer_models.unlike_ranges(), target="litert"))]
    assert sorted(names) == ["head", "input", "joined", "side", "skip"]


@pytest.mark.once
@pytest.mark.parametrize(("target", "count"), [("litert", 3), ("onnxruntime", 4)])
def test_a_sliding_average_shares_its_inputs_quantizer_in_litert(target, count):
    model = chain(
        (4, 4, 3), layers.Conv2D(4, 1), layers.MaxPooling2D(2, 1), layers.AveragePooling2D(2), layers.Conv2D(2, 1)
    )
    qmodel = qat.quantize(model, target=target)
    assert (len(rounded(qmodel)), len(quantizers(qmodel))) == (4, count)


@pytest.mark.once
def test_litert_prescribes_a_gates_range_and_a_last_softmax_trains_unrounded():
    model = chain((4,), layers.Dense(4, "sigmoid", name="gate"), layers.Dense(3, "softmax", name="head"))
    qmodel = qat.quantize(model, qat.Scheme(quantize_output=True), target="litert")
    assert [name for name, _ in rounded(qmodel)] == ["input", "gate", "gate.activation", "head"]
    assert qmodel.get_layer("gate.activation.quant").ends() == (0, 255 / 256)
    assert qmodel.output_names == ["head"]


@pytest.mark.once
@pytest.mark.parametrize("build", [integer_models.hard_swish, integer_models.activations, integer_models.arithmetic])
def test_strip_joins_what_was_split(build):
    model = randomize(build())
    stripped, x = qat.strip(qat.quantize(model, target="litert")), inputs_for(model)
    assert {layer.name: type(layer) for layer in stripped.layers} == {layer.name: type(layer) for layer in model.layers}
    assert_same(outputs(model, x), outputs(stripped, x))


@pytest.mark.once
def test_a_split_layer_keeps_its_activity_regularizer_and_the_callers_layer_its_activation():
    model = chain((6,), layers.Dense(4, "swish", activity_regularizer="l1", name="a"))
    x = inputs_for(model)
    qmodel = qat.quantize(model, calibration_data=x, target="litert")
    model(x), qmodel(x)
    np.testing.assert_allclose(qmodel.losses, model.losses, rtol=0.02)
    assert model.get_layer("a").activation is keras.activations.swish


@pytest.mark.once
def test_litert_has_no_weight_value_minus_128():
    with pytest.raises(qat.QATError, match="Leave narrow_range at True"):
        qat.quantize(dense_net(), qat.Scheme(narrow_range=False), target="litert")
