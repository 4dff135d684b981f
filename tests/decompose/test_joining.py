"""Layers that are called more than once, or of whose results only some are read."""

import keras
import pytest
from keras import layers

import qat_plugin as qat
from tests.exporting.shipping import assert_strips_to
from tests.support import error, inputs_for, once, outputs, randomize


def one_direction_of_two(x):
    forward, _ = layers.Bidirectional(layers.GRU(2), merge_mode=None)(x)
    _, backward = layers.Bidirectional(layers.GRU(2), merge_mode=None)(x)
    return [forward, backward]


def one_input_with_two_states(x):
    one_way, two_way = layers.GRU(4), layers.Bidirectional(layers.GRU(4))
    first, second = x[:, 0], x[:, 1]
    return [
        one_way(x, initial_state=first),
        one_way(x, initial_state=second),
        two_way(x, initial_state=[first, second]),
        two_way(x, initial_state=[second, first]),
    ]


def a_state_from_each_side(x):
    return layers.Bidirectional(layers.GRU(4))(x, initial_state=[x[:, 0], layers.Dense(4)(x[:, 1])])


def frames_of_two_lengths(x):
    distributed = layers.TimeDistributed(layers.Dense(2))
    return [distributed(x), distributed(x[:, :2])]


def frames_within_frames(x):
    return layers.TimeDistributed(layers.TimeDistributed(layers.Dense(2, "silu")))(x[..., None])


def scores_before_the_result(x):
    result, scores = layers.MultiHeadAttention(1, 2)(x, x, return_attention_scores=True)
    return [layers.Flatten()(scores), result]


def a_call_for_its_scores_alone(x):
    attention = layers.MultiHeadAttention(1, 2)
    _, scores = attention(x, x, return_attention_scores=True)
    return [scores, attention(x, x)]


def merges_of_two_and_of_three(x):
    add, average, y = layers.Add(), layers.Average(), layers.Dense(4)(x)
    return [add([x, y]), add([x, y, y]), average([x, y]), average([x, y, y])]


@pytest.mark.filterwarnings("ignore:export will refuse this model")
@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    "build",
    [
        one_direction_of_two,
        frames_of_two_lengths,
        once(one_input_with_two_states),
        once(merges_of_two_and_of_three),
        once(a_state_from_each_side),
        once(frames_within_frames),
        once(scores_before_the_result),
        once(a_call_for_its_scores_alone),
    ],
)
def test_the_parts_compute_the_whole_and_are_joined_again(build):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((3, 4))
    model = randomize(keras.Model(inputs, build(inputs)))
    x = inputs_for(model)
    qmodel = qat.quantize(model, target="litert", calibration_data=x)
    assert error(outputs(model, x), outputs(qmodel, x)) < 0.06
    assert_strips_to(model, qmodel, x)
