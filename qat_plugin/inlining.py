"""Trace TensorFlow functions into the graph that calls them."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def inlined_functions() -> Iterator[None]:
    import tensorflow as tf

    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)
