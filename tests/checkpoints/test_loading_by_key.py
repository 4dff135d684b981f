"""Weights files go on loading when the planner changes."""

from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import qat_plugin as qat
from qat_plugin.checkpoints.keys import Names, translation
from qat_plugin.ir import ops as ir
from qat_plugin.planning import placement
from qat_plugin.planning.structure import Structure
from qat_plugin.tracing.table import ROWS
from tests.released import make_checkpoint
from tests.support import assert_same, error, once, outputs, quantizers, wrappers

X = np.random.default_rng(0).normal(size=(8, 3, 4)).astype("float32")
RELEASED = Path(__file__).parents[1] / "released"


def branching():
    """Automatic names throughout, and layers of one shape, so that any mix-up goes unnoticed by Keras."""
    inputs = keras.Input((3, 4))
    x, sides = layers.Dense(4)(inputs), []
    for _ in range(2):
        x = x + layers.Dense(4)(layers.Dropout(0.1)(layers.Dense(4, "relu")(x)))
        sides += [
            layers.Dense(4)(ops.arcsinh(layers.Dense(4, "elu")(x))),
            layers.BatchNormalization()(layers.Dense(4)(x)),
        ]
    return keras.Model(inputs, layers.Dense(4)(layers.Concatenate()(sides)))


def add_a_row(monkeypatch):
    monkeypatch.setitem(ROWS, "Arcsinh", lambda call: ir.Pointwise())


def move_quantizers(monkeypatch):
    monkeypatch.setattr(placement._Planner, "_above_reshapes", lambda self, reader, value: (reader, value))


def drop_quantizers(monkeypatch):
    monkeypatch.setattr(Structure, "skips", lambda self, add: [])


def built(target, optimizer):
    """Also its layers, by their order in the float model."""
    model = branching()
    qmodel = qat.quantize(model, "w4a4", target=target)
    qmodel.compile(optimizer(), "mse")
    qmodel.optimizer.build(qmodel.trainable_variables)
    by_name = {layer.name.removesuffix(".inner"): layer for layer in qmodel.layers if layer.weights}
    return qmodel, [by_name[layer.name] for layer in model.layers if layer.weights]


def state_of(qmodel, layer):
    """Its weights, and what the optimizer keeps for them."""
    starts = tuple(variable.path.replace("/", "_") + "_" for variable in layer.trainable_variables)
    slots = [variable for variable in qmodel.optimizer.variables if variable.name.startswith(starts)]
    assert len(slots) >= len(starts)
    return [variable.numpy() for variable in (*layer.weights, *slots)]


def scaled_adam():
    return qat.LossScaleOptimizer(keras.optimizers.Adam(use_ema=True))


@pytest.mark.allow_minor_warnings
@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("change", "target", "optimizer", "name"),
    [
        (add_a_row, "litert", keras.optimizers.Adam, "q.weights.h5"),
        (move_quantizers, "tensorrt", scaled_adam, "q.weights.json"),
        once(drop_quantizers, "tensorrt", keras.optimizers.Adafactor, "q.keras"),
    ],
)
@pytest.mark.filterwarnings("ignore:export will refuse")
def test_each_layer_gets_its_own_weights_and_optimizer_state(change, target, optimizer, name, tmp_path, monkeypatch):
    saved, saved_layers = built(target, optimizer)
    for variable in (*saved.weights, *saved.optimizer.variables):
        variable.assign(np.random.uniform(1, 2, variable.shape))
    shards = {"max_shard_size": 1e-5} if name.endswith("json") else {}
    (saved.save if name.endswith("keras") else saved.save_weights)(tmp_path / name, **shards)
    change(monkeypatch)
    qmodel, own_layers = built(target, optimizer)
    places = [[name.rstrip("_0123456789")[:3] for name in quantizers(model)] for model in (saved, qmodel)]
    assert places[0] != places[1]
    qmodel.load_weights(tmp_path / name)
    for old, new in zip(saved_layers, own_layers, strict=True):
        assert_same(state_of(saved, old), state_of(qmodel, new))
    assert int(qmodel.optimizer.iterations) == int(saved.optimizer.iterations) == 1
    scales = [{float(q.scale()) for q in quantizers(model).values() if not q.dormant} for model in (saved, qmodel)]
    assert scales[1] <= scales[0]
    assert len(scales[1]) == len(quantizers(qmodel))
    if change is move_quantizers:
        assert error(outputs(saved, X), outputs(qmodel, X)) < 1e-5


@pytest.mark.parametrize("trains", [False, True])
def test_a_quantizer_that_the_file_lacks_waits_for_calibration_or_training(trains, tmp_path, monkeypatch):
    drop_quantizers(monkeypatch)
    without = qat.quantize(branching(), "w4a4", calibration_data=X)
    without.save_weights(path := tmp_path / "q.weights.h5")
    monkeypatch.undo()
    qmodel = qat.quantize(branching(), "w4a4", calibration_data=50 * X)
    with pytest.warns(qat.QATWarning, match="will not round"):
        qmodel.load_weights(path)
    assert error(outputs(without, X), outputs(qmodel, X)) < 1e-5
    assert len(quantizers(qmodel)) > len(quantizers(without))
    qmodel.compile(keras.optimizers.SGD(0.0), "mse")
    qmodel.predict_on_batch(X)
    qmodel.fit(X, X, verbose=0) if trains else qat.calibrate(qmodel, X)
    assert all(quantizer.has_range() and not quantizer.dormant for quantizer in quantizers(qmodel).values())
    assert error(outputs(qmodel, X), [qmodel.predict_on_batch(X)]) < 1e-5
    assert max(quantizer.ends()[1] for quantizer in quantizers(qmodel).values()) < 20


def in_order_of_making(qmodel):
    return sorted(wrappers(qmodel).values(), key=lambda layer: (len(layer.name), layer.name))


def model_of_format_3():
    inputs = keras.Input((5, 4))
    y = layers.ReLU()(layers.BatchNormalization()(layers.Conv1D(4, 1)(inputs)))
    y = layers.SeparableConv1D(4, 1, activation="swish")(layers.Add()([y, layers.Dense(4, activation="sigmoid")(y)]))
    return keras.Model(inputs, layers.Dense(2)(layers.Dense(4)(layers.AveragePooling1D(2)(y))))


@pytest.mark.allow_minor_warnings
def test_released_files_load_once_the_planner_has_changed(monkeypatch):
    (as_today := make_checkpoint.compiled()).optimizer.build(as_today.trainable_variables)
    as_today.load_weights(f"{make_checkpoint.STEM}.weights.h5")
    add_a_row(monkeypatch), move_quantizers(monkeypatch), drop_quantizers(monkeypatch)
    saved = qat.load_model(RELEASED / "format_3_tensorrt.keras")
    qmodel = qat.quantize(model_of_format_3(), "w4a4", rules=[qat.Rule(layers.Conv1D, per_channel=False)])
    assert len(qmodel.layers) < len(saved.layers)
    qmodel.load_weights(RELEASED / "format_3_tensorrt.weights.h5")
    old, new = ({weight.tobytes() for weight in model.get_weights()} for model in (saved, qmodel))
    assert new < old
    with np.load(RELEASED / "format_3.npz") as arrays:
        assert error([arrays["tensorrt"]], outputs(qmodel, arrays["x"])) < 0.1

    qmodel = make_checkpoint.compiled()
    qmodel.optimizer.build(qmodel.trainable_variables)
    qmodel.load_weights(f"{make_checkpoint.STEM}.weights.h5")
    assert int(qmodel.optimizer.iterations) == 3
    for old, new in zip(*(in_order_of_making(model) for model in (as_today, qmodel)), strict=True):
        assert_same(state_of(as_today, old), state_of(qmodel, new))


class Holder(keras.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return 2 * self.inner(x)


class OwnSchedule(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, scale):
        return 1e-3


def in_a_row(names, outputs=4):
    norm = layers.LayerNormalization()
    first, *inner, last = (layers.Dense(outputs if name is names[-1] else 4, name=name) for name in names)
    return keras.Sequential([keras.Input((3, 4)), first, Holder(norm), layers.Dropout(0.1), *inner, norm, last])


@pytest.mark.allow_minor_warnings
@pytest.mark.parametrize("moves", [False, True])
@pytest.mark.parametrize(
    ("names", "width"),
    [(["dense_5", "dense_6", "dense"], 4), (["dense_5", "dense_6", "dense_4"], 4), ("cxa", 4), ("cxa", 2)],
    ids=["a loaded base", "numbers that seem shifted", "renamed", "another head"],
)
def test_layers_are_found_where_their_names_mislead(names, width, moves, tmp_path, monkeypatch):
    def compiled(model):
        qmodel = qat.quantize(model, calibration_data=X)
        qmodel.compile(keras.optimizers.Adam(OwnSchedule()), "mse")
        qmodel.optimizer.build(qmodel.trainable_variables)
        return qmodel

    saved = compiled(in_a_row(["dense_5", "dense_6", "dense_7"]))
    saved.train_on_batch(X, X)
    saved.save_weights(path := tmp_path / "q.weights.h5")
    if moves:
        move_quantizers(monkeypatch)
    qmodel = compiled(in_a_row(names, width))
    qmodel.load_weights(path, skip_mismatch=width != 4)
    old, new = ([layer for layer in model.layers if layer.weights] for model in (saved, qmodel))
    for ours, theirs in zip(old[:-1], new[:-1], strict=True):
        assert_same(ours.get_weights(), theirs.get_weights())
    if width == 4:
        assert_same(outputs(saved, X), outputs(qmodel, X))
        assert_same(state_of(saved, old[-1]), state_of(qmodel, new[-1]))


def test_a_file_of_the_same_layout_loads_under_other_names(tmp_path):
    def named(names):
        return keras.Sequential([keras.Input((3, 4)), *(layers.Dense(4, name=name) for name in names)])

    saved, qmodel = qat.quantize(named("abc"), calibration_data=X), qat.quantize(named("cxa"))
    saved.save_weights(tmp_path / "q.weights.h5")
    qmodel.load_weights(tmp_path / "q.weights.h5")
    assert_same(outputs(saved, X), outputs(qmodel, X))


@pytest.mark.parametrize(
    ("saved", "own", "expected"),
    [
        (
            Names({"dense_9", "dense_10"}, ()),
            Names({"dense", "dense_1"}, ()),
            {"dense_9": "dense", "dense_10": "dense_1"},
        ),
        (Names({"a_1.dense_4"}, ()), Names({"a.dense"}, ()), {"a_1": "a", "a_1.dense_4": "a.dense"}),
        (
            Names({"add_7"}, {"add_9"}),
            Names({"add_1"}, (), {"add", "add_2", "add_3"}),
            {"add_7": "add_1", "add_9": "add_3"},
        ),
        (Names((), {"add_7"}), Names((), {"add_1"}, {"add", "add_1"}), {"add_7": "add_1"}),
        (Names((), {"add_7"}), Names((), {"add", "add_1"}), {}),
    ],
    ids=["by order", "nested", "an op beside a layer", "an op by its quantizer", "never by chance"],
)
def test_automatic_names_are_matched(saved, own, expected):
    assert translation(saved, own) == expected


def in_its_own_class(target, scheme="w4a4", **options):
    qmodel = qat.quantize(branching(), scheme, target=target, keep_class=True, **options)
    qmodel.compile(scaled_adam(), "mse")
    qmodel.optimizer.build(qmodel.trainable_variables)
    return qmodel


def with_optimizer_state(qmodel):
    """The values of each trainable variable, together with what the optimizer keeps for it."""
    inner = qmodel.optimizer.inner_optimizer
    rows = zip(qmodel.trainable_variables, inner._momentums, inner._velocities, strict=True)
    return {tuple(variable.numpy().tobytes() for variable in row) for row in rows}


@pytest.mark.allow_minor_warnings
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("change", "target", "name"),
    [
        (move_quantizers, "tensorrt", "q.weights.json"),
        once(add_a_row, "litert", "q.weights.h5"),
        once(drop_quantizers, "tensorrt", "q.weights.h5"),
    ],
)
@pytest.mark.filterwarnings("ignore:export will refuse")
def test_a_kept_class_gets_every_range_that_has_a_place(change, target, name, tmp_path, monkeypatch):
    saved = in_its_own_class(target)
    for variable in (*saved.weights, *saved.optimizer.variables):
        variable.assign(np.random.uniform(1, 2, variable.shape))
    saved.save_weights(tmp_path / name, **({"max_shard_size": 1e-5} if name.endswith("json") else {}))
    change(monkeypatch)
    qmodel = in_its_own_class(target)
    qmodel.load_weights(tmp_path / name)
    old, new = map(with_optimizer_state, (saved, qmodel))
    assert new <= old
    assert len(new) == len(qmodel.trainable_variables)
    if change is move_quantizers:
        assert new == old
        assert error(outputs(saved, X), outputs(qmodel, X)) < 1e-5


@pytest.mark.once
def test_a_kept_class_wakes_the_quantizers_that_its_file_lacks(tmp_path, monkeypatch):
    drop_quantizers(monkeypatch)
    without = in_its_own_class("tensorrt", calibration_data=X)
    without.save_weights(path := tmp_path / "q.weights.h5")
    monkeypatch.undo()
    qmodel = in_its_own_class("tensorrt", calibration_data=50 * X)
    with pytest.warns(qat.QATWarning, match="will not round"):
        qmodel.load_weights(path)
    assert error(outputs(without, X), outputs(qmodel, X)) < 1e-5
    qmodel.fit(X, X)
    assert not any(quantizer.dormant for quantizer in quantizers(qmodel).values())


@pytest.mark.once
@pytest.mark.allow_minor_warnings
@pytest.mark.parametrize("other", [{"scheme": "w4"}, {"target": "litert"}, {"keep_class": False, "scheme": "w8a8"}])
@pytest.mark.filterwarnings("ignore:export will refuse")
def test_a_kept_class_refuses_a_file_of_other_settings(other, tmp_path):
    qat.quantize(branching(), **{"scheme": "w4a4", "keep_class": True} | other).save_weights(tmp_path / "q.weights.h5")
    qmodel = in_its_own_class("tensorrt")
    before = qmodel.get_weights()
    with pytest.raises(qat.QATError):
        qmodel.load_weights(tmp_path / "q.weights.h5")
    assert_same(before, qmodel.get_weights())
