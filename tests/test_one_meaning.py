"""A model gets the same quantizers and gives the same results, whether it is flattened or keeps its class."""

from collections import defaultdict
from itertools import permutations

import keras
import numpy as np
import pytest
from keras import layers, ops

import qat_plugin as qat
from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.planning.targets import TARGETS
from qat_plugin.tracing.parts import stock_class
from tests.op_examples import EXAMPLES
from tests.random_graphs import RandomGraph
from tests.support import inputs_for, outputs, randomize
from tests.test_tables import model_of, runs_in_float

pytestmark = [pytest.mark.once, pytest.mark.allow_minor_warnings]
PER_MODEL = 40
WIDTH = 6


def roundings(qmodel):
    """Each quantizer and kernel, by all that it is called on. A tensor is known by how it was computed."""
    graph = trace_quantized(qmodel, "the test")
    keys = {tensor: index for index, tensor in enumerate(graph.inputs)}
    calls = defaultdict(set)
    for node in graph.nodes:
        op = node.op
        described = (
            stock_class(op).__name__,
            getattr(op, "qtype", None),
            op.ends() if isinstance(op, Quantizer) else None,
        )
        key = hash((described, *(keys[tensor] for tensor in node.inputs)))
        keys |= {tensor: hash((key, index)) for index, tensor in enumerate(node.outputs)}
        if isinstance(op, Quantizer | KernelWrapper):
            calls[op].add(key)
    return {frozenset(own): op.name for op, own in calls.items()}


def assert_one_meaning(model, x, scheme="w8a8", **options):
    flat = qat.quantize(model, scheme, calibration_data=x, keep_class=False, **options)
    kept = qat.quantize(model, scheme, calibration_data=x, keep_class=True, **options)
    ours, theirs = roundings(flat), roundings(kept)
    only_flat, only_kept = ([name for key, name in a.items() if key not in b] for a, b in permutations([ours, theirs]))
    assert (only_flat, only_kept) == ([], [])
    for expected, actual in zip(outputs(flat, x), outputs(kept, x), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6 * np.abs(expected).max())


@pytest.fixture(autouse=True)
def no_check_for_damage(without_mending):
    """It takes most of the time."""


def examples_and_targets():
    """The targets take turns in the slow tier."""
    for turn, start in enumerate(range(0, len(EXAMPLES), PER_MODEL)):
        for index, target in enumerate(TARGETS):
            is_its_turn = index == turn % len(TARGETS)
            yield pytest.param(start, target, marks=[] if is_its_turn else [pytest.mark.exhaustive])


@pytest.mark.slow
@pytest.mark.parametrize(("start", "target"), list(examples_and_targets()))
@pytest.mark.filterwarnings("ignore:export will refuse")
def test_every_example_of_every_op(start, target):
    model = model_of(list(filter(runs_in_float, EXAMPLES[start : start + PER_MODEL])))
    assert_one_meaning(model, inputs_for(model, 4), target=target)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("seed", "target"), list(enumerate(TARGETS)))
def test_random_graphs_with_a_shared_convolution(seed, target):
    graph = RandomGraph(seed, integer_only=False, steps=4, then=["step_shared"])
    assert_one_meaning(graph.model, graph.x, target=target)


class Wired(keras.Model):
    """Calls its few layers many times, on earlier results of any magnitude, in an order that is not the graph's."""

    def __init__(self, rng, inner=()):
        super().__init__()
        attention = layers.MultiHeadAttention(1, 2)
        self.choices = [
            layers.Dense(WIDTH, "swish"),
            layers.SeparableConv1D(WIDTH, 2, padding="same"),
            layers.AveragePooling1D(2, 1, "same"),
            layers.Dropout(0.1),
            layers.ReLU(),
            layers.BatchNormalization(),
            keras.Sequential([layers.Dense(WIDTH), layers.BatchNormalization(), layers.ReLU()]),
            attention,
            *inner,
        ]
        chosen = [0, 0, *rng.choice(len(self.choices), 2).tolist(), *[len(self.choices) - 1] * len(inner)]
        order = rng.permutation([*chosen, *chosen[2:]]).tolist()
        self.choices = [layer if index in order else None for index, layer in enumerate(self.choices)]
        self.plan = [
            (index, int(rng.integers(count + 1)), 10.0 ** rng.integers(2)) for count, index in enumerate(order)
        ]

    def call(self, x):
        values = [x]
        for index, source, factor in self.plan:
            layer, given = self.choices[index], values[source] * factor
            values.append(layer(given, given) if isinstance(layer, layers.MultiHeadAttention) else layer(given))
        return sum(values[-2:0:-1], ops.relu(values[-1]))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seed", range(6))
def test_subclassed_models_that_call_layers_and_models_again(seed):
    rng = np.random.default_rng(seed)
    model = Wired(rng, inner=[Wired(rng)] * (seed % 2))
    x = rng.normal(size=(8, 3, WIDTH)).astype("float32")
    model(x)
    assert_one_meaning(randomize(model), x, "w4a4" if seed > 3 else "w8a8", target=list(TARGETS)[seed % 3])
