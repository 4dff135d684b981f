"""Kernels of fewer than 8 bits learn what float kernels learn, as far as their levels allow."""

import numpy as np
import pytest
from keras import layers, ops, optimizers

import qat_plugin as qat
from qat_plugin.numerics import kernel_training
from tests.shapes import chain
from tests.support import error, once, outputs, reloaded, throughout, wrappers

X = np.random.default_rng(0).normal(size=(512, 64)).astype("float32")
TRUTH = np.random.default_rng(1).normal(size=(64, 16)).astype("float32") / 8


def weights_only(bits=4, **options):
    return qat.Scheme(weight_bits=bits, activation_bits=None, **options)


def linear(kernel):
    model = chain((len(kernel),), layers.Dense(kernel.shape[1], use_bias=False, name="a"))
    model.set_weights([kernel])
    return model


def fit(model, y, optimizer, steps, **options):
    model.compile(optimizer, "mse", jit_compile=False, steps_per_execution=16)
    model.fit(np.tile(X, (steps // 16, 1)), np.tile(y, (steps // 16, 1)), shuffle=False, verbose=0, **options)


def qvalues(qmodel):
    return wrappers(qmodel)["a"].qvalues_and_scales()[0]


@pytest.mark.parametrize(
    ("scheme", "start", "end"),
    [
        (weights_only(adaptive_rounding=True), 0.01, 1),
        once(weights_only(adaptive_rounding=True), 1, 0.01),
        once(weights_only(adaptive_rounding=True), 0, 0.01),
        once(weights_only(), 1, 0.01),
        once(weights_only(per_channel=False), 0.01, 1),
        once(weights_only(adaptive_rounding=True, block_size=32), 0, 1),
        once(weights_only(adaptive_rounding=True, block_size=32), 1, 0.01),
        once(weights_only(first_last_bits=8), 0.01, 1),
    ],
)
def test_scales_keep_up_with_a_kernel_that_grows_or_shrinks(scheme, start, end):
    qmodel, y = qat.quantize(linear(TRUTH[::-1] * start), scheme, calibration_data=X), X @ TRUTH * end
    rate = optimizers.schedules.ExponentialDecay(0.02 * max(start, end), 320, 0.003)
    fit(qmodel, y, optimizers.Adam(rate, epsilon=1e-12, beta_2=0.9), 320)
    # Four bits cost about 11%.
    bound = 0.03 if scheme.first_last_bits else 0.22
    assert error([y], outputs(qmodel, X)) < bound
    assert error([y], outputs(qat.freeze(qmodel), X)) < bound
    assert error([y], outputs(qat.strip(qmodel), X)) < 0.45


@pytest.mark.parametrize("bits", [2, once(3), once(4), once(8)])
@pytest.mark.parametrize("adaptive", [False, True])
def test_a_training_call_leaves_scales_that_fit_alone(bits, adaptive):
    kernel = np.random.default_rng(2).standard_t(4, TRUTH.shape).astype("float32")
    kernel[:, 0], kernel[:, 1], kernel[:, 2] = 0, 1, np.eye(64)[0]
    qmodel = qat.quantize(linear(kernel), weights_only(bits, adaptive_rounding=adaptive), calibration_data=X)
    before = outputs(qmodel, X)
    np.testing.assert_array_equal(outputs(qmodel, X, training=True), before)


@pytest.mark.parametrize(("scheme", "size"), [(weights_only(block_size=32), 1e-7), once(throughout("nvfp4"), 3.0)])
def test_refitted_blocks_come_out_at_the_size_that_they_were_rounded_for(scheme, size):
    qmodel = qat.quantize(linear(np.tile(TRUTH, 4)), scheme, calibration_data=X)
    wrapper = wrappers(qmodel)["a"]
    before = wrapper.base_scale.numpy()
    wrapper.kernel.assign(wrapper.kernel * size)
    qmodel(X, training=True)
    assert (wrapper.base_scale.numpy() != before).mean() > 0.9
    np.testing.assert_array_equal(wrapper.block_scales(), wrapper.base_scale)


class Table(optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return ops.take(np.linspace(1e-4, 0.01, 17, dtype="float32"), step)


@pytest.mark.once
def test_a_rate_schedule_may_end_with_the_run():
    qmodel, y = qat.quantize(linear(TRUTH), weights_only()), X @ TRUTH[::-1]
    before = error([y], outputs(qmodel, X))
    fit(qmodel, y, optimizers.Adam(Table()), 16)
    assert error([y], outputs(qmodel, X)) < 0.9 * before


@pytest.mark.once
def test_frozen_ranges_stay_however_the_kernel_grows():
    qmodel = qat.quantize(linear(TRUTH / 100), weights_only(adaptive_rounding=True), calibration_data=X)
    before = wrappers(qmodel)["a"].qvalues_and_scales()[1]
    fit(qmodel, X @ TRUTH, optimizers.Adam(0.01), 16, callbacks=[qat.callbacks.QuantizationSchedule(freeze_ranges=0)])
    np.testing.assert_array_equal(wrappers(qmodel)["a"].qvalues_and_scales()[1], before)


def test_a_weight_beyond_the_last_level_comes_back():
    qmodel = qat.quantize(linear(TRUTH), weights_only(adaptive_rounding=True), calibration_data=X)
    wrapper, before = wrappers(qmodel)["a"], qvalues(qmodel)
    last = np.abs(before) == 7
    wrapper.kernel.assign_add(wrapper.base_scale * np.sign(before) * last * 0.6)
    fit(qmodel, X @ (TRUTH * np.where(last, 0.5, 1)), optimizers.Adam(3e-3), 64)
    assert last.sum() > 8
    assert np.abs(qvalues(qmodel)[last]).max() < 6


@pytest.mark.once
def test_with_noisy_targets_damping_keeps_weights_nearer_their_best_levels(monkeypatch):
    y = X @ TRUTH
    noisy = np.tile(y, (20, 1)) + np.random.default_rng(2).normal(0, 2, (20 * len(y), 16))
    errors = []
    for damping in kernel_training._DAMPING, 1e-9:
        monkeypatch.setattr(kernel_training, "_DAMPING", damping)
        qmodel = qat.quantize(linear(TRUTH), weights_only(3, adaptive_rounding=True), calibration_data=X)
        qmodel.compile(optimizers.Adam(optimizers.schedules.CosineDecay(2e-3, 320)), "mse", jit_compile=False)
        qmodel.fit(np.tile(X, (20, 1)), noisy, shuffle=False, verbose=0)
        errors.append(error([y], outputs(qmodel, X)))
    assert errors[0] < 0.95 * errors[1]


@pytest.mark.parametrize("name", ["Adam", once("RMSprop"), once("Lamb")])
def test_a_low_rate_changes_integer_values_as_it_changes_a_float_model(name):
    model, y = linear(TRUTH), X @ TRUTH[::-1]
    qmodel = qat.quantize(model, weights_only(adaptive_rounding=True), calibration_data=X)
    gains = []
    for trainee in qmodel, model:
        before = error([y], outputs(trainee, X))
        fit(trainee, y, getattr(optimizers, name)(5e-4 if name == "Lamb" else 5e-5), 256)
        gains.append(before - error([y], outputs(trainee, X)))
    assert gains[0] > gains[1] > 0.02


@pytest.mark.once
def test_a_rate_that_could_diverge_is_not_raised():
    model, y = linear(TRUTH), X @ TRUTH[::-1]
    qmodel = qat.quantize(model, weights_only(adaptive_rounding=True), calibration_data=X)
    for trainee in qmodel, model:
        fit(trainee, y, optimizers.SGD(1e-5), 16)
    own, floats = (np.linalg.norm(each.get_layer("a").kernel - TRUTH) for each in (qmodel, model))
    assert own == pytest.approx(floats, rel=0.05)


def two_norms():
    stack = [layers.Dense(8, name="a"), layers.BatchNormalization(name="narrow"), layers.ReLU()]
    stack += [layers.Dense(8, name="b"), layers.BatchNormalization(name="wide"), layers.Dense(16, name="c")]
    return chain((64,), *stack)


@pytest.mark.parametrize(
    ("scheme", "name", "keep_class", "factor"),
    [
        ("w2a2", "Adam", False, 9.34),
        once("w4a4", "Adam", True, 2.58),
        once("w4a8", "Adam", False, 1),
        once("w2a2", "Adadelta", False, 1),
    ],
)
def test_only_a_batch_norm_before_few_bits_has_its_rate_raised(scheme, name, keep_class, factor, tmp_path):
    qmodel = reloaded(qat.quantize(two_norms(), scheme, calibration_data=X, keep_class=keep_class), tmp_path)
    # Their first step is the rate, whatever the gradient.
    options = {"rho": 0.0, "epsilon": 1.0} if name == "Adadelta" else {}
    qmodel.compile(getattr(optimizers, name)(1e-3, **options), "mse", jit_compile=False)
    qmodel.train_on_batch(X, 1e6 * X @ TRUTH)
    for norm, expected in ("narrow", factor), ("wide", 1):
        steps = np.abs(qmodel.get_layer(norm).gamma.numpy() - 1)
        assert np.median(steps) == pytest.approx(1e-3 * expected, rel=0.02)
