"""The metric that a run's choices go by."""

from typing import Any

import keras
import numpy as np

from qat_plugin.cli.training.fitting import accuracy_and_loss
from qat_plugin.cli.training.settings import RunSettings
from qat_plugin.errors import QATError
from qat_plugin.frontend.internals import is_better_when_lower

_OF_EVERY_RUN = "accuracy", "loss"


def check_metric(settings: RunSettings) -> None:
    if settings.metric not in _OF_EVERY_RUN:
        _keras_metric(settings.metric)
    if settings.metric == "accuracy" and (settings.max_drop or 0) >= 1:
        raise QATError(f"Accuracy runs from 0 to 1, so for {settings.max_drop:g}%, pass a hundredth of that max_drop.")


def _keras_metric(name: str) -> keras.Metric:
    try:
        metric = keras.metrics.get(name)
    except (ValueError, TypeError) as error:
        raise QATError(
            f"Unknown metric {name!r}. Give accuracy, loss, or a class of keras.metrics that needs no arguments."
        ) from error
    return metric if isinstance(metric, keras.Metric) else keras.metrics.MeanMetricWrapper(metric)


class Judge:
    """Its scores are higher for the better model, so those of a loss are negative."""

    def __init__(self, name: str, validation: Any, logits: bool) -> None:
        self._name, self._validation, self._logits = name, validation, logits

    def __call__(self, model: keras.Model) -> float:
        metric = self._metric(model)
        for x, y in self._validation:
            scores = model.predict_on_batch(x).astype(np.float32)
            if self._logits and self._name not in _OF_EVERY_RUN:
                scores = keras.ops.softmax(scores) if scores.shape[-1] > 1 else keras.ops.sigmoid(scores)
            try:
                metric.update_state(keras.ops.reshape(y, (-1, 1)), scores)
            except Exception as error:  # Each back end has its own.
                raise self._misfit() from error
        if np.ndim(result := metric.result()):
            raise self._misfit()
        return float(-result if self._name == "loss" or is_better_when_lower(metric) else result)

    def of_stage(self, figures: dict[str, float], model: keras.Model) -> float:
        """Spares the pass where the run has recorded the figure."""
        if self._name not in _OF_EVERY_RUN:
            return self(model)
        return -figures["loss"] if self._name == "loss" else figures["accuracy"]

    def _metric(self, model: keras.Model) -> keras.Metric:
        if self._name not in _OF_EVERY_RUN:
            return _keras_metric(self._name)
        accuracy, loss = accuracy_and_loss(model, self._logits)
        return accuracy if self._name == "accuracy" else keras.metrics.MeanMetricWrapper(loss.call)

    def _misfit(self) -> QATError:
        return QATError(
            f"The metric {self._name} gives no single number for class numbers and this model's scores. Choose one "
            "such as SparseTopKCategoricalAccuracy or, for a model with one score, AUC."
        )
