"""Fine-tune a classifier so that it can stop after any epoch, and go on as if it had not."""

import math
import sys
from typing import Any

import keras
import numpy as np

from qat_plugin import callbacks
from qat_plugin.cli.training.folder import RunFolder
from qat_plugin.cli.training.settings import RunSettings
from qat_plugin.errors import QATError


def verbosity() -> int:
    """Keras's bar would fill a log file with a line a step."""
    return 1 if sys.stdout.isatty() else 2


def gives_logits(model: keras.Model, data: Any) -> bool:
    """Its outputs tell, whatever layer makes them."""
    scores = np.concatenate([model.predict_on_batch(x) for x, _ in data.take(4)]).astype(np.float32)
    return bool(scores.min() < 0 or scores.max() > 1)


def compile_classifier(model: keras.Model, optimizer: Any, logits: bool) -> None:
    if model.outputs[0].shape[-1] > 1:
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=logits), metrics=["accuracy"])
    else:
        # Keras refuses a threshold of zero.
        accuracy = keras.metrics.BinaryAccuracy("accuracy", threshold=1e-30 if logits else 0.5)
        model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=logits), metrics=[accuracy])


def score(model: keras.Model, data: Any) -> dict[str, float]:
    return _finite(model.evaluate(data, verbose=verbosity(), return_dict=True), "Check the model and --preprocessing.")


def _finite(logs: dict[str, Any], remedy: str) -> dict[str, float]:
    figures = {name: float(value) for name, value in logs.items()}
    if not all(map(math.isfinite, figures.values())):
        raise QATError(f"The loss is NaN or infinite. {remedy}")
    return figures


class _Resumable(keras.callbacks.Callback):
    def __init__(self, folder: RunFolder, seed: int) -> None:
        super().__init__()
        self.folder, self.seed = folder, seed

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # Keras saves no random state, so dropout's is set from the epoch's number.
        random = np.random.default_rng([self.seed, epoch, 1])
        for variable in self.model.variables:
            if variable.name == "seed_generator_state":
                variable.assign([random.integers(2**31), 0])

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        figures = _finite(logs, "Start another run with a lower --learning-rate.")
        self.folder.record_with(self.model, epochs=[*self.folder.metrics["epochs"], {"epoch": epoch + 1, **figures}])


def fine_tune(
    qmodel: keras.Model,
    teacher: keras.Model | None,
    train: Any,
    steps: int,
    validation: Any,
    settings: RunSettings,
    folder: RunFolder,
) -> None:
    """`train` holds the batches of the epochs that are left."""
    helpers: list[keras.callbacks.Callback] = [callbacks.QuantizationSchedule()]
    if teacher is not None:
        helpers.append(callbacks.Distillation(teacher))
    if isinstance(qmodel.optimizer, keras.optimizers.LossScaleOptimizer):
        helpers.append(callbacks.LossScaleMonitor())
    qmodel.fit(
        train,
        validation_data=validation,
        initial_epoch=folder.epochs_done,
        epochs=settings.epochs,
        steps_per_epoch=steps,
        callbacks=[*helpers, _Resumable(folder, settings.seed)],
        shuffle=False,
        verbose=verbosity(),
    )
