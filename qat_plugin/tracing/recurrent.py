"""The state that a stateful recurrent layer carries from batch to batch."""

from typing import Any

import keras
from keras import tree

from qat_plugin.tracing.keras_private import mask_on


def states_of(layer: Any) -> list[keras.Variable]:
    """Keras does not count these among the layer's variables."""
    return [state for state in tree.flatten(getattr(layer, "states", None)) if isinstance(state, keras.Variable)]


def make_stateless(rnn: Any, *, keeps_mask: bool) -> None:
    """Changes `rnn`, which must be a copy. It then returns its states, and is to be given the first ones.

    Keras passes no mask to a call with more than one tensor. With `keeps_mask`, the layer reads it from the sequence.
    """

    def call(sequences: Any, initial_state: Any = None, mask: Any = None, training: bool = False) -> Any:
        mask = mask_on(sequences) if mask is None else mask
        return type(rnn).call(rnn, sequences, initial_state=initial_state, mask=mask, training=training)

    vars(rnn).update(stateful=False, return_state=True)
    if keeps_mask:
        vars(rnn)["call"] = call


def gets_mask(rnn: Any, tensor_count: int) -> bool:
    return tensor_count == 1 or "call" in vars(rnn)
