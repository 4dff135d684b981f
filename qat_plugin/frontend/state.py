"""Read variables while a graph is being traced."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np


def read(variable: keras.Variable) -> Any:
    """The present value as a tensor. On TensorFlow, `convert_to_tensor` hands back the live variable."""
    if keras.backend.backend() != "tensorflow":
        return variable + 0.0
    import tensorflow as tf

    return tf.convert_to_tensor(variable.value)


def peek(variable: keras.Variable) -> np.ndarray | None:
    """The stored value, or None where there is none to read or Keras is only working out shapes."""
    if _works_out_shapes() or variable._value is None:
        return None
    if keras.backend.backend() != "tensorflow":
        return keras.ops.convert_to_numpy(variable._value)
    import tensorflow as tf

    with tf.init_scope():
        return np.asarray(variable._value.numpy())


def check(variable: keras.Variable, complain: Callable[[Any], None], *, at_run_time: bool) -> None:
    """Call `complain` with the variable's value while a step is traced. XLA would drop an assert op.

    On JAX, `predict` takes the values out of the variables first. `at_run_time` then checks in a host callback, which
    costs time.
    """
    if (value := peek(variable)) is not None:
        complain(value)
    elif at_run_time and keras.backend.backend() == "jax" and not _works_out_shapes():
        import jax

        jax.debug.callback(complain, variable.value)


def _works_out_shapes() -> bool:
    from keras.src.backend.common.symbolic_scope import in_symbolic_scope

    return in_symbolic_scope()
