"""Adapt an optimizer to the variables that train unlike those of a float model.

The gain of a learned scale is a logarithm, whose size says nothing. A kernel of few bits changes only by whole levels.
A batch norm before a quantizer of few bits decides where each channel lies on that quantizer's levels.
The optimizer keeps its class, config and variables, so it is saved, copied and pickled as before.
"""

import functools
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.batch_norm import ScheduledBatchNorm
from qat_plugin.layers.lookup import layers_of
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.numerics.kernel_training import NORM_SPREAD, rate_for_kernel, rate_for_levels
from qat_plugin.numerics.qtype import QType
from qat_plugin.tracing.keras_private import peak_rate, spare_from_weight_decay, update_one_by_one, variable_key
from qat_plugin.tracing.state import outside_any_trace

# These step in proportion to a variable's size, and a gain starts at zero.
_PROPORTIONAL = keras.optimizers.Lamb, keras.optimizers.Adafactor
# These take steps of about their rate, whatever the gradient's size. With any other, a higher rate could diverge.
_NORMALIZED = tuple(getattr(keras.optimizers, name) for name in ("Adam", "Adamax", "Nadam", "RMSprop", "Lion"))
# Keras 3.12 has none.
_MULTI: Any = getattr(keras.optimizers, "MultiOptimizer", ())
# Ftrl has its decay inside its step.
_FTRL_PENALTIES = "l1_regularization_strength", "l2_regularization_strength", "l2_shrinkage_regularization_strength"


def adapt_optimizer(model: keras.Model) -> None:
    """From now on no decay reaches the gains, and those variables move at a useful rate. A repeat does nothing."""
    layers = [layer for layer in layers_of(model, ActivationQuantizer | QuantizedLayer) if layer.gain is not None]
    layers += [norm for norm in layers_of(model, ScheduledBatchNorm) if norm.rounded_to]
    # A model with a training step of its own may have several.
    optimizers = [value for value in vars(model).values() if isinstance(value, keras.Optimizer)]
    changes = [_adapt(optimizer, layers) for optimizer in optimizers if layers]
    if any(changes) and model.train_function is not None:
        model.make_train_function(force=True)


def _adapt(optimizer: keras.Optimizer, layers: Sequence[Any]) -> bool:
    """Whether that changed anything."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return _adapt(optimizer.inner_optimizer, layers)
    if isinstance(optimizer, _MULTI):
        if not optimizer.built:
            vars(optimizer)["build"] = functools.partial(_build_and_adapt, optimizer, optimizer.build, layers)
        changes = [_adapt(inner, layers) for inner in optimizer.optimizers]
        return any(changes)
    if not isinstance(optimizer.update_step, _UpdateStep):
        vars(optimizer)["update_step"] = _UpdateStep(optimizer)
    return optimizer.update_step.add(layers)


def _build_and_adapt(optimizer: keras.Optimizer, build: Any, layers: Sequence[Any], variables: Any) -> None:
    """A MultiOptimizer whose map is a function knows its optimizers only once it is built."""
    build(variables)
    _adapt(optimizer, layers)


class _UpdateStep:
    """Stands in for one optimizer's `update_step`, for all models that the optimizer trains."""

    def __init__(self, optimizer: keras.Optimizer) -> None:
        self._optimizer = optimizer
        self._update = optimizer.update_step
        self._gains: dict[object, keras.Variable] = {}
        self._kernel_qtypes: dict[object, QType] = {}
        self._norm_qtypes: dict[object, QType] = {}
        # Gains whose gradient is always zero.
        self._still: set[object] = set()
        # A MultiOptimizer may be built while the training step is traced.
        with outside_any_trace():
            self._peak_rate = peak_rate(optimizer)

    def add(self, layers: Sequence[Any]) -> bool:
        """Whether that changes the training step."""
        known = len(self._gains), set(self._still)
        key_of = functools.partial(variable_key, self._optimizer)
        for layer in layers:
            if isinstance(layer, ScheduledBatchNorm) and layer.rounded_to:
                variables = [variable for variable in (layer.gamma, layer.beta) if variable is not None]
                self._norm_qtypes |= dict.fromkeys(map(key_of, variables), layer.rounded_to)
            else:
                self._gains[key_of(layer.gain)] = layer.gain
                is_still = isinstance(layer, QuantizedLayer) and layer.gain_stands_still()
                (self._still.add if is_still else self._still.discard)(key_of(layer.gain))
            if _learns_by_levels(layer):
                self._kernel_qtypes[key_of(layer.kernel)] = layer.qtype
        if self._kernel_qtypes or self._norm_qtypes:
            update_one_by_one(self._optimizer)
        spare_from_weight_decay(self._optimizer, list(self._gains.values()))
        return (len(self._gains), self._still) != known

    def __call__(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        optimizer = self._optimizer
        if variable_key(optimizer, variable) in self._still:
            return
        update = functools.partial(self._update, gradient, variable, self._rate_of(variable, learning_rate))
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

    def _rate_of(self, variable: Any, rate: Any) -> Any:
        key = variable_key(self._optimizer, variable)
        if key in self._norm_qtypes and isinstance(self._optimizer, _NORMALIZED):
            return rate_for_levels(ops.cast(rate, "float32"), self._peak_rate, NORM_SPREAD, self._norm_qtypes[key])
        qtype = self._kernel_qtypes.get(key)
        if qtype is None or not isinstance(self._optimizer, _PROPORTIONAL + _NORMALIZED):
            return rate
        rate = ops.cast(rate, "float32")
        if isinstance(self._optimizer, _PROPORTIONAL):
            return rate_for_levels(rate, self._peak_rate, 1.0, qtype)
        return rate_for_kernel(rate, self._peak_rate, ops.reshape(ops.cast(variable, "float32"), (-1,)), qtype)


def _learns_by_levels(layer: Any) -> bool:
    """A kernel in blocks also learns through the gains of its many scales, at any rate."""
    return isinstance(layer, QuantizedLayer) and layer.qtype.has_few_bits and not layer.block_size
