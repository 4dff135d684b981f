"""Make an optimizer treat the gain of a learned scale as what it is: a logarithm, whose size says nothing.

The optimizer keeps its class, config and variables, so it is saved, copied and pickled as before.
"""

import functools
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.lookup import layers_of
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.tracing.keras_private import spare_from_weight_decay, variable_key

# These step in proportion to a variable's size, and a gain starts at zero.
_PROPORTIONAL = keras.optimizers.Lamb, keras.optimizers.Adafactor
# Keras 3.12 has none.
_MULTI: Any = getattr(keras.optimizers, "MultiOptimizer", ())
# Ftrl has its decay inside its step.
_FTRL_PENALTIES = "l1_regularization_strength", "l2_regularization_strength", "l2_shrinkage_regularization_strength"


def adapt_optimizer(model: keras.Model) -> None:
    """From now on no decay reaches the model's gains, and they move at the optimizer's rate. A repeat does nothing."""
    gains = [layer.gain for layer in layers_of(model, ActivationQuantizer | QuantizedLayer) if layer.gain is not None]
    # A model with a training step of its own may have several.
    optimizers = [value for value in vars(model).values() if isinstance(value, keras.Optimizer)]
    changes = [_adapt(optimizer, gains) for optimizer in optimizers if gains]
    if any(changes) and model.train_function is not None:
        model.make_train_function(force=True)


def _adapt(optimizer: keras.Optimizer, gains: Sequence[keras.Variable]) -> bool:
    """Whether that changed anything."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return _adapt(optimizer.inner_optimizer, gains)
    if isinstance(optimizer, _MULTI):
        if not optimizer.built:
            vars(optimizer)["build"] = functools.partial(_build_and_adapt, optimizer, optimizer.build, gains)
        changes = [_adapt(inner, gains) for inner in optimizer.optimizers]
        return any(changes)
    if not isinstance(optimizer.update_step, _UpdateStep):
        vars(optimizer)["update_step"] = _UpdateStep(optimizer)
    return optimizer.update_step.add(gains)


def _build_and_adapt(optimizer: keras.Optimizer, build: Any, gains: Sequence[keras.Variable], variables: Any) -> None:
    """A MultiOptimizer whose map is a function knows its optimizers only once it is built."""
    build(variables)
    _adapt(optimizer, gains)


class _UpdateStep:
    """Stands in for one optimizer's `update_step`, and knows the gains of all models that the optimizer trains."""

    def __init__(self, optimizer: keras.Optimizer) -> None:
        self._optimizer = optimizer
        self._update = optimizer.update_step
        self._gains: dict[object, keras.Variable] = {}

    def add(self, gains: Sequence[keras.Variable]) -> bool:
        """Whether any of them is new."""
        known = len(self._gains)
        self._gains |= {variable_key(self._optimizer, gain): gain for gain in gains}
        spare_from_weight_decay(self._optimizer, list(self._gains.values()))
        return len(self._gains) > known

    def __call__(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        optimizer = self._optimizer
        update = functools.partial(self._update, gradient, variable, learning_rate)
        is_gain = variable_key(optimizer, variable) in self._gains
        if is_gain and isinstance(optimizer, _PROPORTIONAL):
            ones = ops.ones(variable.shape, "float32")
            optimizer.assign_add(variable, ones)
            update()
            optimizer.assign_sub(variable, ones)
        elif is_gain and isinstance(optimizer, keras.optimizers.Ftrl):
            penalties = {name: getattr(optimizer, name) for name in _FTRL_PENALTIES}
            vars(optimizer).update(dict.fromkeys(penalties, 0.0))
            try:
                update()
            finally:
                vars(optimizer).update(penalties)
        else:
            update()
