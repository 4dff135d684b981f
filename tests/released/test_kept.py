"""Files in which a kept class or block had its quantizers in other places."""

import numpy as np
import pytest

import qat_plugin as qat
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.lookup import layers_of
from tests.released.make_kept import CASES, FOLDER, Tower, X, Y, compiled
from tests.support import error, once, outputs

pytestmark = pytest.mark.allow_minor_warnings


def expected(name):
    with np.load(FOLDER / "outputs.npz") as arrays:
        return [arrays[name]]


def optimizer_state(model):
    """By the value of the variable that it is for."""
    optimizer = model.optimizer
    pairs = zip(model.trainable_variables, optimizer._momentums, optimizer._velocities, strict=True)
    return {(x.numpy().tobytes(), m.numpy().tobytes(), v.numpy().tobytes()) for x, m, v in pairs if v.numpy().any()}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("name", ["class", "flattened", once("block"), once("class_litert")])
def test_the_model_opens_whole_and_its_weights_load_with_their_ranges_and_optimizer(name):
    saved, qmodel = qat.load_model(FOLDER / f"{name}.keras"), compiled(name)
    assert error(expected(name), outputs(saved, X)) < 1e-5
    qmodel.load_weights(FOLDER / f"{name}.weights.h5")
    assert isinstance(qmodel, Tower) == (CASES[name][0].__name__ == "tower")
    assert int(qmodel.optimizer.iterations) == 3
    assert optimizer_state(qmodel) == optimizer_state(saved)
    scales = [
        {float(quantizer.scale()) for quantizer in layers_of(model, ActivationQuantizer) if not quantizer.dormant}
        for model in (saved, qmodel)
    ]
    assert scales[0] == scales[1]
    # In its own class, a layer's calls had one number format, and now each has its own.
    assert error(expected(name), outputs(qmodel, X)) < (0.1 if name.startswith("class") else 1e-5)
    assert np.isfinite(qmodel.train_on_batch(X, Y))
    assert not any(quantizer.dormant for quantizer in layers_of(qmodel, ActivationQuantizer))


@pytest.mark.once
def test_a_flattened_models_weights_load_under_skip_mismatch_too():
    qmodel = compiled("flattened")
    qmodel.load_weights(FOLDER / "flattened.weights.h5", skip_mismatch=True)
    assert error(expected("flattened"), outputs(qmodel, X)) < 1e-5
