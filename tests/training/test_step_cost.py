"""The forms of a training step that save kernels and memory give the results of the plain ones."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import qat_plugin as qat
from qat_plugin.layers.batch_norm import ScheduledBatchNorm
from qat_plugin.layers.phase import Phase
from qat_plugin.numerics import block_ends, origins
from qat_plugin.numerics.compiling import computed_once
from qat_plugin.numerics.fake_quant import fake_quantize, snap
from qat_plugin.numerics.qtype import QType
from qat_plugin.numerics.shared_trace import traced_once
from tests.support import calibrated, inputs_for, quantizers, residual_net, throughout


def state_of(model):
    return np.concatenate([np.ravel(weight) for weight in model.non_trainable_weights])


def chain(depth):
    stack = [[layers.Conv2D(4, 1), layers.BatchNormalization(), layers.ReLU()] for _ in range(depth)]
    return keras.Sequential([keras.Input((4, 4, 3)), *keras.tree.flatten(stack)])


def rules_in(model, x):
    """How often the graph of a training call runs each function that moves state."""
    graph = tf.function(lambda x: model(x, training=True)).get_concrete_function(x).graph
    called = [op.get_attr("f").name for op in graph.get_operations() if op.type == "PartitionedCall"]
    return collections.Counter(rule for name in called for rule in ("next_range", "next_moments") if rule in name)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("keep_class", [False, True])
def test_a_deeper_model_runs_no_more_rules(keep_class):
    x = np.ones((2, 4, 4, 3), "float32")
    shallow, deep = (rules_in(qat.quantize(chain(depth), keep_class=keep_class), x) for depth in (2, 5))
    assert shallow == deep
    assert deep["next_moments"] == 1


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("scheme", "target"), [("w4a4", "litert"), ("w8a8", "tensorrt"), ("w8a8", "litert")])
def test_layers_move_alike_together_and_alone(scheme, target):
    model = residual_net()
    together, source = (qat.quantize(model, throughout(scheme), target=target) for _ in range(2))
    # A stock model on the same layers does not collect their updates.
    alone = keras.Model(source.input, source.output)
    before = state_of(together)
    for seed, size in enumerate([1, 1, 5, 5, 5, 0.1]):
        x = inputs_for(model, seed=seed) * size
        np.testing.assert_allclose(together(x, training=True), alone(x, training=True), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(state_of(together), state_of(source), rtol=1e-5, atol=1e-6)
    assert not np.allclose(state_of(together), before)


def test_a_layer_that_is_called_twice_moves_twice():
    norm, x = layers.BatchNormalization(momentum=0.5), keras.Input((3,))
    model = keras.Model(x, layers.Dense(2)(norm(x) + norm(x * 2)))
    qmodel, batch = qat.quantize(model), np.full((4, 3), 0.25, "float32")
    for each in model, qmodel:
        each(batch, training=True)
    np.testing.assert_allclose(qmodel.get_layer(norm.name).moving_mean, norm.moving_mean, rtol=0.02)


def test_a_kernel_that_is_called_twice_gets_its_new_scales_once():
    dense, x = layers.Dense(4, name="shared"), keras.Input((4,))
    model = keras.Model(x, dense(dense(x)))
    together, source = (qat.quantize(model, throughout("w4a4")) for _ in range(2))
    alone = keras.Model(source.input, source.output)
    before = together.get_layer("shared").base_scale.numpy()
    for each in together, alone:
        kernel = each.get_layer("shared").layer.kernel
        kernel.assign(kernel * 4)
        each(inputs_for(model), training=True)
    after = together.get_layer("shared").base_scale.numpy()
    np.testing.assert_allclose(after, source.get_layer("shared").base_scale, rtol=1e-5)
    assert np.all(after > 2 * before)


def test_a_persistent_tape_around_an_xla_function_passes_what_is_computed_once():
    @tf.function(jit_compile=True)
    def scaled(x):
        (factor,) = computed_once([tf.stop_gradient(x + 1)])
        return x * factor

    x = tf.Variable(2.0)
    with tf.GradientTape(persistent=True) as tape:
        y = scaled(x)
    assert float(tape.gradient(y, x)) == 3


def test_a_shared_function_gives_no_warning_of_its_many_traces(caplog):
    scaled = traced_once(lambda x, factor: x * factor)
    assert [float(scaled(tf.ones(()), factor)) for factor in range(6)] == list(range(6))
    assert "retracing" not in caplog.text


def test_a_model_in_a_loop_of_a_graph_moves_in_each_turn():
    (qmodel, x), (twin, _) = (calibrated(model) for model in [chain(1)] * 2)

    @tf.function
    def thrice(x):
        for _ in tf.range(3):
            qmodel(x, training=True)

    thrice(x * 3)
    for _ in range(3):
        twin(x * 3, training=True)
    np.testing.assert_allclose(state_of(qmodel), state_of(twin), rtol=1e-4, atol=1e-6)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("scheme", "target"), [("w8a8", "litert"), ("w8a8", "tensorrt"), ("w4a4", "tensorrt")])
def test_xla_gives_the_same_gradients_and_ranges(scheme, target):
    # Without biases, sums of few bits cancel exactly, and the order of summing decides what a ReLU passes.
    model, results = residual_net(), []
    model.get_layer("depthwise").bias.assign(np.linspace(-0.1, 0.1, 16))
    x = inputs_for(model)
    # The highest output of such a channel comes from its lowest input.
    model.get_layer("stem_bn").gamma.assign([-3, 1, 1, 1, 0, 1, 1, 1])
    for xla in False, True:
        qmodel = qat.quantize(model, throughout(scheme), target=target, calibration_data=x)

        @tf.function(jit_compile=xla)
        def step(x, qmodel=qmodel):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.square(qmodel(x, training=True)))
            return tape.gradient(loss, qmodel.trainable_variables)

        gradients = np.concatenate([np.ravel(each) for each in step(x * 2)])
        results.append((gradients, [each.ends() for each in quantizers(qmodel).values()]))
    (plain, plain_ends), (fused, fused_ends) = results
    assert np.linalg.norm(fused - plain) < 0.01 * np.linalg.norm(plain)
    np.testing.assert_allclose(fused_ends, plain_ends, rtol=2e-3)


@pytest.mark.parametrize("moves", [True, False])
def test_batch_norm_under_xla_has_the_stock_layers_first_and_second_derivatives(moves):
    rng = np.random.default_rng(0)
    x, upstream = (tf.constant(rng.normal(1, 2, (4, 3, 2, 5)), tf.float32) for _ in range(2))
    ours, stock = ScheduledBatchNorm(momentum=0.5), layers.BatchNormalization(momentum=0.5)
    ours.phase = Phase(move_statistics=moves, turning=("move_statistics",))
    weights = [rng.normal(size=5), rng.normal(size=5), rng.normal(size=5), rng.uniform(1, 2, 5)]

    def results(layer, training):
        layer.build(x.shape)
        layer.set_weights(weights)

        @tf.function(jit_compile=True)
        def run(x):
            with tf.GradientTape() as outer:
                outer.watch(x)
                with tf.GradientTape() as tape:
                    tape.watch(x)
                    y = layer(x, training=training)
                    loss = tf.reduce_sum(tf.square(y) * upstream)
                first = tape.gradient(loss, [x, *layer.trainable_weights])
                penalty = tf.reduce_sum(tf.square(first[0]))
            return y, *first, *outer.gradient(penalty, [x, layer.gamma])

        return [*run(x), *layer.get_weights()]

    for actual, expected in zip(results(ours, True), results(stock, moves), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_end_of_a_block_has_the_gradients_of_a_relu_and_a_quantizer(dtype):
    rng, qtype = np.random.default_rng(0), QType(4, unsigned=True)
    a, b, upstream = (tf.cast(tf.constant(rng.normal(size=(64, 16))), dtype) for _ in range(3))
    scale = tf.constant(0.13)

    @tf.function(jit_compile=True)
    def gradients(a, takes_over, clips):
        log_scale = tf.constant(0.0)
        with tf.GradientTape() as tape:
            tape.watch([a, log_scale])
            x = tf.nn.relu(a + b)
            rounded = fake_quantize(tf.cast(x, "float32"), scale, qtype, clips=clips, log_scale=log_scale)
            y = tf.cast(rounded, dtype)
            if takes_over and clips:
                y = block_ends.after_clipping(origins.sum_before_relu(x), y, scale, qtype.high, log_scale)
            elif takes_over:
                y = block_ends.after_covering(origins.sum_before_relu(x), y)
        return y, *tape.gradient(y, [a, log_scale][: 1 + clips], upstream)

    for clips in False, True:
        both = [[tf.cast(each, "float32") for each in gradients(a, on, clips)] for on in (True, False)]
        (y, by_a, *by_scale), (expected_y, expected_by_a, *expected) = both
        np.testing.assert_array_equal(y, expected_y)
        np.testing.assert_array_equal(by_a, expected_by_a)
        np.testing.assert_allclose(by_scale, expected, rtol=0.01)
        # Values that round to zero still have their gradient.
        assert np.any((y == 0) & (by_a != 0))


def test_a_wide_kernel_gets_the_real_ops_values():
    rng, qtype = np.random.default_rng(0), QType(8, narrow=True)
    scales = tf.constant(rng.uniform(0.01, 0.02, 256), tf.float32)
    ties = tf.constant(rng.integers(-260, 260, (2, 2, 128, 256)) / 2, tf.float32) * scales
    np.testing.assert_array_equal(fake_quantize(ties, scales, qtype), snap(ties, scales, qtype))


@pytest.mark.parametrize("spoiled", [None, 0, 1, 2, 3])
def test_an_overflow_is_seen_in_a_gradient_of_any_size(spoiled):
    values = [np.ones(shape, "float32") for shape in [(), (3, 2), (300, 300), (2, 4)]]
    if spoiled is not None:
        values[spoiled].flat[-1] = np.inf
    *dense, rows = map(tf.constant, values)
    gradients = [*dense, None, tf.IndexedSlices(rows, tf.constant([0, 5]), tf.constant([9, 4]))]
    assert bool(qat.LossScaleOptimizer(keras.optimizers.SGD()).check_finite(gradients)) == (spoiled is None)
