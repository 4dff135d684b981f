"""Calls whose `training` argument the model's author fixed."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import keras

from qat_plugin.tracing.call_paths import giving_paths, outermost_path
from qat_plugin.tracing.keras_private import call_context, set_own_trainable, sublayers, takes_training
from qat_plugin.versioning import Versioned, serializable

_MODEL_TRAINS: ContextVar[bool | None] = ContextVar("model_trains", default=None)


@contextlib.contextmanager
def model_mode(training: bool | None, *, is_another_model: bool = False) -> Iterator[bool]:
    """Gives the mode of the outermost call. Ranges follow that one, also in a backbone called with `training=False`."""
    outer = None if is_another_model else _MODEL_TRAINS.get()
    token = _MODEL_TRAINS.set(bool(training) if outer is None else outer)
    try:
        yield bool(_MODEL_TRAINS.get())
    finally:
        _MODEL_TRAINS.reset(token)


@contextlib.contextmanager
def mode_of_this_call() -> Iterator[bool | None]:
    """For use inside a layer's `call`: yields the current `training` flag, and restores it afterwards.

    Otherwise Keras would pass a flag that is given to an inner layer on to all later layers.
    """
    context = call_context()
    training = context and context.get_value("training")
    try:
        yield training
    finally:
        if context:
            context.set_value("training", training)


def heeds_mode(op: Any) -> bool:
    return isinstance(op, keras.Layer) and any(map(takes_training, sublayers(op)))


class LayerWrapper(Versioned, keras.Layer):
    """A layer that stands in for `layer`, which keeps its own shapes, masks and precision."""

    # False inside a block, which makes `layer` itself when it is loaded.
    saves_layer = True

    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        trainable = kwargs.pop("trainable", layer.trainable)
        super().__init__(**{"name": layer.name, **kwargs, "dtype": "float32", "autocast": False})
        set_own_trainable(self, trainable)
        self.layer = layer
        self.supports_masking = layer.supports_masking
        self.built = True

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("training", None)
        return self.layer.compute_output_spec(*args, **kwargs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        """Our `call` takes `*args`, so Keras passes all positional arguments here as one tuple."""
        if not isinstance(inputs, tuple):
            return self.layer.compute_mask(inputs, previous_mask)
        own = previous_mask[0] if isinstance(previous_mask, tuple) and previous_mask else previous_mask
        return self.layer.compute_mask(inputs[0], own) if inputs else None

    def get_config(self) -> dict[str, Any]:
        if not self.saves_layer:
            return super().get_config()
        # Serialize twice: Keras adds a shared object's id only the second time, too late for a config nested so deep.
        keras.saving.serialize_keras_object(self.layer)
        return {**super().get_config(), "layer": keras.saving.serialize_keras_object(self.layer)}


@serializable
class FixedMode(LayerWrapper):
    """Calls `layer` in one mode whatever the model's, or with the quantizers of one of its calls, or both.

    A plain `layer(x, training=False)` in a graph would not do: Keras 3.12 overrides it, and 3.16 passes it on
    to every later layer.
    """

    def __init__(self, layer: keras.Layer, mode: bool | None, call_number: int | None = None, **kwargs: Any) -> None:
        super().__init__(layer, **kwargs)
        self.mode = mode
        self.call_number = call_number

    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        mode = training if self.mode is None else self.mode
        with mode_of_this_call(), model_mode(training), giving_paths(lambda _: outermost_path(self.call_number)):
            return self.layer(*args, training=mode, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "mode": self.mode, "call_number": self.call_number}
