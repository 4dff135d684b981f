"""What reading Keras 2 models needs of that package's private parts."""

from collections.abc import Callable
from typing import Any


def network_config(layer: Any, entry_of: Callable[[Any], Any]) -> dict[str, Any] | None:
    """The config of a Functional model, with `entry_of` serializing each layer. None for any other layer."""
    from tf_keras.src.engine.functional import Functional, get_network_config

    return get_network_config(layer, serialize_layer_fn=entry_of) if isinstance(layer, Functional) else None


def as_json_type(value: Any) -> Any:
    from tf_keras.src.saving.legacy.saved_model.json_utils import get_json_type

    return get_json_type(value)


def own_weights(layer: Any) -> list[Any]:
    """The layer's weights, without those of the layers inside it."""
    return layer._trainable_weights + layer._non_trainable_weights
