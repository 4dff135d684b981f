import functools

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import qat_plugin as qat
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.numerics import following, tracking
from qat_plugin.numerics.histogram import Histogram
from qat_plugin.numerics.qtype import QType
from tests.shapes import chain
from tests.support import quantizers

VALUES = np.random.default_rng(0).laplace(size=100_000).astype(np.float32)


def histogram_of(*parts):
    histogram = Histogram()
    for part in parts:
        histogram.add(part, part.min()[None], part.max()[None])
    return histogram


def test_max_and_percentile_match_numpy():
    histogram, qtype = histogram_of(VALUES), QType(8)
    assert histogram.scale(qtype, "max") * 127 == pytest.approx(np.abs(VALUES).max(), rel=1e-3)
    assert histogram.scale(qtype, "percentile", 99) * 127 == pytest.approx(np.percentile(np.abs(VALUES), 99), rel=1e-2)


@pytest.mark.parametrize("qtype", [QType(8), QType(4), QType(4, unsigned=True)])
def test_mse_is_as_good_as_a_search_on_the_values(qtype):
    values = np.abs(VALUES) if qtype.unsigned else VALUES

    def squared_error(scale):
        return np.square(np.clip(np.round(values / scale), qtype.low, qtype.high) * scale - values).mean()

    best = min(map(squared_error, np.linspace(1, 14, 100) / qtype.high))
    assert squared_error(histogram_of(values).scale(qtype, "mse")) < 1.02 * best


def test_the_order_and_scale_of_batches_do_not_matter():
    small, large = VALUES[:500] * 1e-6, VALUES[500:]
    assert histogram_of(small, large).scale(QType(4), "mse") == histogram_of(large, small).scale(QType(4), "mse")


@pytest.mark.parametrize("method", ["max", "percentile", "mse"])
def test_a_tensor_of_zeros_gets_a_usable_scale(method):
    assert histogram_of(np.zeros(9, np.float32)).scale(QType(8), method, 99.0) == pytest.approx(1 / 127, rel=1e-3)


@pytest.mark.parametrize("pixels", [np.arange(256), np.arange(256) / 255, np.arange(4081) / 2040 - 1])
def test_no_pixel_value_sits_on_a_rounding_tie(pixels):
    qvalues = pixels / histogram_of(pixels.astype(np.float32)).scale(QType(8), "max")
    assert np.abs(qvalues % 1 - 0.5).min() > 1e-4


def follow(targets, *, learned=False, bits=8, count=2**15, ema_momentum=0.0):
    """The scale after batches that need these."""
    state = following.Range(tf.constant(123.0), None, tf.constant(0.0), tf.constant(0.0))
    qtype = QType(bits)
    for target in targets:
        needs = tf.constant([target], tf.float32)
        if learned:
            state = following.settle(state, needs, needs, qtype.high, qtype.is_coarse)
        else:
            state = following.follow(state, needs, tf.constant(float(count)), qtype.high, ema_momentum)
    return float(state.scale)


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ([2], 2),
        ([2, np.nan, np.inf, 0, 1e30, 2], 2),
        ([1e30, 2, 2, 2], 2),
        ([2] * 5 + [500] * 3, 500),
        ([2] * 100 + ([60] + [2] * 40) * 4, 60),
        ([60] * 100 + ([2] * 40 + [60]) * 3 + [2] * 40, 60),
        ([2] * 100 + ([60] + [2] * 110) * 2, 2),
        ([2] * 5 + [1e6, 2, 2] * 5, 2),
        ([60] * 100 + [2] * 100, 2),
        ([60] * 100 + [2] * 99, 60),
        ([8] * 100 + [3] * 7 + [1.5], 8),
        ([8] * 100 + [3] * 7 + [1.5] * 8, 1.5),
    ],
    ids=[
        *("first", "stray batches", "stray first batch", "lasting change", "a rare value is found"),
        *("a rare value is kept", "strays far apart", "frequent bad batches", "a value that is gone"),
        *("sorted data", "one batch far short by chance", "far short for good"),
    ],
)
def test_tracking(targets, expected):
    assert follow(targets) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("steps", [10, 40, 200])
@pytest.mark.parametrize("factor", [100, 0.01])
@pytest.mark.parametrize(("options", "least", "most"), [({}, 0.75, 4), ({"learned": True, "bits": 4}, 0.5, 2)])
def test_a_range_keeps_up_with_a_hundredfold_change(steps, factor, options, least, most):
    targets = [1] * 100 + list(np.geomspace(1, factor, steps)) + [factor] * 10
    assert least < follow(targets, **options) / factor < most


def test_the_range_of_a_steady_tensor_with_heavy_tails_never_collapses():
    peaks = np.exp(0.4 * np.random.default_rng(0).normal(size=(300, 1, 200))).astype("float32")
    state = following.Range(tf.fill([200], 2.5), None, tf.fill([200], following.MEMORY), tf.zeros(200))
    step = tf.function(lambda old, needs: following.follow(old, needs, tf.fill([200], 2048.0), 127, 0.0))
    for needs in peaks:
        state = step(state, needs)
        assert np.min(state.scale) > np.percentile(peaks, 90)


def test_a_small_batch_is_covered_soon_but_a_lone_one_adds_little():
    assert follow([2] * 20 + [3] * 15, count=64) == pytest.approx(3, rel=0.02)
    assert follow([2] * 20 + [12], count=64) < 2.35


def test_a_range_shrinks_no_faster_than_averaged_weights_do():
    targets = [1] * 20 + list(np.geomspace(1, 0.01, 20)) + [0.01] * 100
    average = functools.reduce(lambda kept, new: 0.98 * kept + 0.02 * new, targets)
    assert average < follow(targets, ema_momentum=0.98) < 1.5 * average


@pytest.mark.parametrize("distribution", ["normal", "laplace"])
@pytest.mark.parametrize("shape", [(32, 2), (32, 32), (32, 1024)])
def test_a_steady_tensor_keeps_about_the_error_of_its_calibrated_range(distribution, shape):
    draw = getattr(np.random.default_rng(0), distribution)
    values, quantizer = np.float32(draw(size=2**18)), ActivationQuantizer(QType(8), "")
    quantizer.set_scale(histogram_of(values).scale(QType(8), "mse"))
    before = np.std(quantizer(values) - values)
    train = tf.function(lambda batch: quantizer(batch, training=True))
    for _ in range(200):
        train(np.float32(draw(size=shape)))
    assert np.std(quantizer(values) - values) < 1.2 * before


def test_a_learned_range_is_an_average_and_then_stops_following():
    assert follow([2, 3], learned=True) == pytest.approx(2.5)
    targets = [2] * 100 + [3] * 10
    assert follow(targets, learned=True) == pytest.approx(2)
    assert follow(targets) > 2.05


def test_a_learned_range_that_starts_again_allows_for_its_gain():
    quantizer, x = ActivationQuantizer(QType(4), "", learned=True), np.ones((4, 4), "float32")
    quantizer.set_scale(1e-3)
    quantizer.gain.assign(0.1)
    for _ in range(3):
        quantizer(x, training=True)
    assert quantizer.ends()[1] == pytest.approx(1, rel=0.01)


def test_the_sample_reaches_every_channel():
    channels = np.broadcast_to(np.arange(64.0), (2, 32, 32, 64))
    sample = tracking.sample(tf.constant(channels), 2048)
    assert len(sample) < 4200
    assert len(np.unique(sample)) == 64


def test_samples_reach_every_position():
    positions = tf.constant(np.broadcast_to(np.arange(1200.0).reshape(20, 60), (16, 20, 60)))
    assert len(np.unique(tracking.sample(positions, 100))) == 1200
    assert len(np.unique([tracking.places_in_turn(positions, 100, turn) for turn in range(16)])) == 1200


def with_large_position(share, sign=1, count=128, shape=(197, 64)):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, *shape)).astype("float32")
    x[:: round(1 / share), 3, 5] = sign * rng.uniform(50, 60, round(count * share))
    return x


def reach(quantizer, sign):
    return sign * quantizer.ends()[sign > 0]


@pytest.mark.parametrize(
    ("target", "share", "sign"), [("tensorrt", 1, 1), ("tensorrt", 1 / 64, -1), ("litert", 1 / 32, -1)]
)
def test_calibration_covers_one_large_position(target, share, sign):
    x = with_large_position(share, sign)
    qmodel = qat.quantize(chain(x.shape[1:], layers.Dense(2)), target=target, calibration_data=x)
    assert reach(next(iter(quantizers(qmodel).values())), sign) == pytest.approx(np.abs(x).max(), rel=0.01)


def test_calibration_clips_large_values_that_keep_to_no_position():
    x = with_large_position(1 / 32)
    x = np.stack([np.roll(example, index, axis=0) for index, example in enumerate(x)])
    qmodel = qat.quantize(chain(x.shape[1:], layers.Dense(2)), calibration_data=x)
    assert reach(next(iter(quantizers(qmodel).values())), 1) < 35


@pytest.mark.parametrize(
    ("qtype", "share", "sign", "calibrated"),
    [
        (QType(8), 1, 1, False),
        (QType(8), 1 / 32, -1, False),
        (QType(8, unsigned=True, asymmetric=True), 1 / 32, -1, False),
        (QType(8, unsigned=True, asymmetric=True), 1 / 32, 1, True),
        (QType(4), 1 / 32, 1, True),
    ],
)
def test_training_covers_one_large_position_under_xla(qtype, share, sign, calibrated):
    x, quantizer = with_large_position(share, sign), ActivationQuantizer(qtype, "", learned=qtype.bits < 8)
    if calibrated:
        quantizer.set_scale(*(qtype.covering(-4, 55) if qtype.asymmetric else [qtype.scale_for(55)]))
    train = tf.function(lambda batch: quantizer(batch, training=True), jit_compile=True)
    for batch in np.split(np.roll(x, 20, axis=0), 32) * 2:
        train(batch)
    assert 49 < reach(quantizer, sign) < 61


def test_training_does_not_clip_the_tails_of_a_tensor_with_few_values():
    values = VALUES[: 300 * 32, None]
    qmodel = qat.quantize(chain((1,), layers.Dense(1)), calibration_data=values)
    (quantizer,) = quantizers(qmodel).values()
    calibrated = float(quantizer.scale())
    qmodel.compile("sgd", "mse")
    qmodel.fit(values, values, batch_size=32)
    # A batch's peak is under half of the calibrated range, on average.
    assert float(quantizer.scale()) == pytest.approx(calibrated, rel=0.05)
