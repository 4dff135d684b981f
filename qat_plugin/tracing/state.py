"""Read variables while a graph is being traced."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import numpy as np

from qat_plugin.tracing.keras_private import infers_shapes, stored_value


def read(variable: keras.Variable) -> Any:
    """The present value as a tensor. On TensorFlow, `convert_to_tensor` hands back the live variable."""
    if keras.backend.backend() != "tensorflow":
        return variable + 0.0
    import tensorflow as tf

    return tf.convert_to_tensor(variable.value)


def peek(variable: keras.Variable) -> np.ndarray | None:
    """The stored value, or None where there is none to read or Keras is only working out shapes."""
    value = stored_value(variable)
    if infers_shapes() or value is None:
        return None
    if keras.backend.backend() != "tensorflow":
        return keras.ops.convert_to_numpy(value)
    with outside_any_trace():
        return np.asarray(value.numpy())


def is_traced_by_tensorflow() -> bool:
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return not tf.executing_eagerly()


def outside_any_trace() -> AbstractContextManager[Any]:
    """Ops run at once in it, even while TensorFlow traces a function."""
    if keras.backend.backend() != "tensorflow":
        return nullcontext()
    import tensorflow as tf

    return tf.init_scope()


def check(variable: keras.Variable, complain: Callable[[Any], None], *, at_run_time: bool) -> None:
    """Call `complain` with the variable's value while a function is traced. XLA would drop an assert op.

    On JAX, `predict` takes the values out of the variables first. `at_run_time` then checks in a host callback, which
    costs time.
    """
    if (value := peek(variable)) is not None:
        complain(value)
    elif at_run_time and keras.backend.backend() == "jax" and not infers_shapes():
        import jax

        jax.debug.callback(complain, variable.value)
