"""Free sizes of images and sequences stay free in a litert file."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import qat_plugin as qat
from qat_plugin.exporting.litert.runtime import Runner
from tests.exporting.runtimes import in_litert
from tests.exporting.shipping import shipped
from tests.support import error, outputs, randomize
from tests.transformers import language_model, token_ids

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("without_mending")]


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def on_images():
    return (
        (None, None, 3),
        [(13, 21), (18, 11)],
        {
            "depthwise": layers.DepthwiseConv2D(4, 3, "same"),
            "pool": layers.MaxPooling2D(3, 2, "same"),
            "table": layers.Activation("mish"),
            "nearest": layers.UpSampling2D((2, 3)),
            "bilinear": layers.UpSampling2D(interpolation="bilinear"),
            "to one size": layers.Resizing(5, 4),
            "transposed": layers.Conv2DTranspose(3, 4, 2),
            "oblong": layers.Conv2DTranspose(3, (3, 2), (2, 3), "same"),
            "crop": layers.Cropping2D(((1, 0), (0, 2))),
            "row": lambda x: x[:, -1],
            "norm": layers.LayerNormalization(),
            "mean": layers.GlobalAveragePooling2D(),
            "pixels": layers.Reshape((-1, 6)),
            "softmax": layers.Softmax([1, 2]),
            "roll": lambda x: ops.roll(x, 9, 1),
            "by channel": lambda x: x * np.arange(6, dtype="float32"),
            "shuffle": lambda x: layers.Permute((2, 1, 3))(x),
        },
    )


def on_sequences():
    return (
        (None, 3),
        [(13,), (22,)],
        {
            "causal": layers.Conv1D(4, 3, padding="causal", dilation_rate=2),
            "pool": layers.MaxPooling1D(3, 2, "same"),
            "nearest": layers.UpSampling1D(2),
            "transposed": layers.Conv1DTranspose(3, 3, 2, "same"),
            "batch norm": lambda x: layers.BatchNormalization()(ops.tanh(x)),
            "each step": layers.TimeDistributed(layers.Dense(3)),
            "backwards": lambda x: x[:, ::-1],
            "attention": lambda x: layers.MultiHeadAttention(2, 4)(x, x),
            "loops": layers.Bidirectional(layers.GRU(3, return_sequences=True)),
        },
    )


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("case", [on_sequences, on_images])
def test_one_file_takes_odd_and_even_sizes(case, tmp_path):
    shape, sizes, calls = case()
    x = keras.Input(shape)
    strided = (layers.Conv2D if len(shape) == 3 else layers.Conv1D)(6, 3, 2, "same")(x)
    model = randomize(keras.Model(x, [layers.Dense(2)(call(strided)) for call in calls.values()]))
    qmodel, report = shipped(model, "litert", tmp_path, normal(4, *[size or 16 for size in shape]), limit=0.2)
    for size in sizes:
        other = normal(2, *size, 3)
        pairs = zip(calls, outputs(qmodel, other), in_litert(report.path, other, True), strict=True)
        assert [name for name, ours, theirs in pairs if not error([ours], [theirs]) < 0.04] == []


@pytest.mark.slow
def test_a_language_model_takes_any_length(tmp_path):
    qmodel, report = shipped(language_model(32), "litert", tmp_path, token_ids(8), limit=0.1)
    for ids in token_ids(1, 1), token_ids(3, 45):
        assert error(outputs(qmodel, ids), in_litert(report.path, ids, True)) < 0.04


def test_the_file_starts_at_a_size_that_the_model_takes(tmp_path):
    def opened(window, **options):
        model = keras.Sequential([keras.Input((None, 2)), layers.Conv1D(2, window)])
        qmodel = qat.quantize(model, target="litert", calibration_data=normal(2, window, 2))
        report = qat.export(qmodel, tmp_path / "file", format="litert", **options)
        return list(Runner(report.path.read_bytes()).inputs[0]["shape"])

    assert opened(3) == [1, 32, 2]
    assert opened(100) == [1, 128, 2]
    assert opened(1100, input_shape=((1100, 1200, 2000), 2)) == [1, 1200, 2]
    with pytest.raises(qat.QATError, match=r"none of the sizes .* Pass input_shape"):
        opened(1100)
