"""Without labels, logits are known as class scores however the model ends."""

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
