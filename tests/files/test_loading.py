import pickle
import zipfile

import keras
import numpy as np
import pytest
import tf_keras

from qat_plugin.errors import QATError, QATWarning
from qat_plugin.files.loading import load_model
from qat_plugin.process_settings import deep_recursion

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
both_versions = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
both_formats = pytest.mark.parametrize("suffix", [".keras", ".h5"])
X = np.linspace(-1, 1, 6, dtype="float32").reshape(2, 3)


def tiny(library, *more_layers):
    return library.Sequential([library.Input((3,)), library.layers.Dense(2), *more_layers])


def saved(model, path):
    model.save(path)
    return path


@both_versions
@both_formats
@pytest.mark.parametrize("name", ["mon modèle.KERAS", "model.h5", "model.keras", "model"])
def test_content_decides_the_format(library, suffix, name, tmp_path):
    original = tiny(library)
    path = saved(original, tmp_path / f"saved{suffix}").rename(tmp_path / name)
    model = load_model(str(path))
    assert isinstance(model, keras.Model)
    np.testing.assert_allclose(model(X), original(X), atol=1e-6)


def test_optimizer_state_is_restored(tmp_path):
    original = tiny(keras)
    original.compile("adam", "mse")
    original.train_on_batch(X, np.ones((2, 2)))
    path = saved(original, tmp_path / "model.keras")
    restored = [variable.numpy() for variable in load_model(path).optimizer.variables]
    np.testing.assert_equal(restored, [variable.numpy() for variable in original.optimizer.variables])
    assert not load_model(path, compile=False).compiled


def test_an_unknown_loss_costs_only_the_training_setup(tmp_path):
    def house_loss(y, prediction):
        return keras.ops.abs(y - prediction)

    original = tiny(keras)
    original.compile("sgd", house_loss)
    with pytest.warns(QATWarning, match="not compiled.*house_loss"):
        model = load_model(saved(original, tmp_path / "model.keras"))
    np.testing.assert_array_equal(model(X), original(X))


@pytest.mark.allow_minor_warnings
def test_an_h5_file_compiled_with_mse(tmp_path):
    original = tiny(keras)
    original.compile("sgd", "mse")
    np.testing.assert_array_equal(load_model(saved(original, tmp_path / "model.h5"))(X), original(X))


class Doubler(keras.Layer):
    def call(self, x):
        return x * 2


@both_formats
def test_an_unknown_layer_points_to_custom_objects(suffix, tmp_path):
    original = tiny(keras, Doubler())
    path = saved(original, tmp_path / f"model{suffix}")
    with pytest.raises(QATError, match=r"Doubler.*custom_objects") as caught:
        load_model(path)
    assert len(str(caught.value)) < 400
    np.testing.assert_array_equal(load_model(path, custom_objects={"Doubler": Doubler})(X), original(X))


@both_formats
def test_a_layers_own_error_is_not_buried(suffix, tmp_path):
    class Newer(Doubler):
        @classmethod
        def from_config(cls, config):
            raise QATError("A newer version wrote this file.")

    path = saved(tiny(keras, Newer()), tmp_path / f"model{suffix}")
    with pytest.raises(QATError, match=r"^Cannot open \S+ A newer version wrote this file\.$"):
        load_model(path, custom_objects={"Newer": Newer})


@both_versions
@both_formats
def test_lambda_code_runs_only_on_request(library, suffix, tmp_path):
    marker = tmp_path / "marker"
    touch = library.layers.Lambda(lambda x, name: open(name, "w").close() or x, arguments={"name": str(marker)})
    path = saved(tiny(library, touch), tmp_path / f"model{suffix}")
    marker.unlink()
    with pytest.raises(QATError, match=r"Lambda.*safe_mode=False"):
        load_model(path)
    assert not marker.exists()
    load_model(path, safe_mode=False)(X)
    assert marker.exists()


def test_a_pickle_is_never_opened(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "marker").touch, ()

    (tmp_path / "model.keras").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(QATError, match=r"neither a \.keras archive nor an HDF5"):
        load_model(tmp_path / "model.keras")
    assert not (tmp_path / "marker").exists()


@both_versions
@both_formats
def test_a_truncated_file(library, suffix, tmp_path):
    path = saved(tiny(library), tmp_path / f"model{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(QATError, match="truncated"):
        load_model(path)


@pytest.mark.parametrize(("library", "name"), [(keras, "m.weights.h5"), (tf_keras, "m.weights.h5"), (tf_keras, "m.h5")])
def test_a_weights_only_file(library, name, tmp_path):
    tiny(library).save_weights(str(tmp_path / name))
    with pytest.raises(QATError, match=r"weights only.*load_weights"):
        load_model(tmp_path / name)


def write_other_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.txt", "text")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.mkdir(), "is a folder"),
        (lambda path: tiny(tf_keras).save(path), "SavedModel"),
        (write_other_zip, "not one of a Keras model"),
    ],
)
def test_other_paths(make, message, tmp_path):
    make(tmp_path / "model")
    with pytest.raises(QATError, match=message):
        load_model(tmp_path / "model")


def test_an_error_that_the_caller_is_handling_is_not_blamed(tmp_path):
    path = saved(tiny(keras, Doubler()), tmp_path / "model.keras")
    try:
        raise QATError("An earlier failure.")
    except QATError:
        with pytest.raises(QATError, match="Doubler"):
            load_model(path)


def test_a_model_deeper_than_the_recursion_limit(tmp_path):
    x = start = keras.Input((3,))
    for _ in range(1100):
        x = x + 1.0
    with deep_recursion():
        keras.Model(start, x).save(tmp_path / "model.keras")
    np.testing.assert_allclose(load_model(tmp_path / "model.keras")(X), X + 1100, atol=1e-2)
