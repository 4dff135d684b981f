import json
import subprocess
import sys

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers

from qat_plugin.errors import QATError
from qat_plugin.files.keras2.conversion import convert_live, is_keras2_model
from qat_plugin.files.loading import load_model

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
every_route = pytest.mark.parametrize("route", ["live", "h5", "keras"])


def from_keras2(model, **options):
    return convert_live(model, **options).layer


def convolutions():
    image = tf_keras.Input((8, 8, 3), name="in/image")
    x = layers.Normalization()(layers.Rescaling(0.5, offset=1.0)(image))
    x = layers.Conv2D(4, 3, kernel_regularizer="l2", kernel_constraint="non_neg", name="conv1/conv")(x)
    x = layers.BatchNormalization(name="conv1/bn")(layers.ZeroPadding2D(((0, 1), (0, 1)))(x))
    x = layers.DepthwiseConv2D(3, depth_multiplier=2, activation=tf.nn.relu6)(x)
    x = layers.SeparableConv2D(4, 3, activation=layers.LeakyReLU(0.1))(x)
    x = layers.Conv2DTranspose(4, 3, strides=2, padding="same", activation="hard_sigmoid")(x)
    x = layers.UpSampling2D(interpolation="bilinear")(layers.ThresholdedReLU(0.4)(x))
    x = layers.PReLU(shared_axes=[1, 2])(layers.LayerNormalization()(x))
    return tf_keras.Model(image, layers.Dense(3, activation="swish")(layers.Flatten()(x)))


def sequential():
    dense = [layers.Dense(4, activation="tanh") for _ in range(11)]
    return tf_keras.Sequential([layers.Dense(4, input_shape=(3,)), *dense, layers.Dropout(0.5), layers.Softmax()])


def nested():
    shared = layers.Dense(4, name="shared")
    inner = tf_keras.Sequential([layers.Dense(4), layers.BatchNormalization()], name="inner")
    x = tf_keras.Input((4,))
    y = layers.BatchNormalization(trainable=False)(layers.Dense(4, trainable=False)(layers.Dense(4)(x)))
    base = tf_keras.Model(x, layers.Dense(4)(layers.BatchNormalization()(inner(y))), name="base")
    frozen = tf_keras.Sequential([layers.BatchNormalization(input_shape=(4,)), layers.Dense(4)], name="frozen")
    frozen.trainable = False
    a, b = tf_keras.Input((4,), name="a"), tf_keras.Input((4,), name="b")
    left, right = base(a, training=False), base(shared(shared(b)), training=False)
    return tf_keras.Model({"a": a, "b": b}, {"sum": layers.Add()([left, right]), "last": frozen(right)})


def operations():
    image = tf_keras.Input((4, 4, 4))
    x = layers.Conv2D(4, 1)(image)
    x = x * tf.nn.relu6(x + 3.0) * (1 / 6)
    x = (2 - x) / np.array([1, 2, 3, 4], "float32") + tf.reduce_mean(x, axis=[1, 2], keepdims=True)
    left, right = tf.split(x, [1, -1], axis=-1)
    x = tf.concat([tf.sigmoid(right), -left], axis=-1)[:, 1:, ::2]
    x = tf.image.resize(tf.pad(x, [[0, 0], [1, 0], [1, 1], [0, 0]]), (6, 6))
    shape = tf.shape(x)
    rows = tf.reshape(tf.transpose(x, [0, 3, 1, 2]), (shape[0], shape[1] * 2, -1))
    scores = tf.nn.softmax(tf.matmul(rows, rows, transpose_b=True) * 0.01)
    other = tf.squeeze(tf.expand_dims(tf.clip_by_value(tf.nn.gelu(x), 0.0, 2.0), 1), 1)
    return tf_keras.Model(image, [scores, tf.math.l2_normalize(other, axis=-1)[:, 0, None]])


def sequences():
    steps = tf_keras.Input((3, 4))
    x, *state = layers.LSTM(2, return_sequences=True, return_state=True)(steps)
    x = layers.LSTM(2, return_sequences=True, recurrent_activation="hard_sigmoid")(x, initial_state=state)
    x = layers.Bidirectional(layers.GRU(2, return_sequences=True))(x)
    x = layers.MultiHeadAttention(2, 2)(x, steps, use_causal_mask=True)
    x = layers.TimeDistributed(layers.Dense(3))(x)
    return tf_keras.Model(steps, layers.RNN([layers.SimpleRNNCell(3), layers.SimpleRNNCell(3)])(x))


def randomized(model):
    rng = np.random.default_rng(0)
    for weight in model.weights:
        low = 0.5 if "variance" in weight.name else -0.7
        weight.assign(rng.uniform(low, 0.8, weight.shape).astype(weight.dtype.as_numpy_dtype))
    for layer in model.layers:
        layer.finalize_state()
    return model


def converted(model, route, folder, **options):
    if route == "live":
        return from_keras2(model, **options)
    model.save(folder / f"model.{route}")
    return load_model(folder / f"model.{route}", **options)


def assert_same_outputs(original, model):
    rng = np.random.default_rng(1)
    x = tf.nest.map_structure(lambda t: rng.normal(size=(2, *t.shape[1:])).astype("float32"), original.input)
    expected = original(x)
    actual = model(x)
    tf.nest.assert_same_structure(actual, expected)
    for got, wanted in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-5, rtol=1e-4)


@every_route
@pytest.mark.parametrize("build", [convolutions, sequential, nested, operations, sequences])
def test_outputs_match_and_survive_a_keras3_save(build, route, tmp_path):
    original = randomized(build())
    model = converted(original, route, tmp_path)
    if route == "h5":
        model.save(tmp_path / "again.keras")
        model = keras.saving.load_model(tmp_path / "again.keras")
    assert_same_outputs(original, model)
    assert build is sequential or model.output_names == original.output_names
    assert len(model.weights) == len(original.weights)
    assert len(model.trainable_weights) == len(original.trainable_weights)


def sharing_with_a_nested_model():
    shared = layers.Dense(3)
    inner_input, x = tf_keras.Input((3,)), tf_keras.Input((3,))
    inner = tf_keras.Model(inner_input, layers.Dense(3)(shared(inner_input)))
    return randomized(tf_keras.Model(x, inner(shared(x))))


@pytest.mark.parametrize("route", ["live", "keras"])
def test_a_layer_shared_with_a_nested_model_stays_tied(route, tmp_path):
    original = sharing_with_a_nested_model()
    model = converted(original, route, tmp_path)
    assert_same_outputs(original, model)
    assert len(model.weights) == 4


def test_an_h5_file_that_keras2_cannot_open_either(tmp_path):
    with pytest.raises(QATError, match="share a layer"):
        converted(sharing_with_a_nested_model(), "h5", tmp_path)
    with pytest.raises(KeyError):
        tf_keras.models.load_model(tmp_path / "model.h5")


def test_names_and_regularizers_are_kept():
    original = randomized(convolutions())
    model = from_keras2(original)
    assert model.inputs[0].name == "in.image"
    np.testing.assert_allclose(model.get_layer("conv1.conv").losses, original.losses, rtol=1e-6)


def test_training_false_stays_on_the_calls_of_a_nested_model():
    entries = from_keras2(nested()).get_config()["layers"]
    calls = next(entry["inbound_nodes"] for entry in entries if entry["name"] == "base")
    assert [call["kwargs"]["training"] for call in calls] == [False, False]


def test_operations_do_not_take_the_name_of_a_layer():
    x = tf_keras.Input((3,))
    original = tf_keras.Model(x, layers.Multiply(name="multiply")([x * 2.0, x]))
    keras.backend.clear_session(free_memory=False)  # So the next operation would be "multiply" too.
    assert_same_outputs(original, from_keras2(original))


def test_a_live_model_is_unchanged_and_shares_nothing():
    original = randomized(nested())
    config, weights = original.to_json(), original.get_weights()
    for weight in from_keras2(original).weights:
        weight.assign(weight * 0)
    assert original.to_json() == config
    np.testing.assert_equal(original.get_weights(), weights)


def test_a_live_model_keeps_its_python_functions():
    def gelu(x):
        return x * 3

    x = tf_keras.Input((3,))
    y = layers.Lambda(lambda t: tf.square(t))(layers.Dense(2, activation=gelu)(x))
    original = tf_keras.Model(x, y[..., :1])
    assert_same_outputs(original, from_keras2(original))


@every_route
def test_layers_of_keras_applications(route, tmp_path):
    from tf_keras.src.applications.convnext import LayerScale, StochasticDepth

    original = randomized(tf_keras.Sequential([tf_keras.Input((3,)), LayerScale(0.1, 3), StochasticDepth(0.1)]))
    assert_same_outputs(original, converted(original, route, tmp_path))


def scale_layer(base):
    class Scale(base):
        def build(self, shape):
            self.factor = self.add_weight(name="factor", shape=(shape[-1],))

        def call(self, x):
            return x * self.factor

    return Scale


@every_route
def test_custom_layers_need_their_keras3_version(route, tmp_path):
    old_class = scale_layer(layers.Layer)
    original = randomized(tf_keras.Sequential([tf_keras.Input((3,)), old_class()]))
    with pytest.raises(QATError, match=r"unknown class Scale.*custom_objects"):
        converted(original, route, tmp_path)
    with pytest.raises(QATError, match="not a Keras 3 layer"):
        converted(original, route, tmp_path, custom_objects={"Scale": old_class})
    model = converted(original, route, tmp_path, custom_objects={"Scale": scale_layer(keras.Layer)})
    assert_same_outputs(original, model)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (tf.math.cumsum, r"tf\.math\.cumsum.*no conversion"),
        (lambda x: layers.GRU(2, time_major=True, name="odd")(x), "'odd'.*time_major"),
        (lambda x: layers.BatchNormalization(axis=[1, 2])(x), "one axis"),
        (lambda x: x * tf.cast(tf.shape(x)[0], "float32"), "only at run time"),
    ],
)
def test_what_keras3_lacks_is_named(call, message):
    x = tf_keras.Input((3, 4))
    with pytest.raises(QATError, match=message):
        from_keras2(tf_keras.Model(x, call(x)))


def test_an_unbuilt_model_is_refused():
    with pytest.raises(QATError, match="not built"):
        from_keras2(tf_keras.Sequential([layers.Dense(2)]))


def test_a_missing_weight_is_an_error(tmp_path):
    tf_keras.Sequential([layers.Dense(2, input_shape=(3,), name="dense")]).save(tmp_path / "model.h5")
    with h5py.File(tmp_path / "model.h5", "r+") as file:
        attributes = file["model_weights/dense"].attrs
        attributes["weight_names"] = attributes["weight_names"][:1]
    with pytest.raises(QATError, match="2 weights, and 1 are stored"):
        load_model(tmp_path / "model.h5")


def test_is_keras2_model():
    assert is_keras2_model(tf_keras.Sequential())
    assert not is_keras2_model(keras.Sequential())
    assert not is_keras2_model(layers.Dense(1))


@pytest.mark.slow
@pytest.mark.once
def test_files_open_without_tf_keras(tmp_path):
    for name in ("model.h5", "model.keras"):
        convolutions().save(tmp_path / name)
    script = (
        "import sys; sys.modules['tf_keras'] = None\n"
        "from qat_plugin.files.loading import load_model\n"
        "print(load_model('model.h5').output_shape, load_model('model.keras').output_shape)"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.strip() == "(None, 3) (None, 3)", result.stderr


def stack(name, *more, **first):
    return tf_keras.Sequential([layers.Dense(4, **first), layers.BatchNormalization(), *more], name=name)


def after_a_graph():
    x = tf_keras.Input((4,))
    return tf_keras.Sequential([tf_keras.Model(x, stack("inner", input_shape=(4,))(x)), stack("head")])


OF_2018 = {
    "flat": sequential,
    "nested": lambda: tf_keras.Sequential([stack("b", stack("c"), input_shape=(4,)), layers.ReLU(), stack("a")]),
    "after a graph": after_a_graph,
    "in a wrapper": lambda: tf_keras.Sequential([layers.TimeDistributed(stack("frames"), input_shape=(3, 4))]),
}


@pytest.mark.parametrize("case", OF_2018)
def test_a_sequential_whose_config_is_the_list_of_its_layers(case, tmp_path):
    def as_in_keras_2_2_2(entry):
        if entry.get("class_name") == "Sequential":
            entry["config"] = [inner for inner in entry["config"]["layers"] if inner["class_name"] != "InputLayer"]
        return entry

    source, path = OF_2018[case](), tmp_path / "old.h5"
    source.save(path)
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"], object_hook=as_in_keras_2_2_2)
        file.attrs.update(model_config=json.dumps(config), keras_version="2.2.2")
    x = np.random.default_rng(0).normal(size=(2, *source.input_shape[1:])).astype("float32")
    np.testing.assert_allclose(load_model(path)(x), source(x), atol=1e-5)


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize("last", [lambda: layers.GRU(2), lambda: layers.Dense(2)], ids=["reads it", "does not"])
def test_a_mask_passes_through_time_distributed_or_the_model_is_refused(last):
    steps = layers.Embedding(5, 4, mask_zero=True, input_length=3), layers.TimeDistributed(layers.Dense(4))
    source, ids = tf_keras.Sequential([*steps, layers.Dropout(0.1), last()]), np.array([[1, 2, 0]])
    drops_masks = not keras.layers.TimeDistributed(keras.layers.Identity()).supports_masking
    if drops_masks and isinstance(source.layers[-1], layers.GRU):
        with pytest.raises(QATError, match="drops the mask that 'gru"):
            from_keras2(source)
    else:
        np.testing.assert_allclose(from_keras2(source)(ids), source(ids), atol=1e-5)
