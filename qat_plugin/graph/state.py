"""Read a variable from Python while a graph is being traced."""

import contextlib

import keras
import numpy as np
from keras.src.backend.common.symbolic_scope import in_symbolic_scope


def peek(variable: keras.Variable) -> np.ndarray | None:
    """The stored value, or None where there is none to read or Keras is only working out shapes.

    A check made this way raises when a step is traced. An assert op would be dropped by XLA.
    """
    if in_symbolic_scope() or variable._value is None:
        return None
    outside_the_graph = contextlib.nullcontext()
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        outside_the_graph = tf.init_scope()
    with outside_the_graph:
        return keras.ops.convert_to_numpy(variable._value)
