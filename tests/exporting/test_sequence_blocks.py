"""What the blocks of encoder-decoders do: return None, split heads at free sizes, and read tables of positions."""

import warnings

import keras
import pytest
from keras import layers, ops

import qat_plugin as qat
from tests.blocks import functional
from tests.support import assert_same, calibrated, error, inputs_for, outputs, reloaded, wrappers

pytestmark = pytest.mark.usefixtures("without_float_file")


@keras.saving.register_keras_serializable("tests")
class Heads(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.second = layers.Dense(8, name="first"), layers.Dense(4, name="second")

    def call(self, x, cache=None):
        return cache, self.second(ops.reshape(self.first(x), (ops.shape(x)[0], -1, 2, 4)))


@keras.saving.register_keras_serializable("tests")
class WithoutCache(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.heads = Heads(name="heads")

    def call(self, x):
        return self.heads(x)[1]


def test_a_block_that_returns_none_and_splits_heads_is_all_integer(tmp_path):
    model = functional((None, 4), WithoutCache(name="block"))
    qmodel, x = calibrated(model, target="litert")
    assert sorted(wrappers(qmodel)) == ["block.heads.first", "block.heads.second"]
    assert error(outputs(model, x), outputs(qmodel, x)) < 0.05
    assert_same(outputs(qmodel, x), outputs(reloaded(qmodel, tmp_path), x))
    report = qat.export(qmodel, tmp_path / "file", format="litert", validation_data=x, input_shape=x.shape[1:])
    assert not report.float_layers


class Frequencies(keras.Layer):
    def compute_output_shape(self, shape):
        return shape


class Angles(Frequencies):
    """It inherits the shape that it states, which has an axis too few."""

    def call(self, x):
        return ops.stack([x, 2 * x], -1)


class IsPositive(keras.Layer):
    """Keras takes its result for floats."""

    def call(self, x):
        return x > 0

    def compute_output_shape(self, shape):
        return shape


class Reader(keras.Layer):
    def __init__(self):
        super().__init__(name="reader")
        self.dense = layers.Dense(4, name="dense")
        self.dense.build((None, 4))
        self.built = True

    def call(self, angles, mask_of_values):
        return self.dense(ops.reshape(angles[:, :, 1], (ops.shape(angles)[0], 4)) * ops.cast(mask_of_values, "float32"))

    def compute_output_spec(self, angles, mask_of_values):
        return keras.KerasTensor((None, 4))


def test_a_block_is_traced_on_what_it_gets_and_not_on_what_keras_declares():
    x = keras.Input((4,))
    model = keras.Model(x, Reader()(Angles()(x), IsPositive()(x)))
    qmodel, x = calibrated(model)
    assert list(wrappers(qmodel)) == ["reader.dense"]
    assert error(outputs(model, x), outputs(qmodel, x)) < 0.05


class WithTable(keras.Layer):
    def __init__(self, use):
        super().__init__(name="table")
        self.use = use
        self.table = self.add_weight((16, 4), "zeros")

    def call(self, x):
        return self.use(x, self.table[: ops.shape(x)[1]])


@pytest.mark.parametrize(
    ("use", "warns"),
    [(lambda x, rows: ops.broadcast_to(rows, ops.shape(x)), False), (ops.add, False), (ops.multiply, True)],
    ids=["given", "added", "factor"],
)
def test_a_table_of_positions_is_no_cause_for_a_warning(use, warns):
    model = functional((None, 4), layers.Dense(4), WithTable(use), layers.Dense(4))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        qmodel = qat.quantize(model)
    assert any("Weights stay in float" in str(each.message) for each in caught) == warns
    assert any("table of positions" in row.note for row in qat.summary(qmodel).rows) != warns


def with_equal_kernels():
    shared, twin = (layers.Dense(128, name=name) for name in ("shared", "twin"))
    model = functional((128,), layers.Dense(128), shared, shared, shared, twin, layers.Dense(2))
    twin.set_weights(shared.get_weights())
    return qat.quantize(model, "w4-block", target="onnxruntime"), inputs_for(model)


@pytest.mark.once
def test_equal_kernels_in_blocks_are_stored_once_and_all_run_in_4_bits(tmp_path):
    qmodel, x = with_equal_kernels()
    report = qat.export(qmodel, tmp_path / "file", format="onnx", validation_data=x)
    assert {"shared", "twin"} <= set(report.integer_layers)
    assert report.size_bytes < 2 * 128 * 128


@pytest.mark.once
def test_a_kernel_that_the_runtime_leaves_in_float_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("qat_plugin.exporting.onnx.builder.Builder.unshared", lambda self, name, rank: name)
    with pytest.raises(qat.QATError, match=r"no 4-bit kernel for \['shared', 'twin'\]") as caught:
        qat.export(with_equal_kernels()[0], tmp_path / "file", format="onnx")
    assert "pgrade" not in str(caught.value)
