"""A remedy's rules, given to `quantize`, do to its quantizer what the remedy says."""

import keras
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.guard.remedies import Remedies
from qat_plugin.guard.simulation import quantizer_nodes
from qat_plugin.in_place.flat_view import trace_quantized
from tests.shapes import chain

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore:Weights stay in float")]


def branching():
    """It has a residual add, a pool, a reader that no target runs in integers, and an output after a ReLU."""
    images = keras.Input((4, 4, 2), name="images")
    stem = layers.ReLU(name="relu")(layers.Conv2D(2, 1, name="stem")(images))
    summed = layers.Add(name="add")([stem, layers.Conv2D(2, 1, name="branch")(stem)])
    pooled = layers.GlobalAveragePooling2D(name="pool")(layers.Conv2D(2, 1, name="last")(summed))
    side = layers.UnitNormalization(name="unit")(layers.Conv2D(2, 1, name="side")(stem))
    mask = layers.ReLU(name="mask")(layers.Conv2D(1, 1, name="masks")(side))
    return keras.Model(images, [layers.Dense(2, name="head")(pooled), mask])


def planned(model, target, changes):
    rules = [qat.Rule(name, **settings) for name, settings in changes.items()]
    return trace_quantized(qat.quantize(model, target=target, rules=rules), "the test")


@pytest.mark.parametrize(
    ("target", "bits"), [("tensorrt", None), ("onnxruntime", None), ("onnxruntime", 16), ("litert", 16)]
)
def test_each_quantizer_is_widened_or_removed(target, bits):
    model = branching()
    remedies = Remedies(planned(model, target, {}))
    nodes = quantizer_nodes(remedies.graph)
    assert len(nodes) > 4
    for node in nodes:
        remedy = remedies.widened(node.op, bits) if bits else remedies.in_float(node.op)
        after = quantizer_nodes(planned(model, target, remedy.changes))
        widths = {other.name: other.op.qtype.bits for other in after}
        assert widths.get(node.name) == bits, (node.name, remedy)


def test_a_call_that_no_rule_can_name_makes_a_remedy_partial():
    x = keras.Input((4,))
    hidden = layers.Dense(4, name="a")(x)
    model = keras.Model(x, layers.Dense(2)(hidden + layers.Dense(4, name="b")(hidden)))
    remedies = Remedies(planned(model, "tensorrt", {}))
    remedy = remedies.in_float(quantizer_nodes(remedies.graph)[1].op)
    assert (remedy.changes, remedy.is_partial) == ({"b": {"activation_bits": None}}, True)


def test_a_layer_that_goes_float_takes_its_parts_along():
    model = chain((3, 4), layers.GRU(4, name="gru"), layers.Dense(2, name="head"))
    remedies = Remedies(planned(model, "tensorrt", {}))
    recurrent = remedies.kernels_within("gru")
    assert len(recurrent) == 2
    changes = remedies.merged(remedies.in_float(node.op).changes for node in recurrent)
    assert changes == {"gru": {"skip": True}}
    assert not remedies.leaves_no_kernel(changes)
    assert remedies.leaves_no_kernel(changes | {"head": {"skip": True}})
