"""Whether a compiler will fuse the ops that are being traced."""

from typing import Any

import keras


def is_traced_for_xla() -> bool:
    """Whether TensorFlow hands the present trace to XLA."""
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return tf.__internal__.get_enclosing_xla_context() is not None


def ops_are_fused() -> bool:
    """Then a step costs what its passes over memory cost. Otherwise each op is a kernel, and makes a tensor."""
    return keras.backend.backend() == "jax" or is_traced_for_xla()


def computed_once(tensors: Any) -> Any:
    """The same nest of tensors, which take no gradient. XLA finishes all of them before it reads any.

    Otherwise it repeats a cheap computation in each kernel that reads the result, and copies each variable that such
    a kernel might read after its update.
    """
    if not ops_are_fused():
        return tensors
    leaves = keras.tree.flatten(tensors)
    given = [leaf for leaf in leaves if leaf is not None]
    if keras.backend.backend() == "jax":
        import jax

        finished = iter(jax.lax.optimization_barrier(jax.lax.stop_gradient(given)))
    else:
        from tensorflow.compiler.tf2xla.python import xla

        # TensorFlow raises if a gradient reaches the barrier, as one does from a persistent tape around the function.
        finished = map(keras.ops.stop_gradient, xla.optimization_barrier(*given))
    return keras.tree.pack_sequence_as(tensors, [None if leaf is None else next(finished) for leaf in leaves])
