"""Teach a quantized model to give its float model's outputs."""

import inspect
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import keras
from keras import ops, tree

from qat_plugin.errors import QATError
from qat_plugin.tracing.keras_private import added_losses, has_compiled_metrics, model_without_sync
from qat_plugin.tracing.modes import model_mode
from qat_plugin.training.announced_step import Change, announce, withdraw
from qat_plugin.training.output_distances import distances_for

# The inputs of the training step that is being traced. Each replica has its own.
_INPUTS: ContextVar[Any] = ContextVar("inputs", default=None)


class Distillation(keras.callbacks.Callback):
    """Adds `weight` times the distance from `teacher`'s outputs to the training loss. `teacher` is not changed.

    Class scores are compared by their KL divergence at `temperature`, and other outputs by their squared error.
    `loss(teacher_output, output)` replaces both. Without labels, compile with no loss and fit on the inputs alone.
    """

    def __init__(
        self,
        teacher: keras.Model,
        *,
        weight: float = 1.0,
        temperature: float = 4.0,
        loss: str | Callable[[Any, Any], Any] | None = None,
    ) -> None:
        super().__init__()
        if not (isinstance(teacher, keras.Model) and teacher.built):
            raise QATError(
                f"The teacher must be a built Keras 3 model, but is {teacher!r}. Pass the float model that you "
                "gave to quantize(); open a file, of Keras 2 too, with qat_plugin.load_model(path)."
            )
        for name, value in (("weight", weight), ("temperature", temperature)):
            if not (isinstance(value, int | float) and 0 < value < math.inf):
                raise QATError(f"{name} must be a positive number, but is {value!r}.")
        self.teacher = teacher
        self.weight = weight
        self.temperature = temperature
        self._loss = None if loss is None else keras.losses.get(loss)
        self._change: Change | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        if set(map(id, self.teacher.weights)).intersection(map(id, model.trainable_weights)):
            raise QATError("The teacher shares weights with the model in training. Pass the float model instead.")
        self._distances = distances_for(model, self.temperature, self._loss)
        self._own_loss = model.compute_loss
        self._own_step = model.train_step
        self._was_added = False
        # A new owner for each run, so that a step that was traced before an interruption is not used again.
        self._change = Change([model], object(), {"compute_loss": self._compute_loss, "train_step": self._train_step})

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        assert self._change
        announce(model_without_sync(self), self._change)

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._change:
            announce(model_without_sync(self), self._change, "test")

    def on_train_end(self, logs: Any = None) -> None:
        withdraw(self.model)

    def _train_step(self, *args: Any) -> Any:
        """A step of the user's own may leave out the inputs when it asks for the loss, or not ask at all."""
        token = _INPUTS.set(keras.utils.unpack_x_y_sample_weight(args[-1])[0])
        try:
            result = self._own_step(*args)
        finally:
            _INPUTS.reset(token)
        if not self._was_added:
            raise QATError(
                f"{type(model_without_sync(self)).__name__}.train_step does not call self.compute_loss, to which "
                "Distillation adds its term. Take the loss from there, or add the teacher's term in the step."
            )
        return result

    def _compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Any:
        model = model_without_sync(self)
        self._was_added = True
        if y is None and has_compiled_metrics(model):
            raise QATError(
                "The data has no labels, which the metrics need. Compile a fresh model without metrics, or a KerasHub "
                "task with metrics=None or weighted_metrics=None."
            )
        has_stock_loss = type(model).compute_loss is keras.Model.compute_loss
        if has_stock_loss and (y is None or model.loss is None):
            total = added_losses(model)
        else:
            accepted = inspect.signature(self._own_loss).parameters
            given = {"x": x, "y": y, "y_pred": y_pred, "sample_weight": sample_weight}
            total = self._own_loss(**given, **({"training": training} if "training" in accepted else {}))
            if not training:
                return total  # So that `val_loss` compares with that of other runs.
        if (x := _INPUTS.get() if x is None else x) is None:
            return total
        with model_mode(False, is_another_model=True):
            taught = tree.flatten(self.teacher(x, training=False))
        outputs = tree.flatten(y_pred)
        shapes = [[tuple(tensor.shape[1:]) for tensor in tensors] for tensors in (taught, outputs)]
        if shapes[0] != shapes[1]:
            raise QATError(
                f"The teacher's outputs have the shapes {shapes[0]}, and the model's {shapes[1]}. "
                "Pass a teacher with the same outputs."
            )
        for distance, wanted, output in zip(self._distances, taught, outputs, strict=True):
            if keras.backend.is_float_dtype(output.dtype):
                total += self.weight * distance(ops.stop_gradient(wanted), output)
        return total
