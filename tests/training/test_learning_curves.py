"""The float model is the oracle of training: the same `fit` teaches its 8-bit copy the same, within rounding."""

import dataclasses
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers, regularizers

import qat_plugin as qat
from qat_plugin.layers.lookup import is_quantized
from tests.support import once, quantizers, skip_unless_optimizer_runs

EPOCHS, STEPS, BATCH = 8, 16, 32
X = np.random.default_rng(0).normal(size=(STEPS * BATCH, 3, 3, 2)).astype("float32")


def multi(**options):
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.Adam(**options)))


# Each has a rate at which it learns within the run, for targets of about 1. Older versions of Keras lack some.
OPTIMIZERS = {
    "Adam": {"learning_rate": 4e-2},
    "SGD": {"learning_rate": 0.1, "momentum": 0.8, "global_clipnorm": 1.0},
    "AdamW": {"learning_rate": 4e-2},
    "RMSprop": {"learning_rate": 1e-2},
    "Adadelta": {"learning_rate": 3.0},
    "Adagrad": {"learning_rate": 0.1},
    "Adamax": {"learning_rate": 2e-2},
    "Adafactor": {"learning_rate": 2e-2},
    "Nadam": {"learning_rate": 2e-2},
    "Ftrl": {"learning_rate": 0.1},
    "Lion": {"learning_rate": 5e-3},
    "Lamb": {"learning_rate": 2e-2},
    "Muon": {"learning_rate": 1e-2},
    "ScheduleFreeAdamW": {"learning_rate": 3e-2},
    "MultiOptimizer": {"learning_rate": 4e-2},
}
EXTRAS = {
    "plain": {},
    "decay": {"weight_decay": 0.05},
    "ema": {"use_ema": True, "ema_momentum": 0.98},
    "accumulation": {"gradient_accumulation_steps": 2},
}
FACTORS = {
    "optimizer": list(OPTIMIZERS),
    "extra": list(EXTRAS),
    # The size of the targets, over that of the outputs at the start.
    "growth": [100, 0.01, 1],
    "start": ["trained", "scratch", "new head", "zeros", "small"],
    "trains": ["all", "head", "front", "lora"],
    "penalty": [None, "regularizers", "constraints"],
    "target": ["litert", "tensorrt", "onnxruntime"],
    "schedule": [True, False],
    "float16": [False, True],
    "reloads": [False, True],
    "keep_class": [False, True],
}


@dataclasses.dataclass(frozen=True)
class Run:
    optimizer: str = "Adam"
    extra: str = "plain"
    growth: float = 1
    start: str = "trained"
    trains: str = "all"
    penalty: str | None = None
    target: str = "litert"
    schedule: bool = False
    float16: bool = False
    reloads: bool = False
    keep_class: bool = False

    def __str__(self):
        values = dataclasses.asdict(self).items()
        return "-".join(name if value is True else str(value) for name, value in values if value)


def float_model(run):
    # LoRA takes no constraint on its kernel.
    limit = None if run.trains == "lora" else keras.constraints.MaxNorm(1.0)
    options = {
        None: {},
        "regularizers": {"kernel_regularizer": regularizers.L2(1e-6), "activity_regularizer": regularizers.L1(1e-6)},
        "constraints": {"kernel_constraint": limit, "bias_constraint": "non_neg"},
    }[run.penalty]
    dtype = "mixed_float16" if run.float16 else "float32"
    stack = [layers.Flatten(dtype=dtype), layers.Dense(8, "relu", name="middle", dtype=dtype)]
    images = keras.Input(X.shape[1:])
    x = layers.Conv2D(3, 2, name="front", dtype=dtype)(images)
    x = layers.BatchNormalization(momentum=0.9, name="norm", dtype=dtype)(x)
    x = keras.Sequential(stack, name="backbone")(x, training=False)
    return keras.Model(images, layers.Dense(2, name="head", **options)(x))


def model_and_targets(run):
    """The targets are the outputs of a model nearby, so whichever part trains can come close to them."""
    keras.utils.set_random_seed(0)
    rng, model = np.random.default_rng(1), float_model(run)
    front, norm, backbone, head = model.layers[1:]
    middle = backbone.layers[-1]
    y = np.asarray(model(X)) * min(run.growth, 1)
    norm.moving_variance.assign(np.var(np.float32(front(X)), (0, 1, 2)))
    for layer in {"scratch": (front, middle, head), "new head": (head,)}.get(run.start, ()):
        layer.kernel.assign(rng.permutation(np.ravel(layer.kernel)).reshape(layer.kernel.shape))
    size = {"zeros": 0, "small": 1e-3}.get(run.start, 1) / max(run.growth, 1)
    if run.trains == "front":
        norm.gamma.assign(norm.gamma * size)
        # Behind a ReLU of zeros, nothing has a gradient.
        middle.bias.assign(middle.bias + 1e-3)
    else:
        head.kernel.assign(head.kernel * size)
    if run.trains == "lora":
        middle.enable_lora(2)
        head.enable_lora(2)
    return model, y


def freeze_parts(model, run):
    """As Keras's guide does it. In a flat copy, this takes in the quantizers."""
    names = {"head": ("front", "norm", "backbone"), "front": ("backbone", "head")}.get(run.trains, ())
    for layer in model.layers:
        if layer.name.partition(".")[0] in names:
            layer.trainable = False


def optimizer_for(run):
    skip_unless_optimizer_runs(run.optimizer)
    make = multi if run.optimizer == "MultiOptimizer" else getattr(optimizers, run.optimizer)
    optimizer = make(**OPTIMIZERS[run.optimizer], **EXTRAS[run.extra])
    return qat.LossScaleOptimizer(optimizer, initial_scale=128.0) if run.float16 else optimizer


def learn(model, y, run, folder, callbacks=(), x=X):
    """The root of each epoch's loss, and the outputs afterwards."""
    freeze_parts(model, run)
    model.compile(optimizer_for(run), "mse")
    if run.optimizer == "ScheduleFreeAdamW":
        # If `fit` builds it, it starts from zeros and not from the weights, in float too.
        model.optimizer.build(model.trainable_variables)
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH).cache().repeat()
    options = {"steps_per_epoch": STEPS, "shuffle": False, "verbose": 0, "callbacks": list(callbacks)}
    losses = []
    for first, last in itertools.pairwise([0, EPOCHS // 2, EPOCHS] if run.reloads else [0, EPOCHS]):
        # Keras's own file of a float model has the adapters merged into the kernels.
        if first and (is_quantized(model) or run.trains != "lora"):
            model.save(folder / "midway.keras")
            model = qat.load_model(folder / "midway.keras")
        losses += model.fit(data, initial_epoch=first, epochs=last, **options).history["loss"]
    return np.sqrt(losses), np.asarray(model(x))


def size(values):
    return np.sqrt(np.mean(np.square(values)))


def distances(expected, actual):
    """How far apart two runs are: in each epoch's loss, and in their outputs afterwards."""
    return np.append(np.abs(actual[0] - expected[0]), size(actual[1] - expected[1]))


def run_both(run, folder, scheme="w8a8"):
    model, y = model_and_targets(run)
    qmodel = qat.quantize(model, scheme, target=run.target, calibration_data=X[:128], keep_class=run.keep_class)
    callbacks = [qat.callbacks.QuantizationSchedule()] * run.schedule
    return y, learn(model, y, run, folder), learn(qmodel, y, run, folder, callbacks)


def rounding(y, expected):
    """The `distances` that rounding to 8 bits explains."""
    losses, outputs = expected
    return np.append(0.015 * (size(y) + losses), 0.04 * max(size(y), size(outputs)))


# Each value of each factor occurs. Reloading, float16 and kept classes take longest, and so occur least.
COVERING = [
    Run("Adam", "plain", 100, "new head", "head", schedule=True),
    once(Run("SGD", "decay", 0.01, "trained", "head", "regularizers", keep_class=True)),
    once(Run("AdamW", "ema", 0.01, "trained", "head")),
    once(Run("RMSprop", "plain", 100, "trained", "front", target="tensorrt")),
    once(Run("Adadelta", "plain", 1, "new head", "head", "constraints", target="onnxruntime")),
    once(Run("Adagrad", "plain", 1, "zeros", "lora", reloads=True)),
    once(Run("Adamax", "accumulation", 0.01, "small", "front", target="onnxruntime")),
    once(Run("Adafactor", "plain", 1, "scratch", "all", target="tensorrt", schedule=True)),
    once(Run("Nadam", "ema", 100, "trained", "head")),
    once(Run("Ftrl", "plain", 100, "new head", "head", float16=True)),
    once(Run("Lion", "plain", 1, "small", "head", schedule=True)),
    once(Run("Lamb", "decay", 1, "new head", "head", target="onnxruntime")),
    once(Run("Muon", "plain", 1, "zeros", "head")),
    once(Run("SGD", "plain", 0.01, "zeros", "head")),
    once(Run("ScheduleFreeAdamW", "plain", 100, "trained", "front", keep_class=True)),
    once(Run("MultiOptimizer", "decay", 0.01, "new head", "head")),
    once(Run("MultiOptimizer", "ema", 0.01, "trained", "head")),
]


def test_each_value_of_each_factor_is_tried():
    runs = [case if isinstance(case, Run) else case.values[0] for case in COVERING]
    for factor, values in FACTORS.items():
        assert {getattr(run, factor) for run in runs} == set(values)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("run", COVERING, ids=str)
def test_it_learns_what_the_float_model_learns(run, tmp_path):
    y, expected, actual = run_both(run, tmp_path)
    assert expected[0][-1] < 0.7 * expected[0][0], "a run that learns nothing shows nothing"
    np.testing.assert_array_less(distances(expected, actual), rounding(y, expected))


def at_random(count):
    rng = np.random.default_rng(0)
    runs = [Run(*(values[rng.integers(len(values))] for values in FACTORS.values())) for _ in range(count)]
    # A loaded Nadam has forgotten a part of its state, and a float model with LoRA is not loaded.
    return [run for run in runs if not (run.optimizer == "Nadam" and run.trains == "lora" and run.reloads)]


def shaken(run, folder, seed):
    """The float run with noise of rounding's size in its weights and its inputs."""
    model, y = model_and_targets(run)
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        weight.assign(weight * rng.normal(1, 0.01, weight.shape))
    return learn(model, y, run, folder, x=X + np.float32(rng.normal(0, 0.02, X.shape)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("run", at_random(120), ids=str)
def test_any_combination_learns_what_the_float_model_learns(run, tmp_path):
    y, expected, actual = run_both(run, tmp_path)
    apart, allowed = distances(expected, actual), rounding(y, expected)
    if (apart > allowed).any():
        # Some runs, as those with too high a rate, make much of any small difference.
        chaos = np.max([distances(expected, shaken(run, tmp_path, seed)) for seed in range(3)], axis=0)
        allowed += 3 * np.append(np.maximum.accumulate(chaos[:-1]), chaos[-1])
    np.testing.assert_array_less(apart, allowed)


@pytest.mark.slow
@pytest.mark.once
def test_learned_scales_follow_a_hundredfold_growth_at_any_rate(tmp_path):
    """At Muon's rate, the gradient alone would move them too slowly."""
    y, (_, floats), (_, outputs) = run_both(Run("Muon", growth=100, trains="front"), tmp_path, "w4a4")
    assert size(outputs - y) < size(floats - y) + 0.1 * size(y)


@pytest.mark.once
def test_a_corrupt_batch_harms_neither_the_ranges_nor_the_weights():
    model, y = model_and_targets(run := Run(trains="head"))
    qmodel = qat.quantize(model, target="litert", calibration_data=X)
    before = [quantizer.ends() for quantizer in quantizers(qmodel).values()]
    freeze_parts(qmodel, run)
    qmodel.compile(optimizers.SGD(1e-3), "mse")
    x = X.copy()
    x[BATCH], x[4 * BATCH : 5 * BATCH], x[-1] = np.inf, X[:BATCH] * 1e4, X[-1] * 1e30
    qmodel.fit(x, y, batch_size=BATCH, shuffle=False, verbose=0)
    np.testing.assert_allclose([quantizer.ends() for quantizer in quantizers(qmodel).values()], before, rtol=0.5)
    assert size(qmodel(X) - model(X)) < 0.04 * size(y)
