import h5py
import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from tests.support import assert_same, outputs, reloaded

RNG = np.random.default_rng(0)
IDS, Y = RNG.integers(0, 10, (16, 4)).astype("int32"), RNG.normal(size=(16, 4, 3)).astype("float32")


@keras.saving.register_keras_serializable("test_lora")
class Net(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.table = layers.Embedding(10, 8, name="table")
        self.conv = layers.Conv1D(8, 3, padding="same", name="conv")
        self.attention = layers.MultiHeadAttention(2, 4, name="attention")
        self.head = layers.Dense(3, name="head")

    def call(self, ids):
        x = self.conv(self.table(ids))
        return self.head(x + self.attention(x, x))


def quantized(scheme="w8a8", rank=2, **options):
    """With a pruned kernel, whose zeros a merged update would fill."""
    model = Net()
    model(IDS)
    model.conv.kernel.assign(model.conv.kernel * (np.random.default_rng(0).random((3, 8, 8)) < 0.5))
    if rank:
        for layer in model.layers:
            layer.trainable = False
        for layer in model.table, model.conv, model.attention.query_dense, model.head:
            layer.trainable = True
            layer.enable_lora(rank, lora_alpha=3, b_initializer="he_uniform")
    return qat.quantize(model, scheme, calibration_data=IDS, **options)


def train(qmodel):
    if getattr(qmodel, "optimizer", None) is None:
        qmodel.compile(keras.optimizers.Adam(0.01), "mse", jit_compile=False)
    qmodel.fit(IDS, Y, batch_size=8, shuffle=False, verbose=0)
    return qmodel


def adapters(qmodel):
    return [variable.numpy() for variable in qmodel.trainable_variables if variable.name.startswith("lora_")]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("scheme", "keep_class"), [("w4a8", False), ("w8a8", True)])
def test_training_goes_on_from_a_file_as_without_it(scheme, keep_class, tmp_path):
    qmodel = train(quantized(scheme, keep_class=keep_class))
    loaded = reloaded(qmodel, tmp_path)
    assert len(adapters(loaded)) == 8
    assert_same(qmodel.get_weights(), loaded.get_weights())
    assert_same(outputs(qmodel, IDS), outputs(loaded, IDS))
    assert_same(adapters(train(qmodel)), adapters(train(loaded)))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("scheme", "saved_kept", "keep_class", "policy"),
    [("w8a8", False, False, "mixed_float16"), ("w4a8", True, True, None), ("w8a8", False, True, None)],
)
def test_a_weights_file_restores_the_adapters(scheme, saved_kept, keep_class, policy, tmp_path):
    qmodel = quantized(scheme, keep_class=saved_kept, dtype_policy=policy)
    qmodel.save_weights(tmp_path / "q.weights.h5")
    other = quantized(scheme, keep_class=keep_class, dtype_policy=policy)
    other.load_weights(tmp_path / "q.weights.h5")
    assert_same(outputs(qmodel, IDS), outputs(other, IDS))
    assert sorted(a.sum() for a in adapters(other)) == sorted(a.sum() for a in adapters(qmodel))


def small(rank):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(12, use_bias=False), layers.Reshape((4, 3))])
    if rank:
        model.layers[0].enable_lora(rank, b_initializer="he_uniform")
    return qat.quantize(model, calibration_data=IDS.astype("float32"))


@pytest.mark.parametrize("rank", [None, 3, 2])
def test_without_its_own_adapters_in_the_file_a_model_takes_the_merged_kernel_and_trains(rank, tmp_path):
    qmodel, other = small(2), small(rank)
    qmodel.save_weights(tmp_path / "q.weights.h5")
    if rank == 2:
        # As earlier releases wrote it.
        with h5py.File(tmp_path / "q.weights.h5", "a") as file:
            del file["qat_adapters"]
    other.load_weights(tmp_path / "q.weights.h5")
    np.testing.assert_allclose(outputs(other, IDS), outputs(qmodel, IDS), atol=1e-4)
    before = other.layers[2].exact_kernel().numpy()
    assert (train(other).layers[2].exact_kernel().numpy() != before).all()
