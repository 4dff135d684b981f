import math

import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin import Rule
from qat_plugin.analysis.sensitivity import Sensitivity
from qat_plugin.analysis.tuning.search import Candidates
from qat_plugin.calibration.batches import Batch
from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.planning.settings import Settings
from tests.shapes import chain
from tests.support import assert_same, error, inputs_for, outputs, randomize, residual_net, throughout, wrappers

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore:Weights stay in float")]
W4 = throughout("w4")


def one_is_delicate(depth=4, delicate=2):
    """The others are exact at any width."""
    model = chain((8,), *(layers.Dense(8, name=f"d[{index}]") for index in range(depth)))
    for index in set(range(depth)) - {delicate}:
        model.get_layer(f"d[{index}]").kernel.assign(np.eye(8) * 7 / 8)
    return model


def tuned(model, max_drop, data=None, **options):
    x = inputs_for(model, 64)
    expected = outputs(model, x)
    data = x if data is None else data
    return qat.tune(model, data, evaluate=lambda m: -error(expected, outputs(m, x)), max_drop=max_drop, **options)


@pytest.mark.parametrize(
    ("max_drop", "rules"),
    [(0.5, []), (0.02, [Rule("d[[]2]", weight_bits=8)]), (1e-4, [Rule("d[[]2]", skip=True)])],
    ids=["as it is", "8 bits", "float"],
)
def test_only_the_layer_that_needs_it_is_widened_and_no_further_than_needed(max_drop, rules):
    model = one_is_delicate()
    before = model.get_weights()
    result = tuned(model, max_drop, scheme=W4)
    assert result.rules == rules
    assert result.meets_limit
    assert result.float_score == 0
    assert result.score >= -max_drop
    assert (len(result.trials) == 1) == (not rules)
    assert repr(rules) in repr(result)
    assert "yes, chosen" in result._repr_html_()
    assert_same(before, model.get_weights())


@pytest.mark.slow
def test_trials_grow_with_the_logarithm_of_the_depth_and_are_shown(capsys, monkeypatch):
    monkeypatch.setattr(keras.config, "is_interactive_logging_enabled", lambda: True)
    model = chain((8,), *(layers.Dense(8, kernel_initializer="orthogonal") for _ in range(24)))
    result = tuned(model, 0.2, iter(np.split(inputs_for(model, 64), 2)), scheme=W4)
    assert result.meets_limit
    assert 3 < len(result.trials) <= math.log2(24) + 4
    assert f"Trial {len(result.trials)} scores" in capsys.readouterr().out
    assert 0 < len(result.rules) < 24


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "scheme", "file_format", "max_drop"),
    [("tensorrt", "w4a4", "onnx", 0.01), ("litert", "w2a8", "litert", 0.01), ("onnxruntime", "w4a8", "onnx", 0.004)],
)
def test_the_rules_give_the_same_model_again_and_it_exports(target, scheme, file_format, max_drop, tmp_path):
    model = randomize(residual_net())
    x, result = inputs_for(model, 64), tuned(model, max_drop, scheme=scheme, target=target)
    assert result.meets_limit
    assert not result.trials[0].meets_limit
    again = qat.quantize(model, scheme, rules=eval(repr(result.rules)), target=target, calibration_data=x)
    assert_same(outputs(result.model, x), outputs(again, x))
    assert qat.export(result.model, tmp_path / "file", format=file_format, validation_data=x).samples == 64


@pytest.mark.slow
@pytest.mark.parametrize(("target", "bits"), [("tensorrt", None), ("litert", 16), ("onnxruntime", 16)])
def test_an_input_with_an_outlier_gets_the_widest_that_the_target_has(target, bits):
    model = chain((8,), layers.Dense(64, "relu", name="first"), layers.Dense(64, "relu"), layers.Dense(4))
    scales = np.array([300.0, *[1.0] * 7], "float32")
    model.get_layer("first").kernel.assign(model.get_layer("first").kernel * (scales == 1)[:, None])
    x = inputs_for(model, 256) * scales
    expected = outputs(model, x)
    result = qat.tune(model, x, evaluate=lambda m: -error(expected, outputs(m, x)), max_drop=0.05, target=target)
    assert result.meets_limit
    assert Rule("first", activation_bits=bits) in result.rules
    assert result.trials[0].size_bytes == qat.summary(result.model).size_bytes


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "max_drop"), [("w4-block", 0.01), ("nvfp4", 0.08)])
def test_blocks_give_way_to_eight_bits(scheme, max_drop):
    result = tuned(chain((8,), *(layers.Dense(128) for _ in range(3))), max_drop, scheme=scheme)
    assert result.meets_limit
    assert not result.trials[0].meets_limit
    assert not any(wrapper.block_size for wrapper in wrappers(result.model).values())


def masked_sequences():
    ids = keras.Input((6,), dtype="int32")
    x = layers.Dense(16, "swish")(layers.Embedding(5, 16, mask_zero=True)(ids))
    x = layers.GRU(16, return_sequences=True, name="gru")(layers.MultiHeadAttention(1, 16)(x, x))
    return keras.Model(ids, layers.Dense(2)(layers.GlobalAveragePooling1D()(x)))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime", "litert"])
def test_rules_on_the_parts_of_layers_are_ones_that_quantize_takes(target):
    model = masked_sequences()
    choices = Candidates(model, inputs_for(model), Settings("w4a4", ()), target, None).cheapest_first()
    sizes = [
        qat.summary(qat.quantize(model, "w4a4", rules=rules, target=target)).size_bytes
        for rules in choices[:: -max(len(choices) // 5, 1)]
    ]
    assert sizes[0] == max(sizes) > min(sizes)


def test_effects_are_measured_with_the_models_masks():
    model = chain((6, 4), layers.Masking(), layers.Dense(4, bias_initializer="ones"), layers.GlobalAveragePooling1D())
    x = inputs_for(model) * (np.arange(6) < 2)[:, None]
    graph = trace_quantized(qat.quantize(model, calibration_data=x), "test")
    unrounded = Sensitivity(graph, []).outputs(Batch([x.astype("float32")], None), ())
    assert error(outputs(model, x), unrounded) < 1e-5


def test_the_users_rules_lead_and_a_limit_that_they_put_out_of_reach_is_told():
    own = [Rule("d[[]2]", weight_bits=3)]
    with pytest.warns(qat.QATWarning, match="No trial is within max_drop=0.01"):
        result = tuned(one_is_delicate(3), 0.01, scheme=W4, rules=own)
    assert not result.meets_limit
    assert result.score == max(trial.score for trial in result.trials)
    assert result.rules[:1] == own
    assert wrappers(result.model)["d[2]"].qtype.bits == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": -1}, "how far the score may fall"),
        ({"max_drop": "1%"}, "how far the score may fall"),
        ({"evaluate": "accuracy"}, "must be a function"),
        ({"evaluate": lambda _: [0.3, 0.9]}, "one number"),
        ({"evaluate": lambda _: math.nan}, "nan for the float model"),
        ({"target": "phone"}, "Unknown target"),
    ],
)
def test_mistakes(options, message):
    model = one_is_delicate()
    with pytest.raises(qat.QATError, match=message):
        qat.tune(model, inputs_for(model), **{"evaluate": lambda _: 1.0, "max_drop": 0.1} | options)
