"""How the `make_*.py` scripts write a folder. Run one with `PYTHONPATH=<the old checkout>:<this one>`."""

import contextlib

import keras
import numpy as np


class Samples:
    def __init__(self, folder, x):
        self.folder, self.x, self.outputs = folder, x, {}

    def add(self, name, qmodel, whole=False):
        """Its weights file and its outputs, and with `whole` its model file too."""
        qmodel.save_weights(self.folder / f"{name}.weights.h5")
        if whole:
            qmodel.save(self.folder / f"{name}.keras")
        self.outputs[name] = qmodel(self.x)

    def add_a_step_later(self, name, qmodel, y):
        qmodel.train_on_batch(self.x, y)
        self.outputs[f"{name}_a_step_later"] = qmodel(self.x)

    def add_after_coasting(self, name, qmodel):
        coast(qmodel)
        self.outputs[f"{name}_after_coasting"] = qmodel(self.x)


def coast(qmodel):
    """A step without gradients. It depends on the optimizer's state alone, and not on how a release trains."""
    variables = qmodel.trainable_variables
    qmodel.optimizer.apply([keras.ops.zeros(variable.shape) for variable in variables], variables)


@contextlib.contextmanager
def samples_in(folder, x):
    keras.utils.set_random_seed(0)
    folder.mkdir()
    samples = Samples(folder, x)
    yield samples
    np.savez(folder / "outputs", **samples.outputs)
