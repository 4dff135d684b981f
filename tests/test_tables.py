"""Every row of the table of Keras classes, on every target: `quantize` warns of just what `export` refuses.

What it does not warn of is exported, and `export` compares the file's integers with the model's at each quantizer.
"""

import functools
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import qat_plugin as qat
from qat_plugin.exporting.verify import agreement
from qat_plugin.ir import ops
from qat_plugin.planning.targets import TARGETS
from qat_plugin.tracing.importing import op_of
from qat_plugin.tracing.table import ROWS
from qat_plugin.tracing.tracer import trace
from tests.op_examples import EXAMPLES, LEFT_OUT
from tests.support import inputs_for, randomize

pytestmark = [pytest.mark.once, pytest.mark.allow_minor_warnings]
WARNING = "export will refuse this model. "
OWN_ROUTES = [("tensorrt", "onnx"), ("onnxruntime", "onnx"), ("litert", "litert")]
# An engine is built from the ONNX file, and is checked through it too.
FULL_ROUTES = [("tensorrt", "tensorrt"), *OWN_ROUTES[1:]]
PER_FILE = 24
# The labels of all examples that each target refuses. "Dropout 2" is fixed to training mode.
REFUSED = {
    "tensorrt": {"Dropout 2"},
    "onnxruntime": {"Dropout 2", "EinsumDense 3"},
    "litert": {
        "Dropout 2",
        # They are no product with one matrix, plus a bias for each column.
        *("EinsumDense 2", "EinsumDense 3", "EinsumDense 4"),
        # LiteRT has no integer ops on volumes.
        *("Conv3D", "Conv3D 2", "Conv3DTranspose", "AveragePooling3D", "MaxPooling3D"),
        *("AdaptiveAveragePooling3D", "AdaptiveMaxPooling3D"),
        # No op describes `normalize` as an activation, a bound for each channel, or a flattening with channels first.
        *("Activation 15", "Minimum 2", "Flatten 2"),
        # Its positions are cast to floats.
        "Argmin",
    },
}


def model_of(examples):
    """Each example between two kernels, in a branch of its own."""
    inputs = [keras.Input(example.shape) for example in examples]
    results = [example.apply(layers.Dense(x.shape[-1])(x)) for example, x in zip(examples, inputs, strict=True)]
    return randomize(keras.Model(inputs, [layers.Dense(2)(result) for result in results]))


def call_in(model, example):
    return [node for node in trace(model).nodes[1:-1] if type(node.op).__name__ == example.cls][-1]


@functools.cache
def ops_of_examples():
    return [op_of(call_in(model_of([example]), example)) for example in EXAMPLES]


def runs_in_float(example):
    """Whether Keras runs a channels-first layer on a CPU depends on its version and on the CPU."""
    try:
        return not example.has_channels_first or example.apply(np.ones((1, *example.shape), "float32")) is not None
    except (tf.errors.UnimplementedError, tf.errors.InvalidArgumentError):
        return False


def labels(examples):
    return {example.label for example in examples}


def has_state(model):
    return any(op_of(node).state for node in trace(model).nodes)


def quantized_with_refusals(model, target, rules=()):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        qmodel = qat.quantize(model, target=target, rules=rules)
    return qmodel, [str(each.message).removeprefix(WARNING) for each in caught if WARNING in str(each.message)]


def is_refused(model, target, format, folder, rules=()):
    qmodel, said = quantized_with_refusals(model, target, rules)
    if said:
        with pytest.raises(qat.QATError) as error:
            qat.export(qmodel, folder / "refused", format=format)
        assert [str(error.value)] == said
    return bool(said)


def check(examples, target, format, folder, monkeypatch, skipping=False, fallback=False):
    """Gives the labels of the refused examples.

    Those that should be taken are quantized together, where the warning of a refusal fails the test.
    """
    monkeypatch.setattr(agreement, "_costs", lambda *_: {})
    monkeypatch.setattr(agreement, "judge", lambda *_: None)
    monkeypatch.setattr("qat_plugin.calibration.ranges.mend", lambda *_, **__: None)
    monkeypatch.setattr("qat_plugin.calibration.ranges.find_damage", lambda *_, **__: None)
    examples = list(filter(runs_in_float, examples))
    models = [model_of([example]) for example in examples]
    rules = [[qat.Rule(call_in(*pair).name, skip=True)] * skipping for pair in zip(models, examples, strict=True)]
    refused = [
        (skipping or example.label in REFUSED[target]) and is_refused(model, target, format, folder, own)
        for example, model, own in zip(examples, models, rules, strict=True)
    ]
    # With allow_fallback, LiteRT takes all that has no state.
    options = {"allow_fallback": True} if fallback else {}
    taken = [i for i, model in enumerate(models) if not refused[i] or (fallback and not has_state(model))]
    if taken:
        whole = keras.Model([models[i].inputs[0] for i in taken], [models[i].outputs[0] for i in taken])
        x = inputs_for(whole, 8)
        qmodel = qat.quantize(whole, target=target, calibration_data=x, rules=[r for i in taken for r in rules[i]])
        report = qat.export(qmodel, folder / "file", format=format, validation_data=x, **options)
        assert "match" in report.details["Layer by layer"]
    return {example.label for example, is_out in zip(examples, refused, strict=True) if is_out}


def test_the_examples_reach_every_row_of_every_table():
    assert {example.cls for example in EXAMPLES} == set(ROWS) - LEFT_OUT
    reached = {cls for op in ops_of_examples() for cls in type(op).__mro__}
    # A loop is a part that `quantize` splits off, and has the tests of sequences.
    assert {cls for target in TARGETS.values() for cls in target.rows} - reached == {ops.Recurrent}


def one_of_each_op():
    pairs = reversed(list(zip(EXAMPLES, ops_of_examples(), strict=True)))
    return list({type(op): example for example, op in pairs}.values())


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("target", "format"), [("litert", "litert"), ("tensorrt", "tftrt_graph")])
def test_one_example_of_each_op(target, format, tmp_path, monkeypatch):
    assert not check(one_of_each_op(), target, format, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("shape", "layer"),
    [
        ((4, 4, 3), lambda: layers.Softmax(axis=0)),
        ((4, 4, 4, 3), lambda: layers.MaxPooling3D()),
        ((4, 4, 4, 3), lambda: layers.AveragePooling3D(2)),
    ],
)
def test_a_use_that_litert_lacks_is_told_before_training(shape, layer, tmp_path):
    model = keras.Sequential([keras.Input(shape), layers.Dense(3), layer(), layers.Dense(2)])
    assert is_refused(model, "litert", "litert", tmp_path)
    assert not is_refused(model, "onnxruntime", "onnx", tmp_path)


@pytest.mark.parametrize(("target", "format"), OWN_ROUTES)
def test_state_at_inference_is_told_before_training(target, format, tmp_path):
    x = keras.Input((3, 4), batch_size=2)
    for result in layers.Bidirectional(layers.GRU(2, stateful=True))(x), layers.GaussianNoise(1.0)(x, training=True):
        assert is_refused(keras.Model(x, layers.Dense(2)(result)), target, format, tmp_path)


def route_of(turn):
    """CI takes each example down one route."""
    return FULL_ROUTES[turn % len(FULL_ROUTES)]


def routes_in_turn():
    for turn, start in enumerate(range(0, len(EXAMPLES), PER_FILE)):
        for route in FULL_ROUTES:
            yield pytest.param(*route, start, marks=[pytest.mark.exhaustive] * (route != route_of(turn)))


@pytest.mark.slow
@pytest.mark.parametrize(("target", "format", "start"), list(routes_in_turn()))
def test_every_example(target, format, start, tmp_path, monkeypatch):
    examples = list(filter(runs_in_float, EXAMPLES[start : start + PER_FILE]))
    assert check(examples, target, format, tmp_path, monkeypatch) == REFUSED[target] & labels(examples)


@pytest.mark.slow
def test_litert_refuses_no_other_example():
    """It is the target on which a row that stops applying becomes a refusal, so CI asks it about every example."""
    for turn, start in enumerate(range(0, len(EXAMPLES), PER_FILE)):
        if route_of(turn)[0] != "litert":
            examples = EXAMPLES[start : start + PER_FILE]
            refused = [example for example in examples if quantized_with_refusals(model_of([example]), "litert")[1]]
            assert labels(refused) == REFUSED["litert"] & labels(examples)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:export will refuse")
def test_each_op_that_a_rule_skips(tmp_path, monkeypatch):
    check(one_of_each_op(), "litert", "litert", tmp_path, monkeypatch, skipping=True, fallback=True)
