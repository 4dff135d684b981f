"""Recover the sizes that TensorFlow's shape inference loses at a reshape.

It leaves the -1 of a reshape unknown whenever the batch size is, and all later shapes inherit that.
"""

import contextlib
from typing import Any

from qat_plugin.tracing.glue.fragments import Fragment

# A size that is the same for both of these batches does not depend on the batch.
BATCH_SIZES = 720, 5040


def graph_that_keeps_sizes() -> Any:
    import tensorflow as tf

    class Graph(tf.__internal__.FuncGraph):
        def _create_op_internal(self, *args: Any, **kwargs: Any) -> Any:
            op = super()._create_op_internal(*args, **kwargs)
            if op.type == "Reshape" and _has_only_a_free_batch(op.inputs[0]):
                _recover_sizes(op.outputs[0])
            return op

    return Graph("block")


def _has_only_a_free_batch(tensor: Any) -> bool:
    return bool(tensor.shape.rank) and tensor.shape[1:].is_fully_defined()


def _recover_sizes(result: Any) -> None:
    import tensorflow as tf

    if not result.shape.rank or result.shape.as_list().count(None) < 2:
        return
    captured = {inner.ref() for _, inner in result.graph.captures}

    def is_source(tensor: Any) -> bool:
        is_an_input = tensor.op.type == "Placeholder" and tensor.ref() not in captured
        return is_an_input or tensor.op.type == "ReadVariableOp" or tensor.dtype == tf.resource

    with contextlib.suppress(ValueError, TypeError), tf.init_scope():
        fragment, sources = Fragment.computing([result], is_source)
        # Two inputs need not have batches of one size.
        free = [x for x in sources if not x.shape.is_fully_defined()]
        if len(free) == 1 and _has_only_a_free_batch(free[0]):
            shapes = []
            for size in BATCH_SIZES:
                specs = [tf.TensorSpec([own or size for own in x.shape], x.dtype) for x in sources]
                shapes.append(fragment.shape_for(specs))
            result.set_shape([a if a == b else None for a, b in zip(*shapes, strict=True)])
