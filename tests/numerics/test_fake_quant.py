import hypothesis.strategies as st
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given

from qat_plugin.numerics.channels import as_columns, map_columns
from qat_plugin.numerics.fake_quant import fake_quantize, snap
from qat_plugin.numerics.formats import spread
from qat_plugin.numerics.kernel_scales import covering_steps, least_error_steps
from qat_plugin.numerics.qtype import Grid

grids = st.builds(Grid, st.integers(2, 8), narrow=st.booleans()) | st.builds(
    Grid, st.integers(2, 7), unsigned=st.just(True)
)


def test_grids_have_their_documented_codes():
    grids = Grid(8, narrow=True), Grid(8), Grid(4, narrow=True), Grid(4, unsigned=True)
    assert list(map(str, grids)) == ["-127..127", "-128..127", "-7..7", "0..15"]


@given(grids, st.floats(-15, 8), st.integers(0, 99), st.booleans())
def test_the_real_op_lands_on_the_nearest_code(grid, log_step, seed, per_channel):
    rng = np.random.default_rng(seed)
    step = np.asarray(10**log_step * (rng.uniform(0.5, 2, 3) if per_channel else 1), np.float32)
    codes = rng.integers(grid.low - 5, grid.high + 5, (50, 3))
    x = ((codes + rng.uniform(-0.49, 0.49, codes.shape)) * step).astype(np.float32)
    np.testing.assert_allclose(snap(x, step, grid) / step, np.clip(codes, grid.low, grid.high), rtol=1e-6)


@pytest.mark.parametrize("grid", [Grid(4, narrow=True), Grid(4, unsigned=True)])
@pytest.mark.parametrize("step", [0.3, [0.2, 0.3, 0.5]])
def test_gradients_follow_the_lsq_paper(grid, step):
    rng = np.random.default_rng(0)
    x, step = tf.constant(rng.normal(0, 3, (200, 3)), tf.float32), tf.constant(step)
    upstream = rng.normal(size=x.shape).astype(np.float32)
    with tf.GradientTape() as tape:
        tape.watch([x, log_step := tf.math.log(step)])
        total = tf.reduce_sum(fake_quantize(x, step, grid, log_step=log_step) * upstream)
    by_x, by_log_step = tape.gradient(total, [x, log_step])
    v = (x / step).numpy()
    slope = np.where(v <= grid.low, grid.low, np.where(v >= grid.high, grid.high, np.round(v) - v))
    np.testing.assert_array_equal(by_x, upstream * ((v > grid.low) & (v < grid.high)))
    np.testing.assert_allclose(by_log_step / step, (slope * upstream).sum(axis=0 if step.ndim else None), rtol=1e-3)


def test_a_dead_channel_stays_zero_under_xla():
    grid, columns = Grid(8, narrow=True), tf.constant([[0.0, 1.0], [0.0, -0.25]])
    quantize = tf.function(lambda w: snap(w, covering_steps(w, grid, True), grid), jit_compile=True)
    np.testing.assert_allclose(quantize(columns), [[0, 1], [0, -32 / 127]], rtol=1e-6, atol=1e-20)


@pytest.mark.parametrize("per_channel", [True, False])
def test_least_error_steps_beat_covering_ones(per_channel):
    grid, columns = Grid(4, narrow=True), np.random.default_rng(0).laplace(size=(500, 4)).astype(np.float32)
    best, covering = (
        np.square(snap(columns, np.asarray(choose(columns, grid, per_channel)), grid) - columns).sum()
        for choose in (least_error_steps, covering_steps)
    )
    assert best < 0.85 * covering


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("bits", [2, 4, 7])
def test_the_search_on_a_sample_does_not_overlook_a_few_large_weights(bits, per_channel):
    grid, columns = Grid(bits, narrow=True), np.random.default_rng(0).standard_t(4, (2048, 1024)).astype(np.float32)

    def error(steps):
        return np.square(np.clip(np.round(columns / steps), grid.low, grid.high) * steps - columns).sum()

    covering = np.asarray(covering_steps(columns, grid, per_channel))
    best = min(error(share * covering) for share in np.geomspace(1, 0.25, 8, dtype=np.float32))
    assert error(least_error_steps(columns, grid, per_channel)) < 1.02 * best


@given(st.sets(st.integers(0, 3), min_size=1, max_size=3))
def test_columns_are_channels_on_any_axes(axes):
    axes, kernel = sorted(axes), np.ones((2, 3, 4, 5), np.float32)
    numbers = np.arange(as_columns(kernel, axes).shape[1], dtype=np.float32)
    numbered = map_columns(lambda columns: columns * numbers, kernel, axes)
    np.testing.assert_array_equal(numbered, kernel * spread(numbers, kernel.shape, axes))
