"""Replay the TensorFlow calls that Keras 2 records as layers, such as `x + 3`, with `keras.ops`."""

from typing import Any

import keras
from keras import ops

from qat_plugin.errors import QATError
from qat_plugin.tracing.glue.functions import BY_FUNCTION, FreeSize, Several

OP_CLASSES = ("TFOpLambda", "SlicingOpLambda")


# Flags that the table does not take are fine while they are off.
_FLAGS = ("adjoint_a", "adjoint_b", "a_is_sparse", "b_is_sparse", "conjugate", "grad_a", "grad_b")


def call_op(entry: dict[str, Any], first: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The outputs of the operation that `entry` records."""
    function = entry["config"]["function"]
    # TensorFlow 1's resize samples other pixels than the one in the table.
    operation = None if function.startswith("compat.v1.image") else BY_FUNCTION.get(function.rpartition(".")[2])
    if operation is None:
        raise QATError(
            f"The Keras 2 model calls tf.{function} (layer {entry['name']!r}), which has no conversion to "
            "Keras 3. Replace that call by Keras layers, or cut the model before it."
        )
    kwargs = {
        key: value
        for key, value in kwargs.items()
        if key != "name" and value is not None and (key not in _FLAGS or value)
    }
    has_free_size = any(isinstance(leaf, FreeSize) for leaf in keras.tree.flatten([first, kwargs]))
    if has_free_size and operation not in map(BY_FUNCTION.get, ("getitem", "reshape", "stack")):
        raise ValueError("it computes with a size that is known only at run time.")
    result = operation(first, **kwargs)
    if ops.is_tensor(result):
        # Arithmetic on fixed sizes: later calls need plain numbers.
        result = ops.convert_to_numpy(result).tolist()
    return result if isinstance(result, Several) else [result]
