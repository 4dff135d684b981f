"""Let the replicas of a tf.distribute strategy see each other's values."""

import contextvars
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

import keras

P = ParamSpec("P")
T = TypeVar("T")


def replica_count() -> int:
    """The number of replicas of the current strategy."""
    if keras.backend.backend() != "tensorflow":
        return 1
    import tensorflow as tf

    return tf.distribute.get_strategy().num_replicas_in_sync


def from_all_replicas(vector: Any) -> Any:
    """A matrix with each replica's `vector` as a row, the same on all of them."""
    if replica_count() == 1:
        return vector[None]
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    if context is None:
        return vector[None]
    # A sum is the one collective that every strategy and device has.
    own_row = tf.equal(tf.range(replica_count()), tf.cast(context.replica_id_in_sync_group, tf.int32))
    return context.all_reduce("SUM", tf.where(own_row[:, None], vector, 0.0))


def mean_of_replicas(values: Any) -> Any:
    if replica_count() == 1:
        return values
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    return values if context is None else context.all_reduce("SUM", tf.convert_to_tensor(values)) / replica_count()


def outside_any_strategy(function: Callable[P, T]) -> Callable[P, T]:
    """Run the function in another thread, where no strategy's scope applies, so its variables are not distributed."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            if tf.distribute.has_strategy():
                with ThreadPoolExecutor(1) as thread:
                    return thread.submit(contextvars.copy_context().run, lambda: function(*args, **kwargs)).result()
        return function(*args, **kwargs)

    return wrapped
