import keras
import pytest
from keras import layers

import qat_plugin as qat
from tests.support import assert_same, calibrated, dense_net, outputs, randomize, reloaded, throughout


def two_blocks():
    images = keras.Input((6, 6, 3), name="images")
    x = layers.Conv2D(4, 1, activation="relu", name="stem")(images)
    x = layers.Add(name="sum1")([x, layers.Conv2D(4, 1, name="a")(x)])
    y = layers.Conv2D(4, 1, name="c")(layers.Conv2D(4, 1, name="b")(x))
    x = layers.Add(name="sum2")([layers.Conv2D(4, 1, name="shortcut")(x), y])
    x = layers.GlobalAveragePooling2D(name="pool")(layers.Conv2D(4, 1, name="d")(x))
    return randomize(keras.Model(images, layers.Dense(2, name="head")(x)))


def wide(model, scheme, rules=()):
    """The layers with 8-bit weights, those with 8-bit inputs, and the reasons of the other 8-bit quantizers."""
    rows = qat.summary(qat.quantize(model, scheme, rules=rules)).rows
    return (
        [row.name for row in rows if row.weight_bits == 8],
        [row.name for row in rows if row.weight_bits and row.activation_bits == 8],
        [row.note.split()[-1] for row in rows if row.activation_bits == 8 and row.note.endswith(("add", "pool"))],
    )


ENDS = ["stem", "head"]


@pytest.mark.parametrize(
    ("scheme", "rules", "expected"),
    [
        ("w4a4", [], (ENDS, ENDS, ["add", "add", "pool"])),
        ("w4", [], (ENDS, [], [])),
        (throughout("w4a4"), [], ([], [], [])),
        (qat.Scheme(weight_bits=4, activation_bits=4, first_last_bits=8), [], (ENDS, ENDS, ["pool"])),
        (qat.Scheme(weight_bits=4, activation_bits=4, residual_bits=8), [], ([], [], ["add", "add"])),
        ("w4a4", [qat.Rule("*", weight_bits=4, activation_bits=4)], ([], [], [])),
        ("w4a4", [qat.Rule("stem", weight_bits=4)], (["head"], ENDS, ["add", "add", "pool"])),
        ("w4a4", [qat.Rule("stem", per_channel=False)], (ENDS, ENDS, ["add", "add", "pool"])),
        ("w4a4", [qat.Rule("stem", skip=True)], (["head"], ["head"], ["add", "add", "pool"])),
    ],
)
def test_what_keeps_eight_bits(scheme, rules, expected):
    assert wide(two_blocks(), scheme, rules) == expected


def test_every_input_has_a_first_layer_and_every_output_a_last():
    left, right = keras.Input((4,)), keras.Input((4,))
    x = layers.Concatenate()([layers.Dense(4, name="left")(left), layers.Dense(4, name="right")(right)])
    x = layers.Dense(4, name="middle")(x)
    model = keras.Model([left, right], [layers.Dense(1, name="one")(x), layers.Dense(1, name="two")(x)])
    assert [sorted(names) for names in wide(model, "w4a4")] == [["left", "one", "right", "two"]] * 2 + [[]]


def test_the_summary_says_why_also_after_saving(tmp_path):
    notes = {row.name: row.note for row in qat.summary(reloaded(qat.quantize(two_blocks(), "w4a8"), tmp_path)).rows}
    assert [name for name, note in notes.items() if "first_last_bits" in note] == ENDS


def test_a_model_of_nothing_but_ends_is_warned_of():
    with pytest.warns(qat.QATWarning, match="none got the scheme's narrow width"):
        qat.quantize(dense_net(), "w4a8")


def test_a_narrow_file_whose_layers_may_be_in_another_order_is_refused(tmp_path):
    inputs = keras.Input((4,))
    x = layers.Dense(4)(inputs)
    total = layers.Add()([x, layers.Dense(4)(layers.Dense(4)(inputs))])
    model = keras.Model(inputs, [layers.Dense(4)(layers.Dense(4)(layers.Dense(4)(total))), layers.Dense(4)(x)])
    calibrated(model, throughout("w4a4"))[0].save_weights(tmp_path / "q.weights.h5")
    with pytest.raises(ValueError, match=r"Load it into quantize\(model, Scheme"):
        qat.quantize(model, "w4a4").load_weights(tmp_path / "q.weights.h5")


def test_a_weights_file_brings_its_widths_or_is_refused(tmp_path):
    path = tmp_path / "q.weights.h5"
    widened, x = calibrated(two_blocks(), "w4a4")
    widened.save_weights(path)
    with pytest.raises(ValueError, match="at 8 bits, and this model at 4"):
        qat.quantize(two_blocks(), throughout("w4a4")).load_weights(path)
    fresh = qat.quantize(two_blocks(), "w4a4")
    fresh.load_weights(path)
    assert_same(outputs(widened, x) * 2, outputs(fresh, x) + outputs(reloaded(fresh, tmp_path), x))


def test_a_tied_head_does_not_take_the_place_of_the_last_layer():
    ids, table = keras.Input((3,), dtype="int32"), layers.ReversibleEmbedding(5, 4, name="table")
    x = table(ids)
    for name in "abc":
        x = layers.Dense(4, name=name)(x)
    rows = qat.summary(qat.quantize(keras.Model(ids, table(x, reverse=True)), "w4")).rows
    assert {row.name: row.weight_bits for row in rows if row.weight_bits} == {"table": 8, "a": 8, "b": 4, "c": 8}
