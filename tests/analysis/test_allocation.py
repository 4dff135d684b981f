import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin import Rule
from qat_plugin.layers.quantized_layer import QuantizedLayer
from tests.support import inputs_for, throughout

pytestmark = pytest.mark.once


def four_alike():
    """Layers of one size, all exact at 4 bits but `m2`."""
    names = "first", "m1", "m2", "last"
    model = keras.Sequential([keras.Input((8,)), *(layers.Dense(8, name=name) for name in names)])
    for name in "first", "m1", "last":
        model.get_layer(name).kernel.assign(np.eye(8))
    return model


def size_and_bits(model, scheme, rules=()):
    summary = qat.summary(qat.quantize(model, scheme, rules=rules))
    return summary.size_bytes, [row.weight_bits for row in summary.rows if row.weight_bits]


@pytest.mark.parametrize(("spare", "bits"), [(31, [4, 4, 4, 4]), (32, [4, 4, 8, 4]), (128, [8, 8, 8, 8])])
def test_the_budget_goes_to_the_layer_that_needs_it(spare, bits):
    model = four_alike()
    budget = size_and_bits(model, throughout("w4a4"))[0] + spare
    rules = qat.allocate_bits(model, inputs_for(model), max_bytes=budget, scheme="w4a4")
    size, given_bits = size_and_bits(model, "w4a4", eval(repr(rules)))
    assert given_bits == bits
    assert budget - 32 < size <= budget


def test_the_users_rules_lead_and_count():
    model, own = four_alike(), [Rule("m1", weight_bits=8), Rule("first", activation_bits=6)]
    budget = size_and_bits(model, throughout("w4a8"))[0] + 96
    rules = qat.allocate_bits(model, inputs_for(model), max_bytes=budget, rules=own)
    assert rules[:2] == own
    assert size_and_bits(model, "w4a8", rules) == (budget, [8, 8, 8, 4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_bytes": 0.5}, "take 384 even at 4 bits"),
        ({"max_bytes": "1 MB"}, "number of bytes"),
        ({"max_bytes": 500, "scheme": "w8a8"}, "nothing to allocate"),
    ],
)
def test_mistakes(options, message):
    model = four_alike()
    with pytest.raises(qat.QATError, match=message):
        qat.allocate_bits(model, inputs_for(model), **options)


def test_a_subclassed_models_rounding_is_chosen_on_every_batch(monkeypatch):
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.stack = [layers.Dense(8, name=name) for name in ("first", "middle", "last")]

        def call(self, x):
            for layer in self.stack:
                x = layer(x)
            return x

    model, x, rows_seen = Subclassed(), inputs_for(four_alike(), 48), []
    model(x)
    choose = QuantizedLayer.choose_qvalues
    monkeypatch.setattr(QuantizedLayer, "choose_qvalues", lambda *args: (rows_seen.append(args[1].rows), choose(*args)))
    qat.allocate_bits(model, iter(np.split(x, 3)), max_bytes=1000)
    assert rows_seen == [48] * 3
