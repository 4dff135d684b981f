"""Files of TensorFlow 2.0 to 2.3, which hold a TensorFlowOpLayer for each op."""

import contextlib
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers
from tf_keras.src.engine.base_layer import TensorFlowOpLayer

import qat_plugin as qat
from qat_plugin.tracing.glue.tensorflow_op import TensorFlowOp
from tests.files.test_keras2 import assert_same_outputs, converted, every_route, from_keras2, randomized

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")


def as_early_keras(function, *inputs):
    """Records `function` as those versions did: what does not come from an input is a constant."""
    with tf.Graph().as_default() as graph:
        sources = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in inputs]
        with graph.name_scope(f"call_{tf_keras.backend.get_uid('call')}"):
            results = function(*sources)
    made = {source.name: x for source, x in zip(sources, inputs, strict=True)}
    with contextlib.closing(tf.compat.v1.Session(graph=graph)) as session:
        for op in graph.get_operations():
            if reads := [made[x.name] for x in op.inputs if x.name in made]:
                constants = {index: session.run(x) for index, x in enumerate(op.inputs) if x.name not in made}
                outputs = TensorFlowOpLayer(op.node_def.SerializeToString(), op.name, constants)(reads)
                made |= zip([x.name for x in op.outputs], tf.nest.flatten(outputs), strict=True)
    return tf.nest.map_structure(lambda x: made[x.name], results)


def between_convolutions(function, shape=(4, 4, 3)):
    image = tf_keras.Input(shape)
    x = as_early_keras(function, layers.Conv2D(8, 1, name="first")(image))
    return randomized(tf_keras.Model(image, layers.Dense(3, name="last")(x)))


def usual_calls(x):
    x = x * tf.nn.relu6(x + 3.0) / 6
    left, right = tf.split(tf.nn.swish(x), 2, axis=-1)
    x = tf.concat([tf.nn.leaky_relu(right, 0.1), 2 - left * np.float32([1, 2, 3, 4])], -1)[..., 1:, ::2, :]
    x = tf.image.resize(tf.pad(x, [[0, 0], [1, 0], [1, 1], [0, 0]]), tf.shape(x)[1:3] * 2, "nearest")
    x = x + tf.reduce_mean(x, [1, 2], keepdims=True)
    shape = tf.shape(x)
    return tf.reshape(tf.transpose(x, [0, 2, 1, 3]), (shape[0], -1, shape[3]))


def decoded_boxes(x):
    """The grid of YOLOv3 is tiled by the batch size."""
    batch, size = tf.shape(x)[0], tf.shape(x)[1]
    centres, sides, scores = tf.split(tf.reshape(x, (batch, size, size, 1, 8)), [2, 2, -1], axis=-1)
    grid = tf.stack(tf.meshgrid(tf.range(size), tf.range(size)), -1)[None, :, :, None]
    centres = (tf.sigmoid(centres) + tf.cast(tf.tile(grid, [batch, 1, 1, 1, 1]), tf.float32)) * 8
    return [tf.concat([centres, tf.exp(sides) * [[3, 5]]], -1), tf.nn.softmax(scores)]


def detector():
    image = tf_keras.Input((4, 4, 3))
    return randomized(tf_keras.Model(image, as_early_keras(decoded_boxes, layers.Conv2D(8, 1, name="first")(image))))


@every_route
def test_usual_calls_become_keras_ops(route, tmp_path):
    original = between_convolutions(usual_calls)
    model = converted(original, route, tmp_path)
    assert_same_outputs(original, model)
    assert not any(isinstance(layer, TensorFlowOp) for layer in model.layers)


@pytest.mark.parametrize(
    ("build", "target"),
    [
        (detector, "litert"),
        pytest.param(detector, "onnxruntime", marks=pytest.mark.slow),
        pytest.param(detector, "tensorrt", marks=pytest.mark.slow),
        pytest.param(lambda: between_convolutions(usual_calls), "litert", marks=pytest.mark.slow),
        pytest.param(lambda: between_convolutions(lambda x: tf.cumsum(x, 1)), "tensorrt", marks=pytest.mark.slow),
    ],
)
def test_it_trains_reloads_and_exports(build, target, tmp_path):
    original, x = build(), np.random.default_rng(0).normal(size=(16, 4, 4, 3)).astype("float32")
    model = converted(original, "h5", tmp_path)
    assert_same_outputs(original, model)
    assert model.output_names == [name.replace("/", ".") for name in original.output_names]
    qmodel = qat.quantize(model, target=target, calibration_data=x)
    before = qmodel.trainable_weights[0].numpy()
    qmodel.compile(keras.optimizers.Adam(1e-4), ["mse"] * len(model.outputs))
    qmodel.train_on_batch(x, model(x))
    assert (qmodel.trainable_weights[0].numpy() != before).any()
    qmodel.save(tmp_path / "again.keras")
    again = qat.load_model(tmp_path / "again.keras")
    np.testing.assert_array_equal(tf.nest.flatten(again(x))[0], tf.nest.flatten(qmodel(x))[0])
    report = qat.export(again, tmp_path / "file", format="litert" if target == "litert" else "onnx", validation_data=x)
    assert "first" in report.integer_layers
    assert report.relative_error < 0.02


KNOWN_TO_KERAS = [
    lambda x: tf.math.l2_normalize(tf.clip_by_value(x, -0.5, 0.7), -1) + x * tf.tanh(tf.nn.softplus(x)),
    lambda x: tf.add_n([tf.nn.elu(x), -(tf.abs(x) ** 2), tf.math.log1p(tf.math.reciprocal(1 + tf.square(x)))]),
    lambda x: tf.nn.log_softmax(tf.matmul(x, x, transpose_b=True)) / tf.math.squared_difference(x[..., :4], 9),
    lambda x: tf.nn.bias_add(tf.tensordot(x, np.ones((8, 2), "float32"), 1), [1.0, 2.0]),
    lambda x: tf.einsum("bhwc,bhvc->bhwv", x, tf.stop_gradient(x)),
    lambda x: tf.nn.max_pool(x, 3, 2, "SAME") + tf.nn.avg_pool(x, 2, 2, "VALID"),
    lambda x: tf.pad(
        tf.pad(x, [[0, 0], [1, 2], [0, 1], [0, 0]], "REFLECT"), [[0, 0]] * 3 + [[1, 0]], constant_values=2
    ),
    lambda x: tf.image.resize(x, (8, 12)) + tf.compat.v1.image.resize_nearest_neighbor(x, (8, 12)),
    lambda x: tf.stack(tf.unstack(tf.reverse(x, [1]), axis=2)[::-1], 1)[:, -1, None, ::-1],
    lambda x: tf.tile(tf.squeeze(tf.expand_dims(tf.slice(x, [0, 1, 0, 2], [-1, 2, -1, 3]), 1), 1), [1, 2, 1, 1]),
    lambda x: tf.reduce_max(x, 1) - tf.reduce_min(x, [2]) * tf.reduce_sum(x, -2) + tf.reduce_prod(x, 1),
    lambda x: tf.cast(tf.argmax(x, 1), tf.float32) - tf.cast(tf.argmin(x, 2, tf.int32), tf.float32),
    lambda x: tf.reshape(x, tf.concat([tf.shape(x)[:1], [2, -1, 4]], 0)),
]
OTHERS = [
    lambda x: tf.nn.space_to_depth(tf.nn.depth_to_space(x, 2)[:, ::-1], 4),
    lambda x: tf.compat.v1.image.resize_bilinear(x, (7, 7), align_corners=True),
    lambda x: tf.compat.v1.image.resize_nearest_neighbor(x, (7, 7)),
    lambda x: tf.where(x > 0, x, tf.zeros_like(x)) + tf.ones(tf.shape(x)),
    lambda x: tf.one_hot(tf.math.top_k(x, 2).indices[..., 0] // 2, 4) * tf.gather(x, [0, 3, 1, 1], axis=3),
    lambda x: tf.nn.conv2d(tf.nn.lrn(x), np.ones((2, 2, 8, 3), "float32"), 1, "SAME"),
    lambda x: tf.reshape(tf.reshape(x, (tf.shape(x)[0] * 4, 32)), (tf.shape(x)[0], 4, 32)),
    lambda x: x / tf.cast(tf.shape(x)[0], tf.float32),
    lambda x: tf.concat([tf.tile(np.ones((1, 1, 4, 8), "float32"), [tf.shape(x)[0], 1, 1, 1]), x], 1),
]


@pytest.mark.slow
@pytest.mark.parametrize("function", KNOWN_TO_KERAS + OTHERS)
def test_each_op(function, tmp_path):
    original = between_convolutions(function)
    model = converted(original, "h5", tmp_path)
    model.save(tmp_path / "again.keras")
    assert_same_outputs(original, qat.load_model(tmp_path / "again.keras"))
    assert function in OTHERS or not any(isinstance(layer, TensorFlowOp) for layer in model.layers)


@every_route
def test_in_a_sequential_model(route, tmp_path):
    node = {"name": "mul", "op": "Mul", "input": ["factors", "x"], "attr": {"T": {"type": "DT_FLOAT"}}}
    scaling = TensorFlowOpLayer(node, "mul", {0: np.float32([2, 3])})
    original = randomized(tf_keras.Sequential([layers.Dense(2, input_shape=(3,)), scaling, layers.Dense(2)]))
    assert_same_outputs(original, converted(original, route, tmp_path))


def test_free_image_sizes():
    def doubled(x):
        return tf.nn.depth_to_space(x, 2) + tf.image.resize(x[..., :2], tf.shape(x)[1:3] * 2)

    original, x = between_convolutions(doubled, (None, None, 3)), np.random.default_rng(0).normal(size=(2, 3, 5, 3))
    np.testing.assert_allclose(from_keras2(original)(x), original(x), atol=1e-5)


UNSAFE = """PyFuncStateless ReadFile ImmutableConst RandomStandardNormal NoSuchOp PyFunc EagerPyFunc WriteFile
MatchingFiles DebugIdentity PartitionedCall AssignVariableOp"""


@pytest.mark.slow_after(5)
@pytest.mark.parametrize("op", UNSAFE.split())
def test_an_op_that_does_more_than_compute_is_refused(op, tmp_path):
    between_convolutions(tf.nn.relu).save(tmp_path / "model.h5")
    with h5py.File(tmp_path / "model.h5", "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace('"op": "Relu"', f'"op": "{op}"')
    with pytest.raises(qat.QATError, match=f"op '?{op}.*Cut the model"):
        qat.load_model(tmp_path / "model.h5", safe_mode=False)


def test_nor_does_a_keras3_file_bring_one_in(tmp_path):
    from_keras2(between_convolutions(tf.atan)).save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as source, zipfile.ZipFile(tmp_path / "other.keras", "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b'"op": "Atan"', b'"op": "ReadFile"'))
    with pytest.raises(qat.QATError, match="ReadFile"):
        qat.load_model(tmp_path / "other.keras")
