"""Files whose optimizers had other variables than today's model gives them."""

import numpy as np
import pytest

import qat_plugin as qat
from tests.released.make_optimizers import FOLDER, X, gan, momentums, with_an_op

pytestmark = pytest.mark.allow_minor_warnings


def assert_restored(name, model, optimizer):
    with np.load(FOLDER / "outputs.npz") as arrays:
        saved = {arrays[key].tobytes() for key in arrays if key.startswith(f"{name} ")}
    assert int(optimizer.iterations) == 3
    assert saved <= {each.tobytes() for each in momentums(model, optimizer)}


def test_the_optimizer_loads_although_the_scale_behind_an_op_was_not_trained():
    qmodel = with_an_op()
    qmodel.load_weights(FOLDER / "op.weights.h5")
    for model in qmodel, qat.load_model(FOLDER / "op.keras"):
        assert_restored("op", model, model.optimizer)
    assert np.isfinite(qmodel.train_on_batch(X, X))


def test_each_optimizer_of_a_model_gets_its_state():
    qmodel = gan()
    qmodel.load_weights(FOLDER / "gan.weights.h5")
    for name, pair in zip(["generator", "critic"], qmodel.pairs(), strict=True):
        assert_restored(name, *pair)
