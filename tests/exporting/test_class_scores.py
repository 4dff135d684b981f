"""Without labels, logits are known as class scores however the model ends."""

import keras
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.exporting.verify.classes import ClassMatches
from qat_plugin.in_place.flat_view import trace_quantized
from tests.shapes import chain
from tests.support import inputs_for, outputs

ENDINGS = {
    "in float32": lambda: [layers.Dense(5), layers.Activation("linear", dtype="float32")],
    "dropout": lambda: [layers.Dense(5), layers.Dropout(0.1)],
    "log_softmax": lambda: [layers.Dense(5, "log_softmax")],
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_logits_have_classes_to_agree_on(ending):
    qmodel = qat.quantize(chain((6,), *ENDINGS[ending]()), "w8")
    (scores,) = outputs(qmodel, inputs_for(qmodel))
    matches = ClassMatches(trace_quantized(qmodel, "export"))
    matches.add(scores, scores, None)
    assert matches.shares()["top1_agreement"] == 1


@pytest.mark.parametrize(("activation", "agreement"), [(None, None), ("softmax", 1)])
def test_the_first_of_two_heads_has_classes_only_behind_a_softmax(activation, agreement):
    x = keras.Input((6,))
    qmodel = qat.quantize(keras.Model(x, [layers.Dense(4, activation)(x), layers.Dense(1)(x)]), "w8")
    first, _ = outputs(qmodel, inputs_for(qmodel))
    matches = ClassMatches(trace_quantized(qmodel, "export"))
    matches.add(first, first, None)
    assert matches.shares()["top1_agreement"] == agreement
