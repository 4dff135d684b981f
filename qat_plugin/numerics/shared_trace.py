"""Trace a small function once, however many layers call it."""

import functools
from collections.abc import Callable
from typing import Any

import keras

NOT_INLINED = {"_noinline": True}


def traced_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of many tiny ops. Traced for each layer, it would dominate the time and memory of tracing.

    Give it no constant tensor, as TensorFlow then optimizes a copy of the function for that call.
    """

    @functools.cache
    def shared() -> Callable[..., Any]:
        if keras.backend.backend() != "tensorflow":
            return function
        import tensorflow as tf

        # Inlined, each call's ops would be optimized again, which takes longer than tracing them did.
        traced = tf.function(function, autograph=False, reduce_retracing=True, experimental_attributes=NOT_INLINED)
        # A model's first layers each bring a new type or rank, and TensorFlow would blame the user for those traces.
        traced._omit_frequent_tracing_warning = True
        return traced

    return functools.wraps(function)(lambda *args, **kwargs: shared()(*args, **kwargs))
