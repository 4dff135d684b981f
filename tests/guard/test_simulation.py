import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.guard.simulation import float_reference, rounded, rounder_nodes, run_eagerly
from qat_plugin.guard.trials import Trials
from qat_plugin.in_place.flat_view import trace_quantized
from tests.guard.models import normal
from tests.shapes import chain
from tests.support import error, outputs, throughout


@pytest.mark.parametrize("scheme", ["w8a8", "w4a4", "w4-block", "fp8"])
def test_overrides_give_the_quantized_model_and_the_float_one(scheme):
    model, x = chain((128,), layers.Dense(64, "relu"), layers.Dense(4)), normal(16, 128)
    qmodel = qat.quantize(model, throughout(scheme), calibration_data=x)
    graph = trace_quantized(qmodel, "the test")
    rounding = {node.op: rounded(node.op) for node in rounder_nodes(graph)}
    assert error(outputs(qmodel, x), run_eagerly(graph, [x], rounding)) < 1e-5
    assert error(outputs(model, x), run_eagerly(graph, [x], float_reference(graph))) < 1e-5


def test_the_guard_rounds_ties_as_the_model_does():
    model, x = chain((4,), layers.Dense(1, use_bias=False)), np.eye(4, dtype="float32")
    model.set_weights([np.float32([[127], [0.5], [2.5], [-1.5]])])
    qmodel = qat.quantize(model, qat.Scheme(activation_bits=None))
    (ours,) = Trials(trace_quantized(qmodel, "the test"), [x]).without(())
    np.testing.assert_array_equal(ours, outputs(qmodel, x)[0])
    assert ours.ravel().tolist() == [127, 1, 3, -1]
