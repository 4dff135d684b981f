"""What `fit` was called with, which Keras does not tell its callbacks."""

import inspect
from contextvars import ContextVar
from dataclasses import dataclass
from types import MethodType
from typing import Any

import keras


@dataclass(frozen=True)
class FitCall:
    model: keras.Model
    callbacks: list[keras.callbacks.Callback]
    validates: bool


_RUNNING: ContextVar[FitCall | None] = ContextVar("running_fit", default=None)


def running_fit(model: keras.Model) -> FitCall | None:
    """None where that is unknown: in a custom training loop, in the user's own `fit`, and in a model around ours."""
    call = _RUNNING.get()
    return call if call and call.model is model else None


def run_recorded(fit: MethodType, /, *args: Any, **kwargs: Any) -> Any:
    """Call a model's own `fit`, so that `running_fit` knows of it."""
    # The user's own `fit` may add callbacks or validation data. KerasHub's passes them on.
    if fit.__module__.partition(".")[0] not in ("keras", "keras_hub"):
        return fit(*args, **kwargs)
    given = inspect.signature(fit).bind(*args, **kwargs).arguments | kwargs
    callbacks = given.get("callbacks") or []
    if isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = callbacks.callbacks
    validates = given.get("validation_data") is not None or bool(given.get("validation_split"))
    token = _RUNNING.set(FitCall(fit.__self__, keras.tree.flatten(callbacks), validates))
    try:
        return fit(*args, **kwargs)
    finally:
        _RUNNING.reset(token)
