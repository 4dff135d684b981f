import pytest
from keras import layers

import qat_plugin as qat
from tests.shapes import chain
from tests.support import calibrated, dense_net


def test_bits_formats_and_sizes():
    summary = qat.summary(calibrated(dense_net(), rules=[qat.Rule("a", weight_bits=4, activation_bits=None)])[0])
    assert [(row.name, row.weight_bits, row.activation_bits, row.size_bytes) for row in summary.rows] == [
        ("a", 4, None, 6 * 8 // 2 + 4 * (8 + 8)),
        ("a.quant", None, 8, 0),
        ("b", 8, 8, 8 * 3 + 4 * (3 + 3)),
    ]
    assert summary.float_bytes == 4 * dense_net().count_params()
    assert "-7..7, per channel" in str(summary)


def test_float_weights_are_listed_with_the_reason():
    model = chain((5, 4, 2), layers.ConvLSTM1D(2, 2), layers.Dense(3))
    with pytest.warns(qat.QATWarning, match="ConvLSTM1D has no integer form"):
        text = str(qat.summary(qat.quantize(model)))
    assert "ConvLSTM1D has no integer form" in text
    assert "no range yet" in text


def test_a_layers_name_stays_text():
    name = "[bold]<img src=x>:smile:"
    summary = qat.summary(qat.quantize(chain((2,), layers.Dense(2, name=name)), rules=[qat.Rule(name, weight_bits=4)]))
    assert name in str(summary)
    assert "&lt;img src=x&gt;" in summary._repr_html_()
    assert "<img" not in summary._repr_html_()
