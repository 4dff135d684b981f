import dataclasses

import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin import Rule, Scheme
from qat_plugin.analysis.findings import examine
from tests.shapes import chain
from tests.support import dense_net, error, inputs_for, outputs, throughout

pytestmark = [pytest.mark.once, pytest.mark.allow_minor_warnings]


def three_layers():
    return chain((8,), layers.Dense(8, name="a"), layers.Dense(8, name="m"), layers.Dense(8, name="z"))


def scaled(model, name, factors):
    kernel = model.get_layer(name).kernel
    kernel.assign(kernel * np.float32(factors))


def advice_for(model, scheme, x=None, rules=(), target="tensorrt"):
    """Also follows the advice: it must halve the error, at the stated cost."""
    x = inputs_for(model, 64) if x is None else x
    before = qat.quantize(model, scheme, calibration_data=x, rules=rules, target=target)
    advice = examine(before, x, None, None).advice
    if suggested := [suggestion.rule for suggestion in advice.suggestions]:
        after = qat.quantize(model, scheme, calibration_data=x, rules=[*suggested, *rules], target=target)
        assert error(outputs(model, x), outputs(after, x)) < error(outputs(model, x), outputs(before, x)) / 2
        added = qat.summary(after).size_bytes - qat.summary(before).size_bytes
        assert sum(suggestion.added_bytes for suggestion in advice.suggestions) == added
    return suggested or advice.verdict


@pytest.mark.parametrize(
    ("own", "target"),
    [({"weight_bits": 3}, "tensorrt"), ({"activation_bits": 3}, "litert"), ({"activation_bits": 3}, "onnxruntime")],
)
def test_more_bits_go_to_the_narrow_layer_alone(own, target):
    rules = advice_for(three_layers(), "w8a8", rules=[Rule("m*", **own)], target=target)
    assert rules == [Rule("m", weight_bits=8, activation_bits=8)]


def test_a_rule_keeps_what_the_users_own_gave_the_layer():
    own = [Rule("*", weight_bits=2, activation_bits=None, narrow_range=False)]
    rules = advice_for(chain((8,), layers.Dense(8, name="a")), throughout("w4a4"), rules=own)
    assert rules == [Rule("a", weight_bits=8, activation_bits=None, narrow_range=False)]


@pytest.mark.filterwarnings("ignore:Quantization damages")
def test_uneven_channels_get_scales_of_their_own():
    model, factors = three_layers(), np.geomspace(1, 300, 8)
    scaled(model, "m", factors)
    scaled(model, "z", 1 / factors[:, None])
    own = [Rule("z", skip=True), Rule("m", per_channel=False)]
    rules = advice_for(model, Scheme(activation_bits=None, per_channel=False), rules=own)
    assert rules == [Rule("m", weight_bits=8, activation_bits=None, per_channel=True)]


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("tensorrt", [Rule("a", skip=True)]),
        ("onnxruntime", [Rule("a", skip=True)]),
        ("litert", "No rule helps"),
    ],
)
def test_float_is_the_remedy_at_eight_bits_where_the_target_has_it(target, expected):
    model = three_layers()
    x = inputs_for(model, 64) * np.float32([0, 1, 1, 1, 1, 1, 1, 1])
    # Huge weights on an input that is always zero set the scales, and add nothing to the output.
    scaled(model, "a", np.array([200, 1, 1, 1, 1, 1, 1, 1])[:, None])
    assert advice_for(model, "w8a8", x, target=target) == expected


@pytest.mark.filterwarnings("ignore:Quantization damages")
def test_an_input_that_eight_bits_cannot_hold_goes_float_and_keeps_its_weights():
    model, spread = three_layers(), np.float32([200, 1, 1, 1, 1, 1, 1, 1])
    scaled(model, "a", np.where(spread > 1, 0, 1)[:, None])
    rules = advice_for(model, "w8a8", inputs_for(model, 64) * spread, rules=[Rule("a", activation_bits=8)])
    assert rules == [Rule("a", weight_bits=8, activation_bits=None)]


def test_a_quantizer_is_relieved_through_every_layer_that_reads_it():
    x = keras.Input((8,))
    h = layers.Dense(8, name="a")(x)
    model = keras.Model(x, layers.Add(name="add")([h, layers.Dense(8, name="b")(h)]))
    own = [Rule("add", activation_bits=3), Rule("b", activation_bits=3)]
    rules = advice_for(model, "w8a8", rules=own)
    assert set(rules) == {Rule("add", activation_bits=8), Rule("b", weight_bits=8, activation_bits=8)}


def test_an_output_quantizer_is_relieved_through_the_layer_before_it():
    scheme = dataclasses.replace(Scheme(), quantize_output=True)
    rules = advice_for(three_layers(), scheme, rules=[Rule("z", activation_bits=3)])
    assert rules == [Rule("z", weight_bits=8, activation_bits=8, quantize_output=True)]


def test_a_negligible_error_gets_no_advice():
    assert advice_for(dense_net(), "w8a8") == "Nothing"


@pytest.mark.parametrize(("factor", "cause"), [(4, "clips"), (0.02, "less than an eighth")])
def test_a_range_from_other_data_needs_calibration_and_no_rule(factor, cause):
    model = dense_net()
    x = inputs_for(model, 64)
    advice = examine(qat.quantize(model, calibration_data=x), x * factor, None, None).advice
    assert (advice.verdict, advice.suggestions) == ("Calibrate again", [])
    assert cause in advice.explanation
