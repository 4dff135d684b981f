"""Feed a Python value to a traced TensorFlow function anew at each of its calls."""

from collections.abc import Callable, Hashable
from typing import Any


def at_each_call(value: Callable[[], Any], key: Hashable) -> Any:
    """A tensor for what `value` gives when the function is called. Its shape and dtype must stay.

    It becomes an argument of the function. A variable would not do: a branch needs it on the host, and XLA on the GPU.
    """
    import tensorflow as tf

    if tf.executing_eagerly():
        return value()
    with tf.init_scope():
        spec = tf.TensorSpec.from_tensor(tf.convert_to_tensor(value()))
    graph = tf.compat.v1.get_default_graph()
    # A branch or a loop cannot be fed itself, but it can read a tensor of the function around it.
    while graph.is_control_flow_graph:
        graph = graph.outer_graph
    with graph.as_default():
        return graph.capture_call_time_value(lambda: tf.convert_to_tensor(value()), spec, key)
