import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from tests.shapes import SHAPES
from tests.support import (
    assert_same,
    calibrated,
    dense_net,
    error,
    inputs_for,
    outputs,
    quantizers,
    randomize,
    reloaded,
    residual_net,
    throughout,
    wrappers,
)


def off(expected, actual):
    return pytest.approx(error([expected], [actual]), rel=1e-3)


def test_every_figure_against_numpy():
    model = randomize(dense_net())
    qmodel, x = calibrated(model, throughout("w4a4"))
    (a, a_bias), (b, b_bias) = (layer.get_weights() for layer in model.layers)
    qa, qb = (np.multiply(*wrappers(qmodel)[name].qvalues_and_scales()) for name in "ab")
    snap_x, snap_h = ((lambda v, q=q: np.asarray(q(v))) for q in quantizers(qmodel).values())
    h, qh = np.maximum(x @ a + a_bias, 0), np.maximum(snap_x(x) @ qa + a_bias, 0)
    y, qy = h @ b + b_bias, snap_h(qh) @ qb + b_bias

    result = qat.compare(model, qmodel, x)
    first, last = result.rows
    assert (first.name, first.weight_bits, first.activation_bits, result.samples) == ("a", 4, 4, 16)
    assert (first.weight_error, first.alone, first.accumulated) == (off(a, qa), off(h, qh), off(h, qh))
    assert first.effect == off(y, qh @ b + b_bias)
    assert (last.alone, last.effect) == (off(y, snap_h(h) @ qb + b_bias),) * 2
    assert (last.accumulated, result.output_error) == (off(y, qy),) * 2


def test_the_damaged_layer_is_named_and_no_model_changes(tmp_path):
    model = randomize(residual_net())
    qmodel, x = calibrated(model, rules=[qat.Rule("depthwise", weight_bits=2)], dtype_policy="mixed_float16")
    qmodel = reloaded(qmodel, tmp_path)
    before = model.get_weights() + qmodel.get_weights()
    result = qat.compare(model, qmodel, iter([x[:10], x[10:]]))
    rows = {row.name: row for row in result.rows}
    assert list(rows) == ["stem", "depthwise", "project", "relu.quant", "logits"]
    assert result.worst(1) == [rows["depthwise"]]
    assert rows["project"].alone < 0.03 < 0.1 < rows["project"].accumulated
    assert rows["relu.quant"].accumulated is None
    assert "Worst: depthwise" in str(result)
    assert_same(before, model.get_weights() + qmodel.get_weights())


@pytest.mark.parametrize("target", ["tensorrt", "litert"])
def test_what_batch_norm_undoes_is_no_error(target):
    model = randomize(residual_net())
    qmodel, x = calibrated(model, target=target)
    qmodel.get_layer("project").layer.bias.assign_add(np.full(8, 5.0))
    qmodel.get_layer("project_bn").moving_mean.assign_add(np.full(8, 5.0))
    assert max(row.accumulated or 0 for row in qat.compare(model, qmodel, x).rows) < 0.05


@pytest.mark.once
@pytest.mark.allow_minor_warnings
@pytest.mark.parametrize(
    "name", ["siamese", "dicts_in_and_out", "masked_attention", "subclassed_blocks", "tied_autoencoder"]
)
def test_any_model(name):
    model = randomize(SHAPES[name][0]())
    qmodel, x = calibrated(model, rules=[qat.Rule("decoder", skip=True)] if name == "tied_autoencoder" else [])
    result = qat.compare(model, qmodel, x)
    assert {row.name for row in result.rows if row.weight_bits} == set(wrappers(qmodel))
    assert result.output_error == pytest.approx(error(outputs(model, x), outputs(qmodel, x)), rel=0.05)
    assert all(0 < row.alone < 0.05 and row.accumulated < 0.1 for row in result.rows if row.weight_bits)


def test_mistakes():
    model = dense_net()
    qmodel, x = calibrated(model)
    other = keras.Sequential([keras.Input((6,)), layers.Dense(3, name="b")])
    for arguments, message in [
        ((qmodel, model, x), "float model first"),
        ((model, model, x), "not quantized"),
        ((model, qat.freeze(qmodel), x), "before freeze"),
        ((model, qat.quantize(model), x), "no range yet"),
        ((other, qmodel, x), "no layer like 'a'"),
        ((dense_net(width=5), qmodel, x), "no layer like 'a'"),
        ((model, qmodel, inputs_for(residual_net())), "batches of shape"),
    ]:
        with pytest.raises(qat.QATError, match=message):
            qat.compare(*arguments)


def test_drift_that_changes_no_integer_value_is_no_error():
    model = randomize(residual_net())
    qmodel, x = calibrated(model, "w4a8")
    before = qat.compare(model, qmodel, x)
    wrapper = wrappers(qmodel)["project"]
    qvalues, scales = wrapper.qvalues_and_scales()
    wrapper.kernel.assign_add(np.broadcast_to(0.45 * scales, qvalues.shape))
    np.testing.assert_array_equal(wrapper.qvalues_and_scales()[0], qvalues)
    for old, new in zip(before.rows, qat.compare(model, qmodel, x).rows, strict=True):
        assert (new.alone, new.effect) == pytest.approx((old.alone, old.effect), abs=1e-4)
