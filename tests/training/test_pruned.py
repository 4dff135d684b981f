import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.numerics.sparsity import is_pruned, masks_of, waiting_runs
from tests.shapes import chain
from tests.support import inputs_for, reloaded, wrappers


def two_of_four(kernel):
    groups = kernel.reshape(-1, 4, kernel.shape[-1])
    return (groups * (np.abs(groups) > np.median(np.abs(groups), 1, keepdims=True))).reshape(kernel.shape)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("scheme", "lora"), [("w4a8", False), ("w8a8", True), ("w4-block", False)])
def test_zeros_stay_through_calibration_training_saving_and_retargeting(scheme, lora, tmp_path):
    inner = {"filters": layers.Conv1D(64, 3, name="filters"), "matrix": layers.Dense(16, name="matrix")}
    model = chain(
        (4, 3), layers.Dense(8, name="whole"), inner["filters"], layers.Flatten(), inner["matrix"], layers.Dense(2)
    )
    for layer in inner.values():
        layer.kernel.assign(two_of_four(layer.kernel.numpy()))
    zeros = {name: layer.kernel.numpy() == 0 for name, layer in inner.items()}
    if lora:
        inner["matrix"].enable_lora(2)
    x = inputs_for(model, 64)
    qmodel = qat.quantize(model, scheme, calibration_data=x)
    qmodel = reloaded(qmodel, tmp_path)
    qmodel = qat.quantize(qmodel, target="onnxruntime", calibration_data=x)
    before = {name: wrapper.qvalues_and_scales()[0] for name, wrapper in wrappers(qmodel).items()}
    qmodel.compile(keras.optimizers.AdamW(0.03), "mse")
    qmodel.fit(x, np.ones((64, 2)), batch_size=8, verbose=0)
    for name, mask in zeros.items():
        qvalues = wrappers(qmodel)[name].qvalues_and_scales()[0]
        assert (qvalues != before[name]).any()
        assert not qvalues[mask].any()
        assert not qat.strip(qmodel).get_layer(name).kernel.numpy()[mask].any()
    assert [row.name for row in qat.summary(qmodel).rows if "pruned" in row.note] == list(inner)


def held(kernel, channel_axes=(-1,)):
    """The weights that stay zero."""
    waiting = waiting_runs(kernel, channel_axes)
    mask = (kernel == 0) & is_pruned(kernel, channel_axes, waiting)
    for free in masks_of(waiting, kernel.shape):
        mask &= ~free
    return mask


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def by_magnitude(kernel, share):
    return kernel * (np.abs(kernel) > np.quantile(np.abs(kernel), share))


def test_zeros_of_other_origin_are_free_to_move():
    kernel = normal(32, 8)
    assert held(two_of_four(kernel)).any()
    for other in kernel, 0 * kernel, np.eye(8), np.round(kernel) * np.abs(kernel[0]):
        assert not held(other).any()


@pytest.mark.parametrize("share", [0, 0.5, 0.9])
@pytest.mark.parametrize(
    ("shape", "added"),
    [
        ((64, 32), [(0, 16), (0, 0)]),
        ((64, 32), [(0, 0), (0, 8)]),
        ((64, 32), [(8, 0), (0, 8)]),
        ((3, 3, 3, 16), [(0, 0), (0, 0), (0, 1), (0, 0)]),
        ((3, 3, 8, 8), [(1, 1), (1, 1), (0, 0), (0, 4)]),
        ((1, 1, 16, 32), [(1, 1), (1, 1), (0, 8), (0, 0)]),
    ],
)
def test_new_slices_are_free_beside_any_pruning(shape, added, share):
    kernel = by_magnitude(normal(*shape), share) if share else normal(*shape)
    np.testing.assert_array_equal(held(np.pad(kernel, added)), np.pad(kernel == 0, added))


@pytest.mark.parametrize("share", [0, 0.5])
def test_scattered_empty_rows_of_a_table_are_free(share):
    table = by_magnitude(normal(200, 32), share) if share else normal(200, 32)
    known = normal(200, 1, seed=1) > -0.5
    np.testing.assert_array_equal(held(table * known, (0,)), (table == 0) & known)


@pytest.mark.parametrize("spread", [0, 0.5])
@pytest.mark.parametrize(
    ("shape", "share"), [((64, 32), 0.95), ((256, 64), 0.99), ((128, 4), 0.5), ((64, 1), 0.5), ((3, 3, 64, 1), 0.8)]
)
def test_rows_that_pruning_emptied_stay_pruned(shape, share, spread):
    kernel = by_magnitude(normal(*shape) * np.exp(spread * normal(shape[-2], 1, seed=1)), share)
    assert not np.moveaxis(kernel, -2, 0).reshape(shape[-2], -1).any(axis=1).all()
    np.testing.assert_array_equal(held(kernel), kernel == 0)


def test_a_weak_input_stays_out_of_a_two_of_four_pattern_that_was_widened():
    kernel = normal(16, 64)
    kernel[5] *= 1e-3
    kernel, added = two_of_four(kernel), [(0, 4), (0, 0)]
    np.testing.assert_array_equal(held(np.pad(kernel, added)), np.pad(kernel == 0, added))


class Words(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.table = layers.Embedding(40, 32, name="table")
        self.head = layers.Dense(1)

    def call(self, ids):
        return self.head(self.table(ids))


@pytest.mark.parametrize(
    ("share", "keep_class", "old_mark"), [(0, False, True), (0.5, True, False), (0.5, False, True), (0, True, False)]
)
def test_words_without_a_vector_learn(share, keep_class, old_mark, tmp_path):
    ids = np.arange(40, dtype="int32")[:, None]
    model = Words()
    model(ids)
    known = by_magnitude(normal(30, 32), share) if share else normal(30, 32)
    model.table.embeddings.assign(np.pad(known, [(0, 10), (0, 0)]))
    qmodel = qat.quantize(model, calibration_data=ids, keep_class=keep_class)
    (name,) = (name for name in wrappers(qmodel) if "table" in name)
    if old_mark:
        wrappers(qmodel)[name].note(pruned=True, waiting=None)
    with keras.saving.custom_object_scope({"Words": Words}):
        qmodel = reloaded(qmodel, tmp_path)
    qmodel.compile(keras.optimizers.Adam(0.01), "mse", jit_compile=False)
    qmodel.fit(ids, np.ones((40, 1, 1)), batch_size=40, verbose=0)
    wrapper = wrappers(qmodel)[name]
    np.testing.assert_array_equal(wrapper.kernel.numpy() == 0, np.pad(known == 0, [(0, 10), (0, 0)]))
    assert wrapper.is_pruned == bool(share)
