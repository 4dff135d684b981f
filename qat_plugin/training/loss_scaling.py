"""Loss scaling that holds across replicas and across saving."""

import math
from typing import Any

import keras
from keras import ops

from qat_plugin.errors import QATError, warn
from qat_plugin.models.functional import Functional
from qat_plugin.numerics.compiling import computed_once, ops_are_fused
from qat_plugin.tracing.keras_private import applied_steps
from qat_plugin.tracing.rebuilding import computes_in_float16
from qat_plugin.tracing.replicas import from_all_replicas, replica_count
from qat_plugin.versioning import serializable

_SMALL_GRADIENT = 2**16


@serializable
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Keras's, except that all replicas skip a step when any one of them overflows, and it takes fewer kernels."""

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        super().apply(_scalars_from_one_vector(grads) if ops_are_fused() else grads, trainable_variables)

    def check_finite(self, grads: Any) -> Any:
        # Most gradients are small, and checking each would take a kernel or two.
        small = [ops.reshape(each, (-1,)) for each in grads if _size(each) <= _SMALL_GRADIENT]
        checked = [each for each in grads if _size(each) > _SMALL_GRADIENT]
        checked += [ops.concatenate(small)] if small else []
        finite = ops.cast(super().check_finite(checked), "float32")
        return ops.min(from_all_replicas(finite[None])) > 0


def _size(gradient: Any) -> float:
    """Infinite for a gradient that is missing or sparse, or whose shape is not known."""
    if gradient is None or hasattr(gradient, "dense_shape") or getattr(gradient.shape, "rank", 0) is None:
        return math.inf
    return math.prod(math.inf if size is None else size for size in gradient.shape)


def _scalars_from_one_vector(gradients: Any) -> list[Any]:
    """XLA then updates all learned scales in a few kernels, where each would have its own."""
    gradients = list(gradients)
    places = [place for place, each in enumerate(gradients) if _size(each) == 1 and not len(each.shape)]
    if places:
        vector = computed_once(ops.stack([gradients[place] for place in places]))
        for place, value in zip(places, ops.unstack(vector), strict=True):
            gradients[place] = ops.cast(value, gradients[place].dtype)
    return gradients


@serializable
class Float16Model(Functional):
    """A Functional model whose `compile` always adds loss scaling.

    Keras goes by the model's own dtype policy, which a saved file does not record.
    """

    def compile(self, optimizer: Any = "rmsprop", *args: Any, auto_scale_loss: bool = True, **kwargs: Any) -> None:
        optimizer = keras.optimizers.get(optimizer)
        if auto_scale_loss and optimizer and not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            optimizer = LossScaleOptimizer(optimizer)
        super().compile(optimizer, *args, auto_scale_loss=False, **kwargs)
        if optimizer:
            check_loss_scaling(self)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer:
            self.optimizer.build(self.trainable_variables)


# An .h5 file has the model's class under its bare name.
keras.saving.get_custom_objects().setdefault(Float16Model.__name__, Float16Model)


def check_loss_scaling(model: keras.Model) -> None:
    optimizer = model.optimizer
    problem = None
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        if computes_in_float16(model) and not optimizer.loss_scale_factor:
            problem = "This model computes in float16 without loss scaling, so small gradients vanish."
    elif not isinstance(optimizer, LossScaleOptimizer) and replica_count() > 1:
        problem = "Keras's LossScaleOptimizer misses an overflow on any replica but the first."
    if problem:
        warn(f"{problem} Compile with qat_plugin.LossScaleOptimizer(optimizer).")


class LossScaleMonitor(keras.callbacks.Callback):
    """Adds `loss_scale` and the epoch's `skipped_steps` to the logs, and raises if the scale falls below `floor`."""

    def __init__(self, floor: float = 2**-4) -> None:
        super().__init__()
        self.floor = floor

    def on_train_begin(self, logs: Any = None) -> None:
        self._optimizer = self.model.optimizer
        if not isinstance(self._optimizer, keras.optimizers.LossScaleOptimizer):
            raise QATError(
                "LossScaleMonitor found no loss scaling to watch. Compile with "
                "qat_plugin.LossScaleOptimizer(optimizer), or leave the callback out."
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._skipped = 0
        self._scale, self._clean_steps, self._applied = self._state()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        scale, clean_steps, applied = self._state()
        # Each skip halves the scale; a doubling in between shows in the count of applied steps.
        doublings = (self._clean_steps + applied - self._applied) // self._optimizer.dynamic_growth_steps
        if scale:
            net_halvings = round(math.log2(self._scale / scale))
            self._skipped += max(net_halvings + doublings, 0)
        else:
            self._skipped += 1
        self._scale = scale
        self._clean_steps = clean_steps
        self._applied = applied
        if scale < self.floor:
            raise QATError(
                f"The loss scale collapsed to {scale:g}: gradients keep being NaN or infinite, so steps are being "
                "skipped and the weights are those of the last good one. Look for NaN in the data or the labels, "
                "lower the learning rate, or use mixed_bfloat16."
            )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs.update(loss_scale=self._scale, skipped_steps=self._skipped)

    def _state(self) -> tuple[float, int, int]:
        optimizer = self.model.optimizer
        if not optimizer.built:
            return optimizer.initial_scale, 0, 0
        applied = applied_steps(optimizer.inner_optimizer)
        return float(optimizer.dynamic_scale.numpy()), int(optimizer.step_counter.numpy()), applied
