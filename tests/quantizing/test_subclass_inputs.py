"""Calibration data is one example of what a subclassed model takes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import qat_plugin as qat
from qat_plugin.in_place.flat_view import trace_quantized
from tests.support import assert_same, error, outputs

RANDOM = np.random.default_rng(0)
COUNTS = RANDOM.integers(0, 6, (32, 5))
PADDED = [RANDOM.integers(1, 6, (4, length)).astype("int32") for length in (3, 3, 7)]


class Net(keras.Model):
    def __init__(self, function, x):
        super().__init__()
        self.function, self.head = function, layers.Dense(3)
        self.table = layers.Embedding(300, 4)
        self.table.build()
        outputs(self, x)

    def call(self, x):
        return self.head(self.function(self.table, x))


def plain(table, x):
    return x


def pooled(table, ids):
    return ops.mean(table(ids), 1)


def masked(table, pair):
    ids, mask = pair
    return ops.sum(table(ids) * ops.cast(mask, "float32")[..., None], 1)


def inputs_of(qmodel):
    return [(x.dtype, x.shape[1:]) for x in trace_quantized(qmodel, "test").inputs]


@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool", "float16"])
@pytest.mark.parametrize("function", [plain, lambda _, x: ops.cast(x, "float32") / 5], ids=["plain", "cast"])
def test_values_keep_their_fractions(function, dtype):
    data = COUNTS.astype(dtype)
    x = data.astype("float32") * 0.7
    model = Net(function, x)
    qmodel = qat.quantize(model, calibration_data=data)
    assert inputs_of(qmodel) == [("float32", (5,))]
    assert error(outputs(model, x), outputs(qmodel, x)) < 0.03


@pytest.mark.parametrize(("given", "taken"), [("int64", "int64"), ("int32", "int32"), ("uint8", "int32")])
def test_ids_stay_integers_and_their_mask_keeps_its_type(given, taken):
    x = [COUNTS.astype(given), (COUNTS > 0).astype("int32")]
    assert inputs_of(qat.quantize(Net(masked, x), "w8", calibration_data=x)) == [(taken, (5,)), ("int32", (5,))]


def test_a_type_that_the_model_gives_a_meaning_stays():
    x = COUNTS.astype("uint8")
    model = Net(lambda _, x: tf.image.convert_image_dtype(x, "float32"), x)
    assert inputs_of(qat.quantize(model, calibration_data=x)) == [("uint8", (5,))]


def test_a_kept_class_takes_floats_too():
    x = COUNTS.astype("float32") * 0.7
    model = Net(plain, x)
    qmodel = qat.quantize(model, calibration_data=COUNTS, keep_class=True)
    assert inputs_of(qmodel) == [("float32", (5,))]
    assert error(outputs(model, x), outputs(qmodel, x)) < 0.03


def test_pixels_stay_bytes():
    x = (COUNTS * 51).astype("uint8")
    model = Net(lambda _, x: ops.cast(x, "float32") / 255, x)
    assert inputs_of(qat.quantize(model, calibration_data=x)) == [("uint8", (5,))]


class Indexed(keras.utils.PyDataset):
    def __len__(self):
        return len(PADDED)

    def __getitem__(self, index):
        return PADDED[index], np.zeros(4)


def dataset(batches, shape):
    return tf.data.Dataset.from_generator(lambda: batches, output_signature=tf.TensorSpec(shape, batches[0].dtype))


SOURCES = {
    "dataset": lambda: dataset(PADDED, (None, None)),
    "dataset of one length so far": lambda: dataset(PADDED[:2], (None, None)),
    "generator": lambda: ((x, None) for x in PADDED),
    "list": lambda: PADDED,
    "PyDataset": Indexed,
}


@pytest.mark.parametrize("keep_class", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_a_length_that_varies_is_free(source, keep_class):
    model, x = Net(pooled, PADDED[0]), COUNTS.astype("int32") % 5 + 1
    qmodel = qat.quantize(model, calibration_data=SOURCES[source](), keep_class=keep_class)
    assert inputs_of(qmodel) == [("int32", (None,))]
    assert error(outputs(model, x), outputs(qmodel, x)) < 0.1
    assert qat.compare(model, qmodel, x).output_error < 0.1


@pytest.mark.parametrize("function", [plain, lambda _, x: ops.sum(x, 1, keepdims=True) / x.shape[1]])
def test_a_size_that_the_model_needs_stays_fixed(function):
    x = COUNTS.astype("float32")
    qmodel = qat.quantize(Net(function, x), calibration_data=dataset([x], (None, None)))
    assert inputs_of(qmodel) == [("float32", (5,))]


@pytest.mark.parametrize("keep_class", [False, True])
def test_a_pair_is_both_inputs_of_a_model_that_takes_two(keep_class):
    x = tuple(RANDOM.normal(size=(16, size)).astype("float32") for size in (2, 3))
    model = Net(lambda _, pair: ops.concatenate(list(pair), 1), x)
    sources = x, (x, COUNTS[:16]), tf.data.Dataset.from_tensors(x), iter([(x,)])
    results = [outputs(qat.quantize(model, calibration_data=data, keep_class=keep_class), x) for data in sources]
    assert error(outputs(model, x), results[0]) < 0.03
    for other in results[1:]:
        assert_same(results[0], other)


def test_a_pair_is_inputs_and_labels_for_a_model_that_takes_one():
    x = COUNTS.astype("float32")
    assert inputs_of(qat.quantize(Net(plain, x), calibration_data=(x, x[:, :2]))) == [("float32", (5,))]


def test_weights_do_not_depend_on_the_type_of_the_data(tmp_path):
    x = COUNTS.astype("float32")
    model = Net(plain, x)
    qmodel, fresh = qat.quantize(model, calibration_data=COUNTS), qat.quantize(model)
    qmodel.save_weights(tmp_path / "model.weights.h5")
    fresh.load_weights(tmp_path / "model.weights.h5")
    assert_same(outputs(qmodel, x), outputs(fresh, x))
