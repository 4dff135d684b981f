import keras
import numpy as np
import pytest
from keras import layers, ops

import qat_plugin as qat
from tests.shapes import chain, nested_twice_and_frozen
from tests.support import calibrated, error, outputs, reloaded, residual_net, wrappers


def qtypes(qmodel):
    return {name: str(wrapper.qtype) for name, wrapper in wrappers(qmodel).items()}


def test_the_first_matching_rule_wins_and_the_scheme_fills_in():
    rules = [
        qat.Rule("pro*", narrow_range=False),
        qat.Rule(layers.Conv2D, weight_bits=4),
        qat.Rule("logits", skip=True),
    ]
    with pytest.warns(qat.QATWarning, match=r"logits \(skipped by a rule\)") as caught:
        qmodel = qat.quantize(residual_net(), qat.Scheme(weight_bits=6), rules=rules)
    assert len([warning for warning in caught if warning.category is qat.QATWarning]) == 1
    assert qtypes(qmodel) == {"stem": "-7..7", "depthwise": "-31..31", "project": "-32..31"}


@pytest.mark.parametrize("pattern", ["middle/backbone/conv", "middle.backbone", "*/backbone/*"])
def test_a_rule_reaches_into_nested_models(pattern):
    qmodel = qat.quantize(nested_twice_and_frozen(), rules=[qat.Rule(pattern, weight_bits=4)])
    assert qtypes(qmodel) == {"middle.backbone.conv": "-7..7", "middle.conv": "-127..127", "head.conv": "-127..127"}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: qat.quantize(residual_net(), rules=[qat.Rule("projct", skip=True)]), "nearest names are 'project'"),
        (lambda: qat.quantize(residual_net(), rules=[qat.Rule(layers.Conv1D, skip=True)]), "names are 'Conv2D'"),
        (lambda: qat.quantize(residual_net(), rules=[qat.Rule("stem_bn", weight_bits=4)]), "no layer that has one"),
        (lambda: qat.quantize(residual_net(), rules=[qat.Rule("*", skip=True)]), "Nothing in"),
        (lambda: qat.quantize(residual_net(), rules=["stem"]), "must hold Rule objects"),
        (lambda: qat.quantize(residual_net(), "int8"), "Choose from w8a8"),
        (lambda: qat.quantize(residual_net(), target="gpu"), "Choose from tensorrt"),
        (lambda: qat.Scheme(weight_bits=16), "from 2 to 8"),
        (lambda: qat.Scheme(activation_bits=True), "from 2 to 16"),
        (lambda: qat.Rule("a", weight_bits=None), "skip=True"),
        (lambda: qat.Rule("a", per_channel="no"), "True or False"),
        (lambda: qat.Rule("a", skip=True, weight_bits=4), "Drop one"),
        (lambda: qat.Rule(layers.Dense(1)), "or a layer class"),
        (lambda: qat.register_layer(int), "subclass of keras.Layer"),
        (lambda: qat.register_layer(Projector, "conv"), "Choose from weighted"),
    ],
)
def test_bad_settings_are_explained(make, message):
    with pytest.raises(qat.QATError, match=message):
        make()


@keras.saving.register_keras_serializable(package="tests")
class Projector(keras.Layer):
    def build(self, input_shape):
        self.rows = self.add_weight(shape=(5, input_shape[-1]))

    def call(self, x):
        self.add_loss(ops.sum(ops.ones(3)))
        return ops.matmul(x, ops.transpose(self.rows))


def test_a_registered_layer_is_quantized_along_its_own_axis(tmp_path):
    model = chain((6,), layers.Dense(8), Projector(name="own"))
    with pytest.warns(qat.QATWarning, match=r"own \(Projector is unknown; see register_layer\)"):
        qat.quantize(model)

    qat.register_layer(Projector, kernel="weights_")
    with pytest.raises(qat.QATError, match="no variable in its attribute 'weights_'"):
        qat.quantize(model)
    qat.register_layer(Projector, kernel="rows", channel_axis=1)
    with pytest.warns(qat.QATWarning, match="export will refuse.*channel axis is not the output axis"):
        wrong, _ = calibrated(model)
    with pytest.raises(qat.QATError, match="channel axis is not the output axis"):
        qat.export(wrong, tmp_path / "wrong.onnx", format="onnx")

    qat.register_layer(Projector, kernel="rows", channel_axis=0)
    qmodel, x = calibrated(model)
    assert error(outputs(model, x), outputs(qmodel, x)) < 0.03
    assert [float(loss) for loss in qmodel.losses] == [3]
    assert np.abs(wrappers(qmodel)["own"].qvalues_and_scales()[0]).max(axis=1).tolist() == [127] * 5
    report = qat.export(reloaded(qmodel, tmp_path), tmp_path / "engine", format="tensorrt", validation_data=x)
    assert "own" in report.integer_layers


def test_a_subclass_that_changes_the_arithmetic_is_not_taken_for_its_parent():
    class Renamed(layers.Conv2D):
        pass

    class Standardized(layers.Conv2D):
        def convolution_op(self, inputs, kernel):
            return super().convolution_op(inputs, kernel / ops.std(kernel))

    with pytest.warns(qat.QATWarning, match="Standardized is unknown"):
        qmodel = qat.quantize(chain((6, 6, 3), Renamed(4, 1, name="a"), Standardized(4, 1, name="b")))
    assert list(wrappers(qmodel)) == ["a"]
