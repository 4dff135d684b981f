import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.calibration import reconstruction
from qat_plugin.calibration.input_moments import InputMoments
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.numerics.channels import as_columns
from qat_plugin.quantizing.pipeline import quantize_keras3
from tests.shapes import chain
from tests.support import assert_same, error, outputs, reloaded, wrappers

NEAREST, ADAPTIVE = (qat.Scheme(weight_bits=4, activation_bits=None, adaptive_rounding=on) for on in (False, True))
LAYERS = {
    "dense": ((24,), lambda: layers.Dense(8)),
    "einsum": ((5, 4, 6), lambda: layers.EinsumDense("abcd,cdef->abef", (5, 2, 3))),
    "strided": ((7, 8, 4), lambda: layers.Conv2D(6, (3, 2), strides=2, padding="same")),
    "grouped": ((6, 6, 8), lambda: layers.Conv2D(6, 3, groups=2)),
    "causal": ((9, 8), lambda: layers.Conv1D(6, 3, padding="causal", dilation_rate=2)),
    "depthwise": ((6, 6, 8), lambda: layers.DepthwiseConv2D(3, depth_multiplier=2, padding="same")),
    "volume": ((4, 4, 4, 4), lambda: layers.Conv3D(4, 2)),
}


def alike(shape, count, seed):
    """Inputs that move together, as neighbouring pixels and related channels do."""
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(count, *[1] * len(shape))) + rng.normal(0, 0.2, (count, *shape))).astype("float32")


@pytest.mark.parametrize("name", LAYERS)
def test_the_moments_are_those_of_what_the_kernel_meets(name):
    shape, make = LAYERS[name]
    model = chain(shape, make())
    (wrapper,) = wrappers(qat.quantize(model, ADAPTIVE)).values()
    x, moments = alike(shape, 4, 0) - 0.3, InputMoments(wrapper)
    moments.add(x, 1, exact := alike(shape, 4, 1))
    columns = np.asarray(as_columns(wrapper.kernel, wrapper.channel_axes))
    grouped = columns.reshape(len(columns), len(moments.sums.squares), -1)
    own, wanted = (outputs(model, inputs)[0].reshape(-1, columns.shape[1]) for inputs in (x, exact))
    squares = np.einsum("igc,gij,jgc->gc", grouped, moments.sums.squares, grouped).ravel()
    np.testing.assert_allclose(squares, np.square(own).sum(0), rtol=1e-3)
    shortfall = np.einsum("igc,gic->gc", grouped, moments.sums.shortfall).ravel()
    np.testing.assert_allclose(shortfall, (own * (wanted - own)).sum(0), rtol=1e-3, atol=1e-3)


@pytest.mark.once
@pytest.mark.parametrize("name", ["dense", "strided", "depthwise"])
def test_it_beats_rounding_to_nearest_on_new_data_and_leaves_the_float_weights(name):
    shape, make = LAYERS[name]
    model, new = chain(shape, make()), alike(shape, 64, 1)
    nearest, adaptive = (qat.quantize(model, s, calibration_data=alike(shape, 256, 0)) for s in (NEAREST, ADAPTIVE))
    expected = outputs(model, new)
    assert error(expected, outputs(adaptive, new)) < 0.75 * error(expected, outputs(nearest, new))
    assert error(outputs(adaptive, new), outputs(qat.freeze(adaptive), new)) < 1e-5
    assert_same(model.get_weights(), qat.strip(adaptive).get_weights())


def test_integer_values_are_chosen_once_are_saved_and_go_on_training(tmp_path):
    def qvalues(qmodel):
        return wrappers(qmodel)["a"].qvalues_and_scales()[0]

    x = alike((200,), 64, 0)
    qmodel = qat.quantize(chain((200,), layers.Dense(8, name="a")), ADAPTIVE)
    nearest = qvalues(qmodel)
    qat.calibrate(qmodel, x)
    chosen, qmodel = qvalues(qmodel), reloaded(qmodel, tmp_path)
    qat.calibrate(qmodel, x[:, ::-1] + 1)
    assert (chosen != nearest).any()
    np.testing.assert_array_equal(qvalues(qmodel), chosen)
    qmodel.compile(keras.optimizers.Adam(0.05), "mse")
    qmodel.train_on_batch(x, x[:, :8])
    assert (qvalues(qmodel) != chosen).mean() > 0.5


@pytest.mark.once
@pytest.mark.parametrize("x", [np.zeros((8, 24)), np.ones((1, 24))], ids=["zeros", "one example"])
def test_data_that_says_little_does_little_harm(x):
    model, new = chain((24,), layers.Dense(32)), np.random.default_rng(0).normal(size=(64, 24)).astype("float32")
    nearest, adaptive = (qat.quantize(model, scheme, calibration_data=x) for scheme in (NEAREST, ADAPTIVE))
    assert error(outputs(model, new), outputs(adaptive, new)) < 1.15 * error(outputs(model, new), outputs(nearest, new))


@pytest.mark.parametrize("scheme", [NEAREST, ADAPTIVE], ids=["nearest", "adaptive"])
def test_strip_moves_the_float_weights_only_as_far_as_their_integer_values_moved(scheme):
    model, x = chain((24,), layers.Dense(8, name="a")), alike((24,), 64, 0)
    qmodel = qat.quantize(model, scheme, calibration_data=x)
    assert_same(model.get_weights(), qat.strip(qmodel).get_weights())
    wrapper = wrappers(qmodel)["a"]
    start = np.multiply(*wrapper.qvalues_and_scales())
    # As in training: all weights drift the same way, a few by enough to change their integer values.
    wrapper.gain.assign(wrapper.gain + 1e-3)
    wrapper.kernel.assign(wrapper.kernel + wrapper.base_scale * np.where(np.eye(24, 8), 1.0, 0.3).astype("float32"))
    end, stripped = np.multiply(*wrapper.qvalues_and_scales()), qat.strip(qmodel)
    expected = model.get_layer("a").kernel + (end - start) if scheme is ADAPTIVE else end
    np.testing.assert_allclose(stripped.get_layer("a").kernel, expected, atol=1e-5)
    assert error(outputs(qmodel, x), outputs(stripped, x)) < 0.25


@pytest.mark.once
@pytest.mark.parametrize("target", ["tensorrt", "litert"])
def test_later_kernels_make_up_for_the_rounding_before_them(target):
    model = chain((8,), *(layers.Dense(32, "relu") for _ in range(4)), layers.Dense(8))
    x, new = np.random.default_rng(0).normal(size=(2, 4096, 8)).astype("float32")
    apart, together = (
        quantize_keras3(model, "w2a8", calibration_data=x, target=target, propagate_error=on) for on in (False, True)
    )
    assert error(outputs(model, new), outputs(together, new)) < 0.9 * error(outputs(model, new), outputs(apart, new))


@pytest.mark.once
def test_few_batches_wait_while_tensors_are_large_and_all_once_they_are_small(monkeypatch):
    monkeypatch.setattr(reconstruction, "_JOINED_EXAMPLES", 0)
    monkeypatch.setattr(reconstruction, "_WAITING_VALUES", 3 * 4 * 64)
    choose, rows = QuantizedLayer.choose_qvalues, []
    monkeypatch.setattr(QuantizedLayer, "choose_qvalues", lambda *args: (rows.append(args[1].rows), choose(*args)))
    model = chain((8,), *(layers.Dense(units) for units in (64, 32, 4, 4)))
    qat.quantize(model, ADAPTIVE, calibration_data=iter(np.split(alike((8,), 40, 0), 10)))
    assert rows == [12, 12, 24, 40]


@pytest.mark.once
@pytest.mark.parametrize(
    "mix", [lambda x: keras.ops.reshape(x, (2, 4, 8)), lambda x: keras.ops.cumsum(x, 0)], ids=["fails", "differs"]
)
def test_a_model_whose_examples_belong_together_gets_its_batches_as_they_are(mix, monkeypatch):
    model, x = chain((8,), layers.Dense(8), layers.Lambda(mix), layers.Dense(8)), np.split(alike((8,), 32, 0), 4)
    free = qat.quantize(model, ADAPTIVE, calibration_data=iter(x))
    monkeypatch.setattr(reconstruction, "_JOINED_EXAMPLES", 0)
    assert_same(qat.quantize(model, ADAPTIVE, calibration_data=iter(x)).get_weights(), free.get_weights())
