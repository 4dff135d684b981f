"""A weights file loads into a model of its own plan, and leaves any other as it was."""

import keras
import pytest
from keras import layers

import qat_plugin as qat
from tests.shapes import chain
from tests.support import assert_same, calibrated, once, outputs, randomize, residual_net

pytestmark = pytest.mark.allow_minor_warnings


def alike():
    """Layers of one shape, so that any of them can take another's weights."""
    return chain((4,), *(layers.Dense(4, name=name) for name in "abcd"))


def ruled(name, **settings):
    return {"rules": [qat.Rule(name, **settings)]}


@pytest.mark.slow_after(3)
@pytest.mark.parametrize(
    ("saved", "other", "message"),
    [
        ({"target": "onnxruntime"}, {"target": "litert"}, "for onnxruntime, and this one is for litert"),
        once({"scheme": "w4a4"}, {"scheme": "w4a8"}, "has 'a.quant' at 4 bits|learned"),
        once({}, {"scheme": "w8"}, "has ActivationQuantizer where this model has 'a'"),
        once(ruled("b", weight_bits=4), ruled("b", weight_bits=3), "'b' at 4 bits, and this model at 3"),
        once(ruled("b", skip=True), ruled("c", skip=True), "has Dense where"),
        once(ruled("b", activation_bits=None), ruled("c", activation_bits=None), "has QuantizedLayer where"),
        once({}, ruled("b", per_channel=False), "'b' with per_channel=True"),
    ],
)
def test_another_plan_is_refused(saved, other, message, tmp_path):
    source, x = calibrated(alike(), **saved)
    source.save_weights(path := tmp_path / "q.weights.h5")
    qmodel = calibrated(alike(), **other)[0]
    before = outputs(qmodel, x)
    with pytest.raises(qat.QATError, match=message):
        qmodel.load_weights(path)
    assert_same(before, outputs(qmodel, x))
    same = qat.quantize(alike(), **saved)
    same.load_weights(path)
    assert_same(outputs(source, x), outputs(same, x))


@pytest.mark.slow_after(1)
@pytest.mark.once
@pytest.mark.parametrize("name", ["q.keras", "q.h5", "float.weights.h5"])
def test_so_is_a_whole_model_or_a_float_ones_weights(name, tmp_path):
    source, x = calibrated(scheme="w4a8", target="onnxruntime")
    (residual_net().save_weights if name.startswith("float") else source.save)(tmp_path / name)
    qmodel = calibrated(scheme="w4a8", target="litert")[0]
    before = outputs(qmodel, x)
    with pytest.raises(qat.QATError):
        qmodel.load_weights(tmp_path / name)
    assert_same(before, outputs(qmodel, x))


def test_a_kernel_with_chosen_integers_and_a_fixed_scale_loads_as_it_was_saved(tmp_path):
    source, x = calibrated(alike(), "w7a8")
    source.save_weights(path := tmp_path / "q.weights.h5")
    (qmodel := qat.quantize(alike(), "w7a8")).load_weights(path)
    assert_same(outputs(source, x), outputs(qmodel, x))


@pytest.mark.once
def test_a_cut_or_a_nested_model_refuses_too(tmp_path):
    source, qmodel = (calibrated(alike(), **ruled("b", weight_bits=bits))[0] for bits in (4, 3))
    for around in lambda q: keras.Model(q.input, q.get_layer("c").output), lambda q: chain((4,), q):
        around(source).save_weights(path := tmp_path / "q.weights.h5")
        with pytest.raises(ValueError, match="'b' at 4 bits"):
            around(qmodel).load_weights(path)


@pytest.mark.once
def test_shards_another_precision_and_a_new_head_still_load(tmp_path):
    source, x = calibrated()
    source.save_weights(path := tmp_path / "q.weights.json", max_shard_size=2e-6)
    qmodel = qat.quantize(residual_net())
    qmodel.load_weights(path)
    assert_same(outputs(source, x), outputs(qmodel, x))
    source.save_weights(path := tmp_path / "q.weights.h5")
    wider = qat.quantize(randomize(residual_net(classes=7)), dtype_policy="mixed_float16")
    with pytest.warns(UserWarning, match="could not be loaded"):
        wider.load_weights(path, skip_mismatch=True)
    assert_same(source.get_layer("stem").get_weights(), wider.get_layer("stem").get_weights())
