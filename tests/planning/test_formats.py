"""Which kernels get blocks or floats, and what `quantize` refuses."""

import pytest
from keras import layers

import qat_plugin as qat
from tests.shapes import chain
from tests.support import wrappers


def stack(*widths):
    return chain((64,), *(layers.Dense(width, name=f"dense_{index}") for index, width in enumerate(widths)))


@pytest.mark.parametrize(("target", "small"), [("tensorrt", (8, None)), ("onnxruntime", (4, 32)), ("litert", (4, 32))])
def test_a_kernel_gets_the_largest_blocks_that_fit_and_otherwise_eight_bits(target, small):
    qmodel = qat.quantize(stack(128, 96, 64, 40, 128, 3), "w4-block", target=target)
    found = [(wrapper.qtype.bits, wrapper.block_size) for wrapper in wrappers(qmodel).values()]
    assert found == [(8, None), (4, 64), small, small, (8, None), (8, None)]
    assert "blocks of 64" in str(qat.summary(qmodel))


def test_tensorrt_gets_blocks_of_32_only_by_asking_for_them():
    with pytest.warns(qat.QATWarning, match="none gets blocks.*block_size=32"):
        qmodel = qat.quantize(stack(96, 96, 3), "w4-block")
    assert [(wrapper.qtype.bits, wrapper.block_size) for wrapper in wrappers(qmodel).values()] == [(8, None)] * 3
    with pytest.raises(qat.QATError, match=r"'dense_1' cannot have blocks.*blocks of 64.*block_size=32"):
        qat.quantize(stack(96, 96, 3), "w4-block", rules=[qat.Rule("dense_1", block_size=128)])
    qmodel = qat.quantize(stack(96, 96, 3), qat.Scheme(weight_bits=4, activation_bits=None, block_size=32))
    assert [wrapper.block_size for wrapper in wrappers(qmodel).values()] == [32] * 3


def test_rules_set_and_take_away_blocks():
    rules = [
        qat.Rule("dense_0", block_size=32),
        qat.Rule("dense_1", weight_bits=8),
        qat.Rule("dense_2", block_size=None),
    ]
    qmodel = qat.quantize(stack(128, 128, 128, 128, 3), "w4-block", rules=rules)
    found = [(wrapper.qtype.bits, wrapper.block_size) for wrapper in wrappers(qmodel).values()]
    assert found == [(4, 32), (8, None), (4, None), (4, 64), (8, None)]


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("fp8", {"target": "litert"}, "litert has no FP8"),
        ("nvfp4", {"target": "onnxruntime"}, "onnxruntime has no FP8"),
        (qat.Scheme(weight_bits=4, block_size=64), {}, "beside integer activations"),
        (qat.Scheme(weight_bits=4, activation_bits=None, block_size=48), {}, "no kernels for blocks of 48"),
        (qat.Scheme(activation_bits=None, block_size=64), {}, "No kernel of this model can have blocks"),
        ("w4-block", {"rules": [qat.Rule("dense_2", block_size=64)]}, "40 inputs do not make two or more blocks"),
        ("fp8", {"rules": [qat.Rule("dense_1", weight_bits=6)]}, "They take 8 or 4 bits"),
        ("nvfp4", {"rules": [qat.Rule("dense_1", activation_bits=8)]}, "FP4 weights on FP8 inputs"),
    ],
)
def test_what_no_kernel_of_the_target_runs_is_refused(scheme, options, message):
    with pytest.raises(qat.QATError, match=message):
        qat.quantize(stack(128, 40, 64, 3), scheme, **options)


def test_floats_do_not_move_to_a_target_without_them():
    with pytest.raises(qat.QATError, match="litert has no FP8"):
        qat.quantize(qat.quantize(stack(64, 3), "fp8"), target="litert")


@pytest.mark.parametrize(("scheme", "qvalues"), [("w3a3", "-4..3"), ("w2a8", "-2..1"), ("w2a2", "-2..1")])
def test_three_and_two_bits_use_every_integer_value_and_wider_kernels_stay_narrow(scheme, qvalues):
    model = chain((4,), *(layers.Dense(4, name=name) for name in "abcde"))
    rules = [qat.Rule("c", weight_bits=4), qat.Rule("d", weight_bits=2, narrow_range=True)]
    qtypes = [
        str(layer.qtype) for layer in wrappers(qat.quantize(model, scheme, rules=rules, target="litert")).values()
    ]
    assert qtypes == ["-127..127", qvalues, "-7..7", "-1..1", "-127..127"]
