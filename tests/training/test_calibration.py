import itertools
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import qat_plugin as qat
from qat_plugin.analysis.tuning.candidates import Candidates
from qat_plugin.calibration.batches import Batches
from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.planning.settings import Settings
from tests.shapes import chain, dicts_in_and_out, siamese
from tests.support import calibrated, dense_net, inputs_for, scales

X = np.random.default_rng(0).laplace(size=(96, 6)).astype("float32")
X[-1, 0] = 12
Y = np.zeros(96)


class Sequence(keras.utils.PyDataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return X[16 * index :][:16], Y[:16]


@pytest.fixture(scope="module")
def qmodel():
    model = dense_net()
    # Sums of these overflow on the largest floats.
    model.get_layer("a").kernel.assign(np.linspace(-0.2, 1, 48).reshape(6, 8))
    return qat.quantize(model)


def input_range(qmodel):
    return scales(qmodel)[0] * 127


SOURCES = {
    "array": lambda: X,
    "float64": lambda: X.astype(float),
    "tensor": lambda: tf.constant(X),
    "with labels": lambda: (X, Y),
    "lists": lambda: (X.tolist(), Y.tolist()),
    "by name": lambda: {"x": X},
    "tf.data": lambda: tf.data.Dataset.from_tensor_slices((X, Y, Y)).batch(10),
    "endless tf.data": lambda: tf.data.Dataset.from_tensor_slices(X).batch(32).repeat(),
    "PyDataset": Sequence,
    "generator": lambda: ((part, None) for part in np.split(X, 3)),
    "endless generator": lambda: itertools.repeat((X,)),
    "list of batches": lambda: np.split(X, 3),
    "list of pairs": lambda: [(part, Y[:48]) for part in np.split(X, 2)],
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_is_read_to_its_end(qmodel, source):
    qat.calibrate(qmodel, X / 10, "max")
    qat.calibrate(qmodel, SOURCES[source](), "max", max_samples=200)
    assert input_range(qmodel) == pytest.approx(12, rel=1e-3)


@pytest.mark.filterwarnings("ignore:Quantization damages")
def test_methods_clip_differently(qmodel):
    qat.calibrate(qmodel, X, "percentile", percentile=90)
    assert input_range(qmodel) == pytest.approx(np.percentile(np.abs(X), 90), rel=0.02)
    coarse = qat.quantize(dense_net(), rules=[qat.Rule("*", activation_bits=3)], calibration_data=X)
    assert scales(coarse)[0] * 3 < 6


class Indexed(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


class Loader:
    """As torch's has, a length but no indexing."""

    def __init__(self, batches, length=None):
        self.batches, self.length = batches, length or len(batches)

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(self.batches)


OF_KNOWN_LENGTH = {
    "array": np.concatenate,
    "list": list,
    "list of pairs": lambda batches: [(x, x[:, 0]) for x in batches],
    "tf.data": lambda batches: tf.data.Dataset.from_tensor_slices((batches, batches)),
    "PyDataset": Indexed,
    "loader": Loader,
    "loader that ends early": lambda batches: Loader(batches, len(batches) + 1),
}


@pytest.mark.parametrize("size", [16, 1024])
@pytest.mark.parametrize("source", OF_KNOWN_LENGTH)
def test_a_sample_of_sorted_data_covers_all_of_it(qmodel, source, size):
    rows = np.linspace(0, 1, 8192, dtype="float32")[:, None].repeat(6, 1)
    data = OF_KNOWN_LENGTH[source](rows.reshape(-1, size, 6))
    batches = list(Batches(data, trace_quantized(qmodel, "calibrate"), "The data", 2048))
    taken = np.concatenate([batch.inputs[0][:, 0] for batch in batches])
    assert 1700 < len(np.unique(taken)) == len(taken) <= 2048
    assert np.histogram(taken, 4, (0, 1))[0].min() >= 256
    assert all(batch.labels is None or len(batch.labels) == len(batch.inputs[0]) for batch in batches)


@pytest.mark.parametrize(
    ("sizes", "limit", "least"),
    [([32, 1], 32, 32), ([256, 1], 256, 256), ([512, 88], 1000, 600), ([2000] + [8] * 100, 1024, 512)],
)
def test_a_batch_of_another_size_does_not_shrink_the_sample(qmodel, sizes, limit, least):
    data = Loader([np.ones((size, 6), "float32") for size in sizes])
    batches = Batches(data, trace_quantized(qmodel, "calibrate"), "The data", limit)
    assert least <= sum(len(batch.inputs[0]) for batch in batches) <= limit


@pytest.mark.parametrize("can_jump", [True, False])
def test_a_dataset_decodes_only_the_sample_where_it_can_jump(qmodel, can_jump):
    size = 8192
    decoded = tf.Variable(tf.zeros(size, "int32"))

    def decode(index):
        decoded.scatter_nd_add([[index]], [1])
        return tf.fill([6], tf.cast(index, "float32")), index

    indices = tf.data.Dataset.range(size)
    if not can_jump:
        indices = indices.filter(lambda _: True).apply(tf.data.experimental.assert_cardinality(size))
    data = indices.map(decode, num_parallel_calls=2).batch(8).prefetch(1)
    batches = list(Batches(data, trace_quantized(qmodel, "calibrate"), "The data", 64))
    assert int(batches[-1].labels[0]) > 0.8 * size
    assert all(np.array_equal(batch.inputs[0][:, 0], batch.labels) for batch in batches)
    sampled = np.bincount(np.concatenate([batch.labels for batch in batches]), minlength=size)
    # How far tf.data reads ahead of the first batch depends on timing, so the start is not counted.
    assert np.array_equal(decoded[size // 2 :], sampled[size // 2 :]) == can_jump


def test_the_trials_of_tune_take_no_pass_of_their_own_over_the_data():
    passes = []

    class Counting(Loader):
        def __iter__(self):
            passes.append(self)
            return super().__iter__()

    candidates = Candidates(dense_net(), Counting([X[:16]] * 2), Settings("w8a8", ()), "tensorrt", None)
    np.testing.assert_array_equal(scales(candidates.quantized([])), scales(candidates.quantized([])))
    assert len(passes) == 1


def test_calibration_sees_the_end_of_a_sorted_dataset(qmodel):
    rows = np.concatenate([X / 100] * 5 + [np.ones_like(X)] * 5)
    qat.calibrate(qmodel, tf.data.Dataset.from_tensor_slices(rows).batch(16), "max", max_samples=32)
    assert input_range(qmodel) == pytest.approx(1, rel=1e-3)


def test_batches_are_not_kept(qmodel):
    alive, most = [], []

    def batches():
        for _ in range(20):
            alive.append(weakref.ref(batch := X.copy()))
            most.append(sum(reference() is not None for reference in alive))
            yield batch

    qat.calibrate(qmodel, batches())
    assert max(most) <= 3


def test_progress_is_shown(qmodel, capsys):
    keras.config.enable_interactive_logging()
    try:
        qat.calibrate(qmodel, X)
    finally:
        keras.config.disable_interactive_logging()
    assert "3/3" in capsys.readouterr().out


@pytest.mark.parametrize("build", [siamese, dicts_in_and_out])
def test_several_inputs_with_and_without_labels(build):
    qmodel, x = calibrated(build())
    expected = scales(qmodel)
    qat.calibrate(
        qmodel, tf.data.Dataset.from_tensor_slices((tuple(x) if isinstance(x, list) else x, Y[:16])).batch(16)
    )
    np.testing.assert_array_equal(scales(qmodel), expected)


def test_grayscale_images_may_lack_their_channel_axis():
    model = chain((6, 6, 1), layers.Conv2D(2, 3))
    qmodel, x = calibrated(model)
    np.testing.assert_array_equal(scales(qat.quantize(model, calibration_data=x[..., 0])), scales(qmodel))


def test_calibration_moves_nothing_but_ranges():
    qmodel, _ = calibrated()
    before = qat.strip(qmodel).get_weights()
    qat.calibrate(qmodel, inputs_for(qmodel, seed=1))
    for old, new in zip(before, qat.strip(qmodel).get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([X[:0]], {}, "is empty"),
        ([[]], {}, "is empty"),
        ([iter([])], {}, "is empty"),
        ([[X, X * np.nan]], {}, "NaN, infinity"),
        ([np.full_like(X, 3e38)], {}, "computes NaN or infinity at 'a.quant'"),
        ([X[:, :5]], {}, r"\(32, 5\), but the input 'x' takes \(None, 6\)"),
        ([tf.data.Dataset.from_tensor_slices(X)], {}, r"\.batch\(32\)"),
        ([tf.data.Dataset.from_tensors(X).repeat()], {"max_samples": None}, "never ends"),
        ([(X, Y[:5])], {}, "differ in length"),
        ([{"image": X}], {}, r"need \['x'\]"),
        (["images/"], {}, "but is a str"),
        ([X, "entropy"], {}, "Choose from max"),
        ([X], {"percentile": 0.999}, "between 50 and 100"),
    ],
)
def test_bad_data_is_explained_and_changes_nothing(qmodel, arguments, options, message):
    before = scales(qmodel)
    with pytest.raises(qat.QATError, match=message):
        qat.calibrate(qmodel, *arguments, **options)
    np.testing.assert_array_equal(scales(qmodel), before)


def test_a_frozen_model_cannot_be_calibrated():
    with pytest.raises(qat.QATError, match="before freeze"):
        qat.calibrate(qat.freeze(calibrated(dense_net())[0]), X)
