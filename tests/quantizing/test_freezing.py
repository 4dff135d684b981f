import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.layers.batch_norm import ChannelAffine
from qat_plugin.layers.lookup import layers_of
from tests.support import assert_same, calibrated, error, outputs, randomize, reloaded, residual_net, wrappers


def awkward_net():
    """Dead channels, and batch-norm gammas that are zero, tiny and negative."""
    model = randomize(residual_net())
    model.get_layer("stem_bn").gamma.assign([1, 0, -1, 1e-30, -0.5, 2, 1e-7, 1])
    kernel = model.get_layer("project").kernel
    kernel.assign(kernel.numpy() * [0, 1, 1, 1, 1, 1, 1, 0])
    return model


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8", "w4"])
def test_batch_norm_folds_into_the_scales_and_the_integers_keep_their_size(scheme):
    qmodel, x = calibrated(awkward_net(), scheme)
    frozen = qat.freeze(qmodel)
    assert not layers_of(frozen, layers.BatchNormalization | ChannelAffine)
    assert error(outputs(qmodel, x), outputs(frozen, x)) < 2e-3
    for name, wrapper in wrappers(frozen).items():
        qvalues, scales = wrapper.qvalues_and_scales()
        signs = [1, 0, -1, 0, -1, 1, 1, 1] if name == "stem" else 1
        np.testing.assert_array_equal(qvalues, wrappers(qmodel)[name].qvalues_and_scales()[0] * signs)
        assert np.isfinite(scales).all()
        assert scales.min() > 1e-12


@pytest.mark.parametrize(
    ("setting", "left"), [("per_channel", ["stem_bn", "project_bn"]), ("narrow_range", ["stem_bn"])]
)
def test_a_fold_that_would_change_integers_becomes_a_scale_and_an_offset(setting, left):
    qmodel, x = calibrated(awkward_net(), qat.Scheme(**{setting: False}))
    frozen = qat.freeze(qmodel)
    assert [layer.name for layer in frozen.layers if isinstance(layer, ChannelAffine)] == left
    assert error(outputs(qmodel, x), outputs(frozen, x)) < 2e-3


def test_batch_norm_folds_into_a_skipped_layer_too():
    with pytest.warns(qat.QATWarning):
        qmodel, x = calibrated(awkward_net(), rules=[qat.Rule("stem", skip=True)])
    frozen = qat.freeze(qmodel)
    assert not layers_of(frozen, layers.BatchNormalization | ChannelAffine)
    assert error(outputs(qmodel, x), outputs(frozen, x)) < 2e-3


def test_a_frozen_model_has_no_switches_and_saves_exactly(tmp_path):
    qmodel, x = calibrated(keras.Sequential([keras.Input((8, 8, 3)), residual_net(), layers.Dropout(0.5)]))
    frozen = qat.freeze(qmodel)
    expected = outputs(frozen, x)
    assert not frozen.trainable_weights
    assert_same(expected, outputs(frozen, x, training=True))
    assert_same(expected, outputs(reloaded(frozen, tmp_path), x))
    assert_same(expected, outputs(qat.freeze(frozen), x))


def test_a_diverged_model_is_refused():
    qmodel, _ = calibrated()
    qmodel.get_layer("stem_bn").moving_mean.assign(np.full(8, np.inf))
    with pytest.raises(qat.QATError, match="stem_bn/moving_mean"):
        qat.freeze(qmodel)
