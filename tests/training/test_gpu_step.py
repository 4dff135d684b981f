"""The training step that a GPU gets, read against TensorFlow's own table of GPU kernels."""

import collections

import hypothesis.strategies as st
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from tensorflow.python.framework import kernels
from tensorflow.python.framework.convert_to_constants import _run_inline_graph_optimization

import qat_plugin as qat
from qat_plugin.numerics import fake_quant
from qat_plugin.numerics.qtype import QType
from tests.support import calibrated, crossentropy, learnable_task, residual_net, throughout, traced_ops

REAL_OPS = {"FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel"}
QTYPES = [QType(bits, narrow) for bits in (2, 4, 8) for narrow in (False, True)]
QTYPES += [QType(4, unsigned=True), *(QType(bits, unsigned=True, asymmetric=True) for bits in (4, 8))]
needs_cuda_build = pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this TensorFlow has no GPU kernels")


@pytest.fixture
def gpu_in_sight(monkeypatch):
    real, gpu = tf.config.list_logical_devices, tf.config.LogicalDevice("/device:GPU:0", "GPU")
    monkeypatch.setattr(
        tf.config, "list_logical_devices", lambda device_type=None: [gpu] if device_type == "GPU" else real(device_type)
    )


@pytest.mark.parametrize("shape", [(), (5,)])
@pytest.mark.parametrize("qtype", QTYPES, ids=repr)
def test_the_quantized_values_are_the_real_ops_also_beside_each_tie(qtype, shape):
    # As a graph, so that TensorFlow's optimizer has its say.
    on_device = tf.function(
        lambda x, scale, zero: fake_quant.snap_on_device(x, scale, qtype, zero if qtype.asymmetric else 0)
    )

    @given(st.integers(0, 10**6))
    def check(seed):
        rng = np.random.default_rng(seed)
        scale = tf.constant(np.exp(rng.uniform(-40, 10, shape)), tf.float32)
        zero = tf.constant(rng.integers(qtype.high + 1) * qtype.asymmetric, tf.float32)
        halves = np.float32(np.arange(-520, 521)[:, None] / 2 * np.ones(5) * scale.numpy())
        x = np.concatenate([halves + np.spacing(halves) * count for count in range(-12, 13)])
        with tf.device("CPU"):
            np.testing.assert_array_equal(on_device(x, scale, zero), fake_quant.snap(x, scale, qtype, zero))

    check()


def training_step(scheme, target="tensorrt", width=8):
    stack = [keras.layers.Conv2D(width, 3, activation="relu"), keras.layers.DepthwiseConv2D(3)]
    model = keras.Sequential([keras.Input((40, 40, 3)), *stack, keras.layers.Flatten(), keras.layers.Dense(4)])
    qmodel = qat.quantize(model, throughout(scheme), target=target, dtype_policy="mixed_float16")

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(qmodel(x, training=True))
        return tape.gradient(loss, qmodel.trainable_variables)

    function = tf.function(step).get_concrete_function(tf.TensorSpec((None, 40, 40, 3)))
    return list(_run_inline_graph_optimization(function, lower_control_flow=True, aggressive_inlining=True).node)


def copies_to_the_host(nodes):
    """The ops that need in host memory what a GPU computed from the data or the variables."""
    on_device, found = set(), []
    by_name = {node.name: node for node in nodes}

    def is_on_device(name):
        return name.partition(":")[0] in on_device

    # A shape is known to the host without a copy.
    for _ in nodes:
        reached = {n.name for n in nodes if n.op == "Placeholder" or any(map(is_on_device, n.input))}
        reached -= {n.name for n in nodes if n.op in ("Shape", "ShapeN", "Size", "Rank", "NoOp")}
        if reached == on_device:
            break
        on_device = reached
    for node in (by_name[name] for name in on_device if by_name[name].op != "Placeholder"):
        dtype = node.attr["T"].type if "T" in node.attr else None
        fitting = [
            kernel
            for kernel in kernels.get_registered_kernels_for_op(node.op).kernel
            if kernel.device_type in ("GPU", "DEFAULT")
            and all(dtype in rule.allowed_values.list.type for rule in kernel.constraint if rule.name == "T")
        ]
        arguments = tf.compat.v1.get_default_graph().op_def_for_type(node.op).input_arg
        arguments = [a for a in arguments for _ in range(node.attr[a.number_attr].i if a.number_attr else 1)]
        # A variable's handle is always on the host, and says nothing of where its value is.
        read = {
            a.name
            for a, name in zip(arguments, node.input, strict=False)
            if is_on_device(name) and a.type != tf.resource
        }
        if all(read & set(kernel.host_memory_arg) for kernel in fitting):
            found.append(node.op)
    return found


@pytest.mark.slow_after(1)
@needs_cuda_build
@pytest.mark.parametrize(("scheme", "target"), [("w8a8", "tensorrt"), ("w4a4", "tensorrt"), ("w4a4", "litert")])
def test_a_gpu_gets_no_launch_per_channel_and_no_copy_to_the_host(scheme, target, gpu_in_sight):
    narrow, wide = (training_step(scheme, target, width) for width in (8, 64))
    assert not REAL_OPS & {node.op for node in wide}
    assert copies_to_the_host(wide) == []
    # TensorFlow writes a large constant as a Fill, and folds it again.
    launches = [
        collections.Counter(node.op for node in nodes if node.op not in ("Const", "Fill")) for nodes in (narrow, wide)
    ]
    assert launches[0] == launches[1]


@needs_cuda_build
def test_control_the_real_ops_copy_to_the_host(monkeypatch):
    monkeypatch.setattr(fake_quant, "_is_on_gpu_without_xla", lambda: False)
    assert set(copies_to_the_host(training_step("w8a8"))) == REAL_OPS


def test_the_real_op_stays_under_xla_and_in_frozen_graphs(gpu_in_sight):
    qmodel, x = calibrated()

    def real_ops(function, **options):
        graph = tf.function(function, **options).get_concrete_function(x).graph
        return REAL_OPS & {op.type for op in graph.get_operations()}

    assert real_ops(lambda x: qmodel(x, training=True)) == set()
    assert real_ops(lambda x: qmodel(x, training=True), jit_compile=True) == REAL_OPS
    assert {op.type for op in traced_ops(qat.freeze(qmodel), x)} >= REAL_OPS


@pytest.mark.parametrize(("device", "expected"), [("/CPU:0", REAL_OPS), ("/GPU:1", set())])
def test_a_replicas_own_device_decides(device, expected, gpu_in_sight):
    qmodel, x = calibrated()

    def replica(x, training):
        with tf.device(device):
            return qmodel(x, training=training)

    assert REAL_OPS & {op.type for op in traced_ops(replica, x, training=True)} == expected


@pytest.mark.slow
@pytest.mark.once
def test_training_ends_with_the_same_weights_either_way(monkeypatch):
    (x, y), model, results = learnable_task(32), residual_net(), []
    for on_gpu in (False, True):
        qmodel = qat.quantize(model, throughout("w4a4"), calibration_data=x)
        monkeypatch.setattr(fake_quant, "_is_on_gpu_without_xla", lambda on_gpu=on_gpu: on_gpu)
        qmodel.compile("adam", crossentropy(), jit_compile=False)
        qmodel.fit(x, y, batch_size=8, shuffle=False, verbose=0)
        results.append(np.concatenate([np.ravel(weight) for weight in qmodel.get_weights()]))
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-6)


@pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="needs a GPU")
@pytest.mark.parametrize("shape", [(), (64,)])
def test_a_real_gpu_gives_the_quantized_values_of_the_real_op(shape):
    rng, qtype = np.random.default_rng(0), QType(8, narrow=True)
    x, scale = np.float32(rng.normal(size=(4096, 64))), tf.constant(rng.uniform(0.01, 0.03, shape), tf.float32)
    ours, theirs = (np.round(snap(x, scale, qtype) / scale) for snap in (fake_quant.snap_on_device, fake_quant.snap))
    # A GPU's division may be off in the last bit, which decides a tie.
    assert np.abs(ours - theirs).max() <= 1
    assert np.mean(ours != theirs) < 1e-4
