"""The whole job, on every shape of model."""

import keras
import numpy as np
import pytest
from keras import layers, tree

import qat_plugin as qat
from qat_plugin.tracing.keras_private import maker
from tests.shapes import SHAPES, detector
from tests.support import assert_same, error, inputs_for, once, outputs, randomize, reloaded, wrappers

pytestmark = pytest.mark.allow_minor_warnings


def assert_near(expected, actual, tolerance):
    assert 0 < error(expected, actual) < tolerance
    # Rounding scatters the outputs but hardly scales them, as a wrong scale or a lost branch would.
    for ours, theirs in zip(expected, actual, strict=True):
        assert np.vdot(ours, theirs) / np.vdot(ours, ours) == pytest.approx(1, abs=tolerance / 4)


def take(model, kernels, folder, scheme="w8a8", rules=(), tolerance=0.06):
    x = inputs_for(randomize(model))
    expected, before = outputs(model, x), model.get_weights()
    qmodel = qat.quantize(model, scheme, calibration_data=x, rules=rules)
    assert len(wrappers(qmodel)) == kernels
    assert qmodel.output_names == model.output_names
    assert_near(expected, outputs(qmodel, x), tolerance)

    stripped = qat.strip(qmodel)
    assert all(not type(layer).__module__.startswith("qat_plugin") for layer in stripped._flatten_layers())
    assert error(expected, outputs(stripped, x)) < 1e-5

    qmodel.compile(keras.optimizers.SGD(1e-5), tree.map_structure(lambda _: "mse", model.output))
    untrained = [variable.numpy() for variable in qmodel.trainable_weights]
    assert np.isfinite(qmodel.train_on_batch(x, tree.pack_sequence_as(model.output, [y + 1 for y in expected]))).all()
    assert any(
        (variable.numpy() != old).any() for variable, old in zip(qmodel.trainable_weights, untrained, strict=True)
    )
    assert_same(before, model.get_weights())

    assert_same(outputs(qmodel, x), outputs(reloaded(qmodel, folder), x))
    shapes = {maker(t).name: a.shape[1:] for t, a in zip(model.inputs, tree.flatten(x), strict=True)}
    report = qat.export(qmodel, folder / "exported", format="tensorrt", validation_data=x, input_shape=shapes)
    # This builder has no INT8 transposed convolution, and TensorRT has neither tables nor loops in integers.
    lacking = layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose, layers.Embedding, layers.RNN
    in_float = {name for name, wrapper in wrappers(qmodel).items() if isinstance(wrapper.layer, lacking)}
    assert set(wrappers(qmodel)) - set(report.integer_layers) == in_float
    assert set(wrappers(qmodel)) & set(report.float_layers) == in_float
    assert report.relative_error < 0.02
    return qmodel


# Other shapes, or the tests of one format, take the same parts of Keras through both versions.
COVERED_ELSEWHERE = {
    "called_twice_on_different_ranges",
    "convnext_block",
    "einsum",
    "one_dimensional",
    "siamese",
    "free_height_and_width",
    "segmentation_decoder",
    "three_dimensional",
}


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("name", [once(name) if name in COVERED_ELSEWHERE else name for name in SHAPES])
def test_takes(name, tmp_path):
    build, kernels = SHAPES[name]
    take(build(), kernels, tmp_path, rules=[qat.Rule("decoder", skip=True)] if name == "tied_autoencoder" else [])


@pytest.mark.slow
@pytest.mark.once
def test_takes_a_detector_with_heads_of_two_widths(tmp_path):
    rules = [qat.Rule("class?", weight_bits=4, activation_bits=4)]
    qmodel = take(detector(), 17, tmp_path, rules=rules, tolerance=0.12)
    rows = {row.name: (row.weight_bits, row.activation_bits) for row in qat.summary(qmodel).rows}
    assert (rows["box1"], rows["class1"]) == ((8, 8), (4, 4))


def random_graph(rng):
    tensors, kernels = [keras.Input((6, 6, 4))], 1
    for _ in range(rng.integers(4, 10)):
        x, other = tensors[-1], tensors[rng.integers(len(tensors))]
        weighted = [
            layers.Conv2D(4, int(rng.choice([1, 3])), padding="same", use_bias=bool(rng.integers(2))),
            layers.DepthwiseConv2D(3, padding="same", activation="relu"),
            layers.Dense(4),
            lambda x, other=other: layers.Conv2D(4, 1)(layers.Concatenate()([x, other])),
            lambda x: x * layers.Conv2D(4, 1, activation="sigmoid")(keras.ops.mean(x, (1, 2), keepdims=True)),
            keras.Sequential([layers.ZeroPadding2D(), layers.Conv2D(4, 3), layers.BatchNormalization()]),
        ]
        plain = [
            layers.BatchNormalization(),
            layers.ReLU(6.0),
            layers.Dropout(0.1),
            layers.Permute((2, 1, 3)),
            layers.MaxPooling2D(3, 1, "same"),
            layers.AveragePooling2D(3, 1, "same"),
            lambda x, other=other: x + other,
            lambda x: x + 0.5,
        ]
        choice = rng.integers(len(weighted + plain))
        kernels += choice < len(weighted)
        tensors.append((weighted + plain)[choice](x))
    return keras.Model(tensors[0], [layers.Conv2D(2, 1)(tensors[-1]), tensors[len(tensors) // 2]]), kernels


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("seed", range(8))
def test_takes_a_random_graph(seed, tmp_path):
    model, kernels = random_graph(np.random.default_rng(seed))
    scheme, tolerance = [("w8a8", 0.04), ("w4a4", 0.25)][seed % 2]
    take(model, kernels, tmp_path, scheme, tolerance=tolerance)
    if scheme == "w4a4":
        # The noise of four bits could hide a fault in the graph, which shows at eight.
        x = inputs_for(model)
        assert_near(outputs(model, x), outputs(qat.quantize(model, calibration_data=x), x), 0.04)
