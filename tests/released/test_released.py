import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import qat_plugin as qat
from qat_plugin.cli.main import main
from qat_plugin.versioning import FORMAT_VERSION
from tests.released import make_blocks, make_plans, make_sequences, make_unknown
from tests.released.make_checkpoint import STEM, X, compiled
from tests.released.samples import coast
from tests.support import assert_same, error, once, outputs, reloaded, wrappers


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_files_of_every_format_version_open_whole(version):
    stem = Path(__file__).with_name(f"format_{version}")
    with np.load(f"{stem}.npz") as arrays:
        x, expected = arrays["x"], [arrays["y"]]
    qmodel = qat.load_model(f"{stem}.keras")
    assert error(expected, outputs(qat.freeze(qmodel), x)) < 1e-5
    assert error(expected, outputs(qat.load_model(f"{stem}_frozen.keras"), x)) < 1e-5
    assert (int(qmodel.optimizer.iterations), float(qmodel.optimizer.dynamic_scale)) == (1, 8)
    assert np.isfinite(qmodel.train_on_batch(x, x[..., :2]))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["tensorrt", "litert"])
@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_four_bit_files_of_each_target_open_whole(version, target):
    stem = Path(__file__).with_name(f"format_{version}")
    with np.load(f"{stem}.npz") as arrays:
        x, expected = arrays["x"], [arrays[target]]
    qmodel = qat.load_model(f"{stem}_{target}.keras")
    assert qat.summary(qmodel).target == target
    assert error(expected, outputs(qmodel, x)) < 1e-5
    assert error(expected, outputs(qat.freeze(qmodel), x)) < 1e-5
    if version >= 3:
        qmodel.set_weights([weight * 0 for weight in qmodel.get_weights()])
        qmodel.load_weights(f"{stem}_{target}.weights.h5")
        assert error(expected, outputs(qmodel, x)) < 1e-5


def test_a_w4a4_checkpoint_from_before_the_wider_ends_and_skips_loads_into_todays_w4a4(tmp_path):
    with np.load(f"{STEM}.npz") as arrays:
        expected = list(arrays.values())
    # The second time, from the migrated model's own checkpoint.
    for path in f"{STEM}.weights.h5", tmp_path / "again.weights.h5":
        qmodel = compiled()
        qmodel.optimizer.build(qmodel.trainable_variables)
        with pytest.warns(qat.QATWarning, match="The file has 4 bits"):
            qmodel.load_weights(path)
        assert error(expected, outputs(qmodel, X)) < 1e-6
        assert int(qmodel.optimizer.iterations) == 3
        qmodel.save_weights(tmp_path / "again.weights.h5")
    assert error(expected, outputs(reloaded(qmodel, tmp_path), X)) < 1e-6
    assert np.isfinite(qmodel.train_on_batch(X, X)).all()


@pytest.mark.allow_minor_warnings
@pytest.mark.parametrize("again", [False, once(True)], ids=["as saved", "saved again"])
def test_a_format_2_model_whose_parts_have_only_names_strips_and_retargets(again, tmp_path):
    model, qmodel = make_plans.composite(), qat.load_model(make_plans.FOLDER / "composite.keras")
    qmodel = reloaded(qmodel, tmp_path) if again else qmodel
    moved = reloaded(qat.quantize(qmodel, target="tensorrt", calibration_data=make_plans.X), tmp_path)
    for stripped in qat.strip(qmodel), qat.strip(moved):
        assert {op.name: type(op) for op in stripped.layers} == {op.name: type(op) for op in model.layers}
        assert error([make_plans.expected("float")], outputs(stripped, make_plans.X)) < 1e-5
    assert "out" in wrappers(moved)


def momenta(model, layer):
    return [model.optimizer._momentums[model.optimizer._get_variable_index(v)] for v in layer.trainable_weights]


@pytest.mark.allow_minor_warnings
@pytest.mark.parametrize("name", ["stream_tensorrt", once("stream_onnxruntime")])
def test_a_checkpoint_from_when_the_stream_was_quantized_loads_with_its_ranges_and_optimizer(name, tmp_path):
    saved, qmodel = qat.load_model(make_plans.FOLDER / f"{name}.keras"), make_plans.compiled(name)
    assert error([make_plans.expected(name)], outputs(saved, make_plans.X)) < 1e-5
    assert len(qmodel.layers) < len(saved.layers)
    qmodel.optimizer.build(qmodel.trainable_variables)
    with pytest.warns(qat.QATWarning, match="placed this model's quantizers otherwise"):
        qmodel.load_weights(make_plans.FOLDER / f"{name}.weights.h5")
    assert int(qmodel.optimizer.iterations) == 3
    for layer in filter(lambda layer: layer.weights, qmodel.layers):
        twin = saved.get_layer(layer.name)
        assert_same(twin.get_weights(), layer.get_weights())
        assert_same(momenta(saved, twin), momenta(qmodel, layer))
    assert error([make_plans.expected(name)], outputs(qmodel, make_plans.X)) < 0.1

    around = keras.Sequential([keras.Input((3, 4)), make_plans.compiled(name)])
    around.load_weights(make_plans.FOLDER / f"{name}_nested.weights.h5")
    assert_same(outputs(qmodel, make_plans.X), outputs(around, make_plans.X))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", [once("tensorrt"), "litert"])
def test_a_checkpoint_from_when_loops_and_tables_were_float_computes_as_it_did_and_trains_on(target, tmp_path):
    x, y, qmodel = make_sequences.X, make_sequences.Y, make_sequences.compiled(target)
    with np.load(make_sequences.FOLDER / "outputs.npz") as arrays:
        expected, after_coasting = [arrays[target]], [arrays[f"{target}_after_coasting"]]
    qmodel.optimizer.build(qmodel.trainable_variables)
    with pytest.warns(qat.QATWarning, match="will not round, as in the file, until you call calibrate"):
        qmodel.load_weights(make_sequences.FOLDER / f"{target}.weights.h5")
    assert error(expected, outputs(qmodel, x)) < 1e-5
    qmodel.save_weights(tmp_path / "again.weights.h5")
    again = make_sequences.compiled(target)
    again.optimizer = None
    again.load_weights(tmp_path / "again.weights.h5")
    for model in again, qat.freeze(again):
        assert error(expected, outputs(model, x)) < 1e-5
    coast(qmodel)
    assert error(after_coasting, outputs(qmodel, x)) < 1e-4 < error(after_coasting, expected)
    assert "gru" not in [row.name for row in qat.summary(again).rows if row.weight_bits]
    qat.calibrate(again, x)
    qmodel.fit(x, y, verbose=0)
    for model in again, qmodel:
        assert "gru" in [row.name for row in qat.summary(model).rows if row.weight_bits]
        assert error(outputs(model, x), outputs(qat.freeze(model), x)) < 0.05


@pytest.mark.once
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", ["litert", "tensorrt"])
def test_a_checkpoint_from_when_unknown_layers_stayed_closed_computes_as_it_did(target):
    qmodel = make_unknown.quantized(target)
    with pytest.warns(qat.QATWarning, match="until you call calibrate"):
        qmodel.load_weights(make_unknown.FOLDER / f"{target}.weights.h5")
    with np.load(make_unknown.FOLDER / "outputs.npz") as arrays:
        assert error([arrays[target]], outputs(qmodel, make_unknown.X)) < 1e-5


def blocks_of(qmodel):
    return [wrapper.block_size for wrapper in wrappers(qmodel).values()]


def block_outputs(name):
    with np.load(make_blocks.FOLDER / "outputs.npz") as arrays:
        return [arrays[name]]


def test_a_tensorrt_model_with_blocks_of_32_opens_whole():
    qmodel = qat.load_model(make_blocks.FOLDER / "mixed.keras")
    assert blocks_of(qmodel) == [None, 32, None, 64, None]
    assert error(block_outputs("mixed"), outputs(qmodel, make_blocks.X)) < 1e-5


@pytest.mark.filterwarnings("ignore:No kernel of this model")
@pytest.mark.parametrize("name", make_blocks.CASES)
def test_a_tensorrt_checkpoint_with_blocks_of_32_computes_and_trains_as_it_did(name, tmp_path):
    x, y, qmodel = make_blocks.X, make_blocks.Y, make_blocks.compiled(name)
    assert 32 not in blocks_of(qmodel)
    qmodel.train_on_batch(x, y)
    qmodel.predict_on_batch(x)
    with pytest.warns(qat.QATWarning, match="blocks of 32") as caught:
        qmodel.load_weights(make_blocks.FOLDER / f"{name}.weights.h5")
    assert not [warning for warning in caught if "optimizer" in str(warning.message)]
    assert error(block_outputs(name), [qmodel.predict_on_batch(x)]) < 1e-5
    for model in qat.freeze(qmodel), reloaded(qmodel, tmp_path):
        assert error(block_outputs(name), outputs(model, x)) < 1e-5
    assert int(qmodel.optimizer.iterations) == 3
    qmodel.train_on_batch(x, y)
    assert error(block_outputs(f"{name}_a_step_later"), outputs(qmodel, x)) < 1e-4


def test_a_refused_checkpoint_leaves_no_blocks_of_32_behind():
    x, qmodel = make_blocks.X, qat.quantize(qat.strip(make_blocks.compiled("mixed")), "w8")
    qmodel.compile("adam", "mse")
    qmodel.train_on_batch(x, make_blocks.Y)
    before, optimizer = (outputs(qmodel, x), qmodel.get_weights()), qmodel.optimizer
    with pytest.raises(qat.QATError, match="BlockLayer"):
        qmodel.load_weights(make_blocks.FOLDER / "mixed.weights.h5")
    assert blocks_of(qmodel) == [None] * 5
    assert_same(before[0], outputs(qmodel, x))
    assert_same(before[1], qmodel.get_weights())
    assert qmodel.optimizer is optimizer
    assert np.isfinite(qmodel.train_on_batch(x, make_blocks.Y))


def test_one_scale_that_trained_without_its_batch_norm_keeps_its_integers_and_says_so():
    qmodel, expected = make_plans.compiled("one_step"), [make_plans.expected("one_step")]
    qmodel.optimizer.build(qmodel.trainable_variables)
    with pytest.warns(qat.QATWarning, match="exports a scale per channel"):
        qmodel.load_weights(make_plans.FOLDER / "one_step.weights.h5")
    for model in qmodel, qat.load_model(make_plans.FOLDER / "one_step.keras"):
        assert error(expected, outputs(model, make_plans.X)) < 1e-5
        with pytest.warns(qat.QATWarning, match="gives each channel a scale"):
            assert error(expected, outputs(qat.freeze(model), make_plans.X)) < 1e-5


@pytest.mark.parametrize(("target", "other"), [("litert", "onnxruntime"), ("onnxruntime", "litert")])
def test_an_old_checkpoint_loads_only_for_its_own_target(target, other):
    qmodel = qat.quantize(make_plans.gated(), target=target)
    qmodel.load_weights(make_plans.FOLDER / f"gated_{target}.weights.h5")
    before = outputs(qmodel, make_plans.X)
    with pytest.raises(qat.QATError, match="another target"):
        qmodel.load_weights(make_plans.FOLDER / f"gated_{other}.weights.h5")
    assert_same(before, outputs(qmodel, make_plans.X))


@pytest.mark.once
def test_an_old_checkpoint_with_more_quantizers_than_the_model_is_refused():
    with pytest.raises(qat.QATError, match="has quantized activations, and this model has none"):
        qat.quantize(make_plans.pre_norm(), "w8").load_weights(make_plans.FOLDER / "stream_tensorrt.weights.h5")


@pytest.mark.allow_minor_warnings
def test_a_stopped_run_goes_on_in_another_place(tmp_path):
    output = shutil.copytree(Path(__file__).with_name("run_1"), tmp_path / "run") / "output"
    (first,) = json.loads((output / "metrics.json").read_text())["epochs"]
    # As if the command had left the rate to that release's default.
    settings = json.loads((output / "settings.json").read_text())
    (output / "settings.json").write_text(json.dumps(settings | {"learning_rate": None}))
    assert main(["train", "--settings", str(output / "settings.json"), "--output", str(output)]) == 0
    kept, second = json.loads((output / "metrics.json").read_text())["epochs"]
    assert kept == first
    assert second["val_loss"] == pytest.approx(first["val_loss"], rel=0.1)
    resumed = qat.load_model(output / "checkpoints/epoch-2.keras")
    assert (int(resumed.optimizer.iterations.numpy()), resumed.get_layer("a").qtype.bits) == (6, 6)
