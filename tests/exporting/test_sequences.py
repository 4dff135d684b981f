"""Embeddings, recurrent layers, `TimeDistributed` and masks."""

import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.exporting.litert.runtime import Runner as LiteRT
from qat_plugin.exporting.onnx.runtime import Runner as OnnxRuntime
from tests.exporting.shipping import FORMATS, assert_strips_to, shipped, side_by_side
from tests.shapes import chain
from tests.support import error, inputs_for, once, outputs, randomize, reloaded, wrappers

TARGETS = ["litert", once("onnxruntime"), once("tensorrt")]


def joined(results):
    return layers.Concatenate()([layers.Flatten()(result) for result in results])


def encoder_and_decoder(x):
    _, *states = layers.LSTM(4, return_state=True)(x)
    return layers.LSTM(4, return_sequences=True)(x, initial_state=states)


USUAL = {
    "gru": lambda x: layers.Dense(3)(layers.GRU(5, name="gru")(x)),
    "two_way": lambda x: layers.Bidirectional(layers.LSTM(4, return_sequences=True, name="lstm"), name="two_way")(x),
    "pooled": lambda x: layers.Dense(3)(layers.GlobalAveragePooling1D()(x)),
}
UNUSUAL = {
    "reset_before": lambda x: layers.GRU(3, reset_after=False, recurrent_activation="hard_sigmoid", dropout=0.1)(x),
    "relu": lambda x: layers.SimpleRNN(3, "relu", use_bias=False, go_backwards=True, return_sequences=True)(x),
    "states": lambda x: joined(layers.Bidirectional(layers.GRU(3, return_state=True), "sum")(x)),
    "cells": lambda x: layers.RNN([layers.LSTMCell(3), layers.GRUCell(2, recurrent_dropout=0.1)])(x),
    "stacked": lambda x: layers.GRU(2)(layers.LSTM(3, return_sequences=True)(x)),
    "decoder": encoder_and_decoder,
    "distributed": lambda x: layers.TimeDistributed(layers.Dense(3, "relu"))(x),
    "swish": lambda x: layers.Conv1D(2, 2)(layers.Dense(3, "silu")(x)),
}


def on_tokens(builders, dtype="int32", length=6):
    ids = keras.Input((length,), dtype=dtype, name="ids")
    x = layers.Embedding(300, 4, "normal", mask_zero=True, name="table")(ids)
    return randomize(keras.Model(ids, {name: build(x) for name, build in builders.items()}))


def tokens(dtype="int32"):
    """With padding at either end."""
    ids = np.random.default_rng(0).integers(1, 300, (32, 6))
    ids[::2, 4:] = ids[::3, :1] = 0
    return ids.astype(dtype)


@pytest.mark.slow_after(1)
@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")
@pytest.mark.parametrize("target", TARGETS)
def test_masked_tokens(target, tmp_path):
    _, report = shipped(on_tokens(USUAL), target, tmp_path, tokens())
    loops = {"table", "gru", "two_way.forward_loop", "two_way.backward_loop"}
    assert set(report.float_layers) == (loops if target == "tensorrt" else set())
    assert "gru.input" in report.integer_layers


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")
@pytest.mark.parametrize("masked", [True, once(False)])
@pytest.mark.parametrize("target", ["litert", once("onnxruntime")])
def test_other_uses(target, masked, tmp_path):
    model = on_tokens(UNUSUAL) if masked else randomize(side_by_side(UNUSUAL, (6, 4)))
    x = tokens() if masked else inputs_for(model)
    qmodel, report = shipped(model, target, tmp_path, x)
    assert not report.float_layers
    if target == "litert":
        assert_strips_to(model, reloaded(qmodel, tmp_path), x)


@pytest.mark.once
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", ["litert", "onnxruntime"])
def test_a_shared_table_is_stored_once_and_float_ids_are_not_rounded(target, tmp_path):
    ids, table = keras.Input((2, 3)), layers.Embedding(4000, 16, name="table")
    model = keras.Model(ids, layers.Dense(2)(joined([table(ids[:, 0]), table(layers.Flatten()(ids)) * 3])))
    x = np.random.default_rng(0).integers(0, 4000, (32, 2, 3)).astype("float32")
    _, report = shipped(model, target, tmp_path, x, **({"int8_io": True} if target == "litert" else {}))
    assert report.size_bytes < 1.5 * 4000 * 16


@pytest.mark.once
def test_frames_through_a_model_of_their_own(tmp_path):
    frame = keras.Sequential([layers.Conv2D(3, 2, name="conv"), layers.BatchNormalization(), layers.Flatten()])
    model = randomize(chain((3, 4, 4, 2), layers.TimeDistributed(frame), layers.SimpleRNN(4), layers.Dense(2)))
    qmodel, report = shipped(model, "litert", tmp_path)
    assert len(report.integer_layers) == 4
    assert_strips_to(model, qmodel, inputs_for(model))


@pytest.mark.once
@pytest.mark.slow
def test_sequences_of_any_length(tmp_path):
    model = on_tokens(USUAL, length=None)
    qmodel, _ = shipped(model, "onnxruntime", tmp_path, tokens())
    longer = np.tile(tokens(), 3)
    run = OnnxRuntime((tmp_path / "file").read_bytes(), {"ids": "int32"}, optimized=True).run
    assert error(outputs(qmodel, longer), run([longer])) < 0.01


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", TARGETS)
def test_a_stateful_model_streams(target, tmp_path):
    stack = layers.Dense(6), layers.LSTM(5, stateful=True, return_sequences=True, name="lstm")
    model = chain((1, 4), *stack, layers.GRU(4, stateful=True, name="gru"), layers.Dense(2), batch_size=1, name="frame")
    frames = inputs_for(model, 100)
    qmodel = qat.quantize(model, calibration_data=frames, target=target)
    qat.export(qmodel, tmp_path / "file", format=FORMATS[target], validation_data=frames[:8])
    content, names = (
        (tmp_path / "file").read_bytes(),
        ["frame", "lstm_state_0", "lstm_state_1", "gru_state_0"],
    )
    is_litert, types = target == "litert", dict.fromkeys(names, "float32")
    runner = LiteRT(content) if is_litert else OnnxRuntime(content, types, optimized=target == "onnxruntime")
    states, found = [np.zeros((1, size), "float32") for size in (5, 5, 4)], []
    for frame in frames[:, None]:
        result, *states = runner.run([frame, *states])
        found.append(result)
    # Neither calibration nor export has moved a state.
    for source, limit in (qmodel, 0.01), (model, 0.05):
        assert error([source.predict(frames, batch_size=1, verbose=0)], [np.concatenate(found)]) < limit
    qmodel.get_layer("gru").reset_state()
    assert not qmodel.get_layer("gru").states[0].numpy().any()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")
def test_a_masked_frame_leaves_the_state_as_it_is(tmp_path):
    stack = layers.Embedding(9, 4, mask_zero=True), layers.GRU(3, stateful=True)
    qmodel = qat.quantize(chain((1,), *stack, batch_size=1), calibration_data=np.arange(9)[:, None], target="litert")
    qat.export(qmodel, tmp_path / "file", format="litert")
    run, state = LiteRT((tmp_path / "file").read_bytes()).run, np.float32([[0.5, -0.5, 0.25]])
    kept, moved = (run([np.float32([[token]]), state])[1] for token in (0, 3))
    assert (kept == state).all()
    assert (moved != state).all()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("scheme", "policy"), [("w8a8", "mixed_float16"), once("w4a8", None)])
def test_all_kernels_train_and_move_to_another_target(scheme, policy, tmp_path):
    model, x = on_tokens({"y": USUAL["gru"]}), tokens()
    qmodel = qat.quantize(model, scheme, calibration_data=x, dtype_policy=policy)
    before = {name: wrapper.kernel.numpy() for name, wrapper in wrappers(qmodel).items()}
    qmodel.compile(keras.optimizers.Adam(0.01), "mse")
    losses = qmodel.fit(x, {"y": np.ones((32, 3))}, epochs=8, verbose=0).history["loss"]
    assert losses[-1] < 0.8 * losses[0]
    assert len(before) == 4
    assert all((wrappers(qmodel)[name].kernel.numpy() != kernel).any() for name, kernel in before.items())
    qat.calibrate(qmodel, x)
    moved = qat.quantize(reloaded(qmodel, tmp_path), target="litert", calibration_data=x)
    assert error(outputs(qmodel, x), outputs(moved, x)) < 0.05
    assert not qat.export(moved, tmp_path / "file", format="litert").float_layers
