import copy
import pickle

import keras
import numpy as np
import pytest
from keras import layers, optimizers

import qat_plugin as qat
from qat_plugin.layers.scale_updates import adapt_optimizer
from tests.support import (
    dense_net,
    inputs_for,
    needs_multi,
    quantizers,
    reloaded,
    skip_unless_optimizer_runs,
    throughout,
)

USUAL_RATES = {"SGD": 0.03, "Adadelta": 1.0, "Adagrad": 0.03, "Ftrl": 0.03}
NAMES = sorted(
    name
    for name, cls in vars(optimizers).items()
    if isinstance(cls, type) and issubclass(cls, keras.Optimizer) and not name.endswith("Optimizer")
)


@keras.saving.register_keras_serializable("test_scale_updates")
class Net(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.a, self.b = layers.Dense(8, "relu"), layers.Dense(3)

    def call(self, x):
        return self.b(self.a(x))


def gains_of(model):
    return [variable for variable in model.trainable_variables if variable.name == "step_gain"]


@pytest.mark.parametrize("name", NAMES)
def test_a_wrong_scale_moves_toward_the_right_one(name):
    skip_unless_optimizer_runs(name)
    model = keras.Sequential([keras.Input((6,)), layers.Dense(6, use_bias=False, kernel_initializer="identity")])
    x = inputs_for(model, 64)
    qmodel = qat.quantize(model, throughout("w4a4"), calibration_data=x)
    qmodel.get_layer(model.layers[0].name).trainable = False
    (quantizer,) = quantizers(qmodel).values()
    right = float(quantizer.scale())
    quantizer.set_scale(right / 4, 0)
    qmodel.compile(getattr(optimizers, name)(USUAL_RATES.get(name, 1e-3)), "mse", jit_compile=False)
    qmodel.fit(np.tile(x, (8, 1)), np.tile(x, (8, 1)), batch_size=8, verbose=0)
    assert 1.25 * right / 4 < float(quantizer.scale()) < 1.25 * right


def adamw():
    return optimizers.AdamW(0.1, weight_decay=1.0)


def by_function():
    inner = adamw()
    return optimizers.MultiOptimizer(lambda _: inner)


DECAYING = {
    "adamw": adamw,
    "lamb": lambda: optimizers.Lamb(0.1, weight_decay=1.0, gradient_accumulation_steps=2),
    "scaled": lambda: qat.LossScaleOptimizer(adamw()),
    "muon": lambda: optimizers.Muon(0.1, weight_decay=None, adam_weight_decay=1.0),
    "multi": lambda: qat.LossScaleOptimizer(optimizers.MultiOptimizer(optimizers.OptimizerMap(adamw()))),
    "function": by_function,
}


def moved_by_decay(model, x):
    """Whether the gains moved, and whether a bias did, in a run without any gradient."""
    bias = next(variable for variable in model.trainable_variables if variable.name == "bias")
    for variable in bias, *gains_of(model):
        variable.assign(np.full(variable.shape, 1 / 16))
    model.fit(x, x[:, :3], batch_size=8, verbose=0)
    return any((gain.numpy() != 1 / 16).any() for gain in gains_of(model)), (bias.numpy() != 1 / 16).all()


@pytest.mark.parametrize(
    ("kind", "keep_class", "reloads"),
    [
        ("adamw", True, True),
        ("lamb", False, True),
        ("scaled", False, False),
        pytest.param("muon", False, False, marks=needs_multi),
        pytest.param("multi", True, False, marks=needs_multi),
        pytest.param("function", False, False, marks=needs_multi),
    ],
)
def test_no_decay_reaches_a_gain(kind, keep_class, reloads, tmp_path):
    x, model = inputs_for(dense_net()), Net()
    model(x)
    qmodel = qat.quantize(model, throughout("w4a4"), calibration_data=x, keep_class=keep_class)
    qmodel.compile(DECAYING[kind](), "mse", loss_weights=0.0, jit_compile=False)
    if reloads:
        qmodel.optimizer.build(qmodel.trainable_variables)
        adapt_optimizer(qmodel)
        qmodel = reloaded(qmodel, tmp_path)
    assert len(gains_of(qmodel)) == 4
    assert moved_by_decay(qmodel, x) == (False, True)


def test_a_plain_model_around_a_quantized_one_is_traced_again():
    x = inputs_for(dense_net())
    outer = keras.Sequential([qat.quantize(dense_net(), throughout("w4a4"), calibration_data=x)])
    outer.compile(adamw(), "mse", loss_weights=0.0, jit_compile=False)
    outer.fit(x, x[:, :3], verbose=0)
    adapt_optimizer(outer)
    step = outer.train_function
    adapt_optimizer(outer)
    assert outer.train_function is step
    assert moved_by_decay(outer, x) == (False, True)


def adapted(optimizer):
    qmodel = qat.quantize(dense_net(), throughout("w4a4"))
    qmodel.compile(optimizer, "mse")
    adapt_optimizer(qmodel)
    return qmodel


def test_the_penalties_of_ftrl_spare_a_gain():
    optimizer = optimizers.Ftrl(0.1, l1_regularization_strength=10.0)
    qmodel = adapted(optimizer)
    variables = [gains_of(qmodel)[0], qmodel.get_layer("a").kernel]
    optimizer.apply([keras.ops.ones(variable.shape) for variable in variables], variables)
    assert [variable.numpy().any() for variable in variables] == [True, False]


def test_an_adapted_optimizer_keeps_its_exclusions_and_can_be_copied():
    optimizer = optimizers.Lamb(0.1, weight_decay=1.0)
    optimizer.exclude_from_weight_decay(var_names=["kernel"])
    config = optimizer.get_config()
    kernel = adapted(optimizer).get_layer("a").kernel
    for twin in copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer)):
        assert type(twin) is optimizers.Lamb
        assert twin.get_config() == config
    before = kernel.numpy()
    optimizer.apply([keras.ops.zeros(kernel.shape)], [kernel])
    np.testing.assert_array_equal(kernel, before)


@pytest.mark.once
def test_a_model_that_keeps_its_class_can_be_pickled():
    x, model = inputs_for(dense_net()), Net()
    model(x)
    qmodel = qat.quantize(model, throughout("w4a4"), calibration_data=x, keep_class=True)
    twin = pickle.loads(pickle.dumps(qmodel))
    assert isinstance(twin, Net)
    np.testing.assert_array_equal(twin(x), qmodel(x))
