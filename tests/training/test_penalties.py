"""A quantized model has the penalties and the constraints of its float model."""

import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from tests.shapes import chain
from tests.support import inputs_for, reloaded

L1 = keras.regularizers.L1(0.1)


def penalized(layer):
    layer.activity_regularizer = L1
    return layer


def traits(*weights):
    own = {f"{name}_regularizer": keras.regularizers.L2(0.1 * (index + 1)) for index, name in enumerate(weights)}
    constraints = {f"{name}_constraint": "non_neg" for name in weights}
    return {**own, **constraints, "activity_regularizer": L1, "bias_initializer": "ones"}


def encoder():
    return keras.Sequential([layers.Dense(8, "relu", **traits("kernel", "bias")), layers.Dense(4)], name="encoder")


@keras.saving.register_keras_serializable("test_penalties")
class Spread(keras.Layer):
    def call(self, x):
        self.add_loss(keras.ops.mean(x * x))
        return x


@keras.saving.register_keras_serializable("test_penalties")
class Block(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(4, **traits("kernel", "bias"))

    def call(self, x):
        return self.dense(x)


@keras.saving.register_keras_serializable("test_penalties")
class CallsForTheLoss(Block):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.spread = Spread()

    def call(self, x):
        self.spread(x)
        return self.dense(x)


def with_a_second_output(last):
    x = keras.Input((3, 4))
    hidden = layers.Dense(4)(x)
    return keras.Model(x, [layers.Dense(4)(hidden), last(layers.Dense(4)(hidden))])


def attention(x):
    return penalized(layers.MultiHeadAttention(2, 4, **traits("kernel", "bias")))(x, x)


def lstm(**options):
    return layers.LSTM(4, **traits("kernel", "recurrent", "bias"), **options)


def twice(x):
    shared = penalized(encoder())
    return shared(shared(x))


CASES = {
    "nested": lambda x: penalized(encoder())(x),
    "twice": twice,
    "separable": lambda x: layers.SeparableConv1D(4, 2, activation="relu", **traits("depthwise", "pointwise", "bias"))(
        x
    ),
    "attention": attention,
    "lstm": lambda x: lstm(return_state=True)(x)[0],
    "stacked": lambda x: layers.add(
        penalized(layers.RNN([layers.GRUCell(4), layers.GRUCell(4)], return_state=True))(x)
    ),
    "bidirectional": lambda x: penalized(layers.Bidirectional(lstm(return_sequences=True)))(x),
    "distributed": lambda x: penalized(layers.TimeDistributed(layers.Dense(4, **traits("kernel", "bias"))))(x),
    "distributed model": lambda x: layers.TimeDistributed(encoder())(x),
    "block": lambda x: penalized(Block())(x),
    "add_loss": lambda x: keras.Sequential([layers.Dense(4), Spread()])(x),
    "distributed add_loss": lambda x: layers.TimeDistributed(keras.Sequential([layers.Dense(4), Spread()]))(x),
    "idle call": lambda x: CallsForTheLoss()(x),
    "unread add_loss": lambda x: with_a_second_output(Spread())(x)[0],
    "unread penalty": lambda x: with_a_second_output(layers.ActivityRegularization(l1=0.1))(x)[0],
}


def penalty(model, x):
    model(x)
    return float(sum(model.losses))


def constrained(model):
    return sorted(np.prod(variable.shape) for variable in model.trainable_variables if variable.constraint)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "options", [{}, pytest.param({"keep_class": True, "target": "onnxruntime"}, marks=pytest.mark.slow)]
)
def test_the_penalty_is_that_of_the_float_model(case, options, tmp_path):
    model = chain((3, 4), CASES[case], layers.Dense(2))
    x = inputs_for(model)
    expected = pytest.approx(penalty(model, x), rel=0.01)
    qmodel = qat.quantize(model, calibration_data=x, **options)
    assert penalty(qmodel, x) == expected
    # `strip` flattens a nested model, and keeps only what the outputs need.
    if not case.startswith("unread"):
        assert penalty(qat.strip(qmodel), x) == expected
    assert constrained(qmodel) == constrained(model)
    loaded = reloaded(qmodel, tmp_path)
    assert constrained(loaded) == constrained(model)
    # Keras saves no activity regularizer of a model, so one that stays whole loses it as in float.
    assert penalty(loaded, x) in (expected, pytest.approx(penalty(reloaded(model, tmp_path), x), rel=0.01))


def test_a_nested_model_keeps_its_name_and_penalty_in_a_file_and_exports(tmp_path):
    model = chain((4,), penalized(encoder()), layers.ReLU(), layers.Dense(2))
    x = inputs_for(model)
    qmodel = reloaded(qat.quantize(model, target="onnxruntime", calibration_data=x), tmp_path)
    assert penalty(qmodel, x) == pytest.approx(penalty(model, x), rel=0.01)
    np.testing.assert_allclose(qmodel.get_layer("encoder")(x), model.get_layer("encoder")(x), atol=0.1)
    assert qat.export(qmodel, tmp_path / "model.onnx", format="onnx", validation_data=x).relative_error < 0.02


def test_a_nested_model_that_stays_for_its_loss_trains_and_exports(tmp_path):
    model = chain((3, 4), CASES["unread add_loss"], layers.Dense(2))
    x = inputs_for(model)
    with pytest.warns(qat.QATWarning, match="no output depends on it"):
        qmodel = qat.quantize(model, calibration_data=x)
    before = penalty(qmodel, x)
    qmodel.compile(keras.optimizers.SGD(0.1), "mse", loss_weights=0.0, jit_compile=False)
    qmodel.fit(x, x[..., :2], verbose=0)
    assert penalty(qmodel, x) < 0.95 * before
    assert qat.export(qmodel, tmp_path / "model.onnx", format="onnx", validation_data=x).relative_error < 0.02
    np.testing.assert_allclose(qat.strip(qmodel)(x), qmodel(x), atol=0.2)


@pytest.mark.parametrize("keep_class", [False, True])
def test_the_whole_model_keeps_its_own_penalty(keep_class):
    model = penalized(keras.Sequential([keras.Input((4,)), layers.Dense(2, name="last")]))
    x = inputs_for(model)
    qmodel = qat.quantize(model, calibration_data=x, keep_class=keep_class)
    assert qmodel.get_layer("last").kernel.shape == (4, 2)
    assert penalty(qmodel, x) == pytest.approx(penalty(model, x), rel=0.01)
    assert penalty(qat.strip(qmodel), x) == pytest.approx(penalty(model, x))


def test_a_kernel_is_penalized_once_and_before_rounding():
    model = chain((4,), *(layers.Dense(4, kernel_regularizer="l2") for _ in range(3)))
    x = inputs_for(model)
    assert penalty(qat.quantize(model, "w2a8", calibration_data=x), x) == pytest.approx(penalty(model, x))
