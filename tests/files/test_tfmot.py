import os
import sys
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers

import qat_plugin as qat
from qat_plugin.files.tfmot.original import import_tfmot
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.lookup import layers_of
from qat_plugin.layers.quantized_layer import QuantizedLayer

tfmot = import_tfmot().quantization.keras
quantizers = tfmot.quantizers
annotate = tfmot.quantize_annotate_layer
n_bit = tfmot.experimental.default_n_bit

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5", "ignore:Weights stay in float")
IMAGES = np.random.default_rng(0).uniform(-1, 2, (32, 6, 6, 3)).astype("float32")
ROWS = IMAGES[:, 0, :, 0]


class Config(tfmot.QuantizeConfig):
    def __init__(self, weights=None, output=None):
        self.weights, self.output = weights, output

    def get_weights_and_quantizers(self, layer):
        return [(layer.kernel, self.weights)] if self.weights else []

    def set_quantize_weights(self, layer, quantize_weights):
        if quantize_weights:
            layer.kernel = quantize_weights[0]

    def get_activations_and_quantizers(self, layer):
        return []

    def set_quantize_activations(self, layer, quantize_activations):
        pass

    def get_output_quantizers(self, layer):
        return [self.output] if self.output else []

    def get_config(self):
        return {"weights": self.weights, "output": self.output}

    @classmethod
    def from_config(cls, config):
        return cls(
            **{
                key: tf_keras.utils.deserialize_keras_object(q) if isinstance(q, dict) else q
                for key, q in config.items()
            }
        )


def residual():
    tf_keras.utils.set_random_seed(0)
    images = tf_keras.Input((6, 6, 3), name="images")
    skip = layers.ReLU(name="relu")(layers.BatchNormalization(name="bn")(layers.Conv2D(4, 3, name="conv")(images)))
    x = layers.DepthwiseConv2D(3, padding="same", name="depthwise")(skip)
    x = layers.MaxPooling2D()(layers.Add(name="add")([skip, x]))
    x = layers.Dense(8, activation="tanh", name="frozen", trainable=False)(layers.Flatten()(x))
    return tf_keras.Model(images, layers.Dense(3, activation="softmax", name="head")(x))


def stack(*inner):
    tf_keras.utils.set_random_seed(0)
    return tf_keras.Sequential([tf_keras.Input((6,)), *inner])


def dense(name, activation="relu"):
    return layers.Dense(5, activation=activation, name=name)


def with_ranges(model, x, steps=20):
    @tf.function
    def run():
        for _ in tf.range(steps):
            model(x, training=True)

    run()
    return model


def limit(model, layer, name):
    return next(w.numpy() for w in model.get_layer(layer).weights if w.name.endswith(f"{name}:0"))


def kernels(qmodel):
    return {layer.name: (str(layer.qtype), layer.channels) for layer in layers_of(qmodel, QuantizedLayer)}


def widths(qmodel):
    return [layer.qtype.bits for layer in qmodel.layers if isinstance(layer, ActivationQuantizer)]


def outcomes(report):
    return {change.quantizer: change.outcome for change in report.changes}


@pytest.fixture(scope="module")
def trained():
    model = tfmot.quantize_model(residual())
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(IMAGES, np.arange(32) % 3, batch_size=2, verbose=0)
    return model


@pytest.fixture(scope="module")
def imported(trained):
    return qat.from_tfmot(trained, validation_data=IMAGES)


def test_weights_widths_and_ranges_come_over(trained, imported):
    qmodel, report = imported
    narrow = "-127..127"
    assert kernels(qmodel) == {"conv": (narrow, 4)} | dict.fromkeys(["depthwise", "frozen", "head"], (narrow, None))
    np.testing.assert_array_equal(qmodel.get_layer("conv").kernel, limit(trained, "quant_conv", "kernel"))
    assert not qmodel.get_layer("frozen").trainable_weights
    for name, peak in [("relu", limit(trained, "quant_relu", "output_max")), ("images", IMAGES.max()), ("frozen", 1)]:
        assert float(qmodel.get_layer(f"{name}.quant").scale()) * 127 == pytest.approx(peak, rel=0.01)
    assert {
        "conv kernel": "kept",
        "relu.quant": "range from relu",
        "frozen.quant": "range from the activation's bounds",
        "depthwise output": "dropped",
        "head before softmax": "dropped",
    }.items() <= outcomes(report).items()
    assert "still 98% their initial ±6" in str(report)


def test_the_agreement_is_that_of_the_two_models(trained, imported):
    qmodel, report = imported
    old, new = trained(IMAGES).numpy(), qmodel(IMAGES).numpy()
    assert report.relative_error == pytest.approx(np.linalg.norm(old - new) / np.linalg.norm(old), rel=0.05)
    assert report.relative_error < 0.05
    assert report.top1_agreement == np.mean(old.argmax(1) == new.argmax(1))
    assert "on 32 examples" in str(report)


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_files_open_without_tfmot_and_are_measured_with_it(trained, imported, suffix, tmp_path, monkeypatch):
    trained.save(path := tmp_path / f"model{suffix}")
    report = qat.from_tfmot(path, validation_data=IMAGES)[1]
    assert (report.changes, report.relative_error) == (imported[1].changes, imported[1].relative_error)

    monkeypatch.setitem(sys.modules, "tensorflow_model_optimization", None)
    with pytest.warns(qat.QATWarning, match="from_tfmot") as caught:
        qmodel = qat.load_model(path)
    place = __file__ if sys.version_info >= (3, 12) else "qat_plugin"
    assert [w.filename for w in caught if w.category is qat.QATWarning] == [place]
    np.testing.assert_equal(qmodel.get_weights(), imported[0].get_weights())
    assert "qat-plugin[tfmot]" in qat.from_tfmot(path, validation_data=IMAGES)[1].not_measured


@pytest.mark.once
def test_the_result_trains_and_reloads(trained, tmp_path):
    before = trained.get_weights()
    with pytest.warns(qat.QATWarning, match="from_tfmot"):
        qmodel = qat.quantize(trained)
    qmodel.compile("adam", "sparse_categorical_crossentropy")
    qmodel.train_on_batch(IMAGES, np.arange(32) % 3)
    assert not np.array_equal(qmodel.get_layer("conv").kernel, limit(trained, "quant_conv", "kernel"))
    np.testing.assert_equal(trained.get_weights(), before)
    qmodel.save(tmp_path / "ours.keras")
    np.testing.assert_array_equal(qat.load_model(tmp_path / "ours.keras")(IMAGES), qmodel(IMAGES))


@pytest.mark.once
def test_the_result_exports_to_onnx(imported, tmp_path):
    report = qat.export(imported[0], tmp_path / "ours.onnx", format="onnx", validation_data=IMAGES)
    assert report.integer_layers == ["conv", "depthwise", "frozen", "head"]


def test_four_bits_keep_tfmots_scales(tmp_path):
    scheme = n_bit.DefaultNBitQuantizeScheme(num_bits_weight=4, num_bits_activation=4)
    model = tfmot.quantize_apply(tfmot.quantize_annotate_model(stack(dense("a"), dense("b", None))), scheme)
    with_ranges(model, ROWS, steps=8000).save(tmp_path / "model.h5")
    qmodel, report = qat.from_tfmot(tmp_path / "model.h5")
    assert (kernels(qmodel), widths(qmodel)) == (dict.fromkeys("ab", ("-7..7", None)), [4, 4])
    assert qmodel.get_layer("b").qvalues_and_scales()[1] == pytest.approx(limit(model, "quant_b", "kernel_max") / 7)
    peak = limit(model, "quant_a", "post_activation_max")
    assert float(qmodel.get_layer("a.quant").scale()) == pytest.approx(peak / 15, rel=0.01)
    assert not report.notes
    assert "not measured, as no validation_data" in str(report)


def test_a_users_config_is_read_live_and_refused_in_a_file(tmp_path):
    last_value = quantizers.LastValueQuantizer(5, per_axis=True, symmetric=False, narrow_range=False)
    all_values = quantizers.AllValuesQuantizer(6, per_axis=False, symmetric=True, narrow_range=False)
    annotated = stack(annotate(dense("a"), Config(last_value, all_values)), annotate(dense("b")), dense("c"))
    with tfmot.quantize_scope({"Config": Config}):
        model = with_ranges(tfmot.quantize_apply(annotated), ROWS)
    qmodel, report = qat.from_tfmot(model)
    assert (kernels(qmodel), widths(qmodel)) == ({"a": ("-16..15", 5), "b": ("-127..127", None)}, [8, 6])
    assert outcomes(report)["a kernel"] == "symmetric scales from the weights"
    assert ("c kernel", "float", "float", "kept") in report.changes
    model.save(tmp_path / "model.h5")
    with pytest.raises(qat.QATError, match=r"QuantizeConfig Config.*quantize_scope"):
        qat.load_model(tmp_path / "model.h5")


def test_an_untrained_model_gets_no_ranges_of_six():
    model = tfmot.quantize_model(stack(dense("a"), dense("b")))
    with pytest.warns(qat.QATWarning, match="no range for 2 quantizer"):
        qmodel = qat.quantize(model)
    with pytest.raises(qat.QATError, match="no range yet"):
        qmodel(ROWS)
    assert qat.from_tfmot(model, validation_data=ROWS)[1].not_measured == "some quantizers have no range"


def test_calibration_data_fills_only_the_gaps():
    annotated = stack(annotate(dense("a")), layers.Lambda(lambda x: x * 50), annotate(dense("b")))
    model = with_ranges(tfmot.quantize_apply(annotated), ROWS)
    assert len(qat.from_tfmot(model)[1].without_range) == 1
    qmodel, report = qat.from_tfmot(model, calibration_data=ROWS / 10)
    assert not report.without_range
    assert "calibrated" in outcomes(report).values()
    assert float(layers_of(qmodel, ActivationQuantizer)[0].scale()) * 127 == pytest.approx(ROWS.max(), rel=0.01)


def test_a_kernel_that_tfmot_skipped_is_named_and_a_rule_quantizes_it():
    model = with_ranges(tfmot.quantize_model(stack(dense("a", None), layers.ReLU(), dense("b"))), ROWS)
    qmodel, report = qat.from_tfmot(model)
    assert set(kernels(qmodel)) == {"b"}
    assert "Rule('a')" in str(report)
    qmodel, report = qat.from_tfmot(model, rules=[qat.Rule("a")])
    assert (set(kernels(qmodel)), report.without_range) == ({"a", "b"}, [])


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_a_quantized_model_nested_in_a_float_one(suffix, tmp_path):
    rows = tf_keras.Input((6,))
    left = layers.ReLU(name="left")(layers.BatchNormalization()(dense("a", None)(rows)))
    joined = layers.Concatenate(name="join")([left, dense("b")(rows)])
    base = tfmot.quantize_model(tf_keras.Model(rows, [joined, dense("c")(joined)], name="base"))
    outer = tf_keras.Input((6,))
    model = with_ranges(tf_keras.Model(outer, [dense(f"head{i}")(x) for i, x in enumerate(base(outer))]), ROWS)
    model.save(path := tmp_path / f"model{suffix}")
    qmodel, report = qat.from_tfmot(path, validation_data=ROWS)
    assert set(kernels(qmodel)) == {"base.a", "base.b", "base.c"}
    assert outcomes(report)["base.join.quant"] == "range from base.join"
    assert report.relative_error < 0.05


def test_annotations_become_rules_after_the_users(tmp_path):
    three_bits = Config(quantizers.LastValueQuantizer(3, per_axis=False, symmetric=True, narrow_range=True))
    model = stack(annotate(dense("a")), dense("b"), annotate(dense("c"), three_bits), annotate(dense("d")))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        qmodel = qat.quantize(model, qat.Scheme(weight_bits=4), rules=[qat.Rule("d", weight_bits=6)])
    assert not any("tfmot" in str(warning.message) for warning in caught if warning.category is qat.QATWarning)
    assert kernels(qmodel) == {"a": ("-7..7", 5), "c": ("-3..3", None), "d": ("-31..31", 5)}
    assert widths(qmodel) == [8, 8]
    np.testing.assert_allclose(qat.strip(qmodel)(ROWS), model(ROWS), atol=1e-6)


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_an_annotated_file(suffix, tmp_path):
    model = tfmot.quantize_annotate_model(stack(dense("a"), dense("b")))
    model.save(path := tmp_path / f"model{suffix}")
    qmodel = qat.load_model(path)
    assert kernels(qmodel) == dict.fromkeys("ab", ("-127..127", 5))
    np.testing.assert_equal(qat.strip(qmodel).get_weights(), model.get_weights())


def test_bad_input_names_the_remedy(trained):
    with pytest.raises(qat.QATError, match="leave the scheme out"):
        qat.quantize(trained, "w4a4")
    for source in (stack(dense("a")), keras.Sequential(), 3):
        with pytest.raises(qat.QATError, match="no tfmot layers"):
            qat.from_tfmot(source)

    class Ternary(quantizers.Quantizer):
        build = __call__ = get_config = None

    with pytest.raises(qat.QATError, match="Ternary, whose format is unknown"):
        qat.quantize(stack(annotate(dense("a"), Config(Ternary()))))


def test_our_import_of_tfmot_leaves_keras_3_in_place():
    assert tf.keras.Model is keras.Model
    assert "TF_USE_LEGACY_KERAS" not in os.environ
