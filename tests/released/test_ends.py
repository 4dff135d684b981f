"""Files in which other kernels were the first and the last."""

import numpy as np
import pytest
import tensorflow as tf

import qat_plugin as qat
from tests.released.make_ends import FOLDER, X, compiled, plain
from tests.support import error, once, outputs

pytestmark = pytest.mark.allow_minor_warnings


def expected(name):
    with np.load(FOLDER / "outputs.npz") as arrays:
        return [arrays[name]]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("name", "tolerance"), [("tensorrt", 1e-5), once("kept", 1e-5), once("litert", 0.05)])
def test_a_kernel_keeps_the_bits_that_it_was_trained_with(name, tolerance, tmp_path):
    """For LiteRT, two quantizers have other formats now, and wait in float."""
    qmodel, again = compiled(name), compiled(name)
    with pytest.warns(qat.QATWarning, match="at 8 bits, as a first or last layer"):
        qmodel.load_weights(FOLDER / f"{name}.weights.h5")
    assert int(qmodel.optimizer.iterations) == 1
    qmodel.load_weights(FOLDER / f"{name}.weights.h5")
    qmodel.save_weights(tmp_path / "again.weights.h5")
    again.load_weights(tmp_path / "again.weights.h5")
    for model in qmodel, again, qat.freeze(again):
        assert error(expected(name), outputs(model, X)) < tolerance
    assert np.isfinite(again.train_on_batch(X, X))


def test_a_tensorflow_checkpoint_finds_every_variable():
    qmodel = plain()
    tf.train.Checkpoint(model=qmodel).read(str(FOLDER / "checkpoint")).assert_consumed()
    assert error(expected("checkpoint"), outputs(qmodel, X)) < 1e-5
