import hypothesis.strategies as st
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given

from qat_plugin.numerics.channels import as_columns, map_columns
from qat_plugin.numerics.fake_quant import fake_quantize, snap
from qat_plugin.numerics.formats import spread
from qat_plugin.numerics.kernel_scales import covering_scales, least_error_scales
from qat_plugin.numerics.qtype import QType

qtypes = st.builds(QType, st.integers(2, 8), narrow=st.booleans()) | st.builds(
    QType, st.integers(2, 7), unsigned=st.just(True)
)


def test_qtypes_have_their_documented_ranges():
    qtypes = QType(8, narrow=True), QType(8), QType(4, narrow=True), QType(4, unsigned=True)
    assert list(map(str, qtypes)) == ["-127..127", "-128..127", "-7..7", "0..15"]


@given(qtypes, st.floats(-15, 8), st.integers(0, 99), st.booleans())
def test_the_real_op_lands_on_the_nearest_integer_value(qtype, log_scale, seed, per_channel):
    rng = np.random.default_rng(seed)
    scale = np.asarray(10**log_scale * (rng.uniform(0.5, 2, 3) if per_channel else 1), np.float32)
    qvalues = rng.integers(qtype.low - 5, qtype.high + 5, (50, 3))
    x = ((qvalues + rng.uniform(-0.49, 0.49, qvalues.shape)) * scale).astype(np.float32)
    np.testing.assert_allclose(snap(x, scale, qtype) / scale, np.clip(qvalues, qtype.low, qtype.high), rtol=1e-6)


@pytest.mark.parametrize("qtype", [QType(4, narrow=True), QType(4, unsigned=True)])
@pytest.mark.parametrize("scale", [0.3, [0.2, 0.3, 0.5]])
def test_gradients_follow_the_lsq_paper(qtype, scale):
    rng = np.random.default_rng(0)
    x, scale = tf.constant(rng.normal(0, 3, (200, 3)), tf.float32), tf.constant(scale)
    upstream = rng.normal(size=x.shape).astype(np.float32)
    with tf.GradientTape() as tape:
        tape.watch([x, log_scale := tf.math.log(scale)])
        total = tf.reduce_sum(fake_quantize(x, scale, qtype, log_scale=log_scale) * upstream)
    by_x, by_log_scale = tape.gradient(total, [x, log_scale])
    v = (x / scale).numpy()
    slope = np.where(v <= qtype.low, qtype.low, np.where(v >= qtype.high, qtype.high, np.round(v) - v))
    np.testing.assert_array_equal(by_x, upstream * ((v > qtype.low) & (v < qtype.high)))
    np.testing.assert_allclose(by_log_scale / scale, (slope * upstream).sum(axis=0 if scale.ndim else None), rtol=1e-3)


def test_a_dead_channel_stays_zero_under_xla():
    qtype, columns = QType(8, narrow=True), tf.constant([[0.0, 1.0], [0.0, -0.25]])
    quantize = tf.function(lambda w: snap(w, covering_scales(w, qtype, True), qtype), jit_compile=True)
    np.testing.assert_allclose(quantize(columns), [[0, 1], [0, -32 / 127]], rtol=1e-6, atol=1e-20)


@pytest.mark.parametrize("per_channel", [True, False])
def test_least_error_scales_beat_covering_ones(per_channel):
    qtype, columns = QType(4, narrow=True), np.random.default_rng(0).laplace(size=(500, 4)).astype(np.float32)
    best, covering = (
        np.square(snap(columns, np.asarray(choose(columns, qtype, per_channel)), qtype) - columns).sum()
        for choose in (least_error_scales, covering_scales)
    )
    assert best < 0.85 * covering


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("bits", [2, 4, 7])
def test_the_search_on_a_sample_does_not_overlook_a_few_large_weights(bits, per_channel):
    qtype, columns = QType(bits, narrow=True), np.random.default_rng(0).standard_t(4, (2048, 1024)).astype(np.float32)

    def error(scales):
        return np.square(np.clip(np.round(columns / scales), qtype.low, qtype.high) * scales - columns).sum()

    covering = np.asarray(covering_scales(columns, qtype, per_channel))
    best = min(error(share * covering) for share in np.geomspace(1, 0.25, 8, dtype=np.float32))
    assert error(least_error_scales(columns, qtype, per_channel)) < 1.02 * best


@given(st.sets(st.integers(0, 3), min_size=1, max_size=3))
def test_columns_are_channels_on_any_axes(axes):
    axes, kernel = sorted(axes), np.ones((2, 3, 4, 5), np.float32)
    numbers = np.arange(as_columns(kernel, axes).shape[1], dtype=np.float32)
    numbered = map_columns(lambda columns: columns * numbers, kernel, axes)
    np.testing.assert_array_equal(numbered, kernel * spread(numbers, kernel.shape, axes))
