"""The metric that a run's choices go by."""

from typing import Any

import keras
import numpy as np
from keras import metrics, ops

from qat_plugin.cli.training.settings import METRICS


class Judge:
    """Its scores are higher for the better model, so those of the loss are negative."""

    def __init__(self, name: str, validation: Any, logits: bool) -> None:
        self._name = name
        self._validation = validation
        self._logits = logits

    def __call__(self, model: keras.Model) -> float:
        kind, arguments = METRICS[self._name]
        metric = getattr(metrics, kind)(**arguments)
        for x, y in self._validation:
            scores = model.predict_on_batch(x).astype(np.float32)
            if scores.shape[-1] == 1:
                scores = np.hstack([0 * scores if self._logits else 1 - scores, scores])
            labels = ops.one_hot(ops.reshape(ops.cast(y, "int32"), (-1,)), scores.shape[-1])
            metric.update_state(labels, ops.softmax(scores) if self._logits else scores)
        return float(metric.result()) * (-1 if self._name == "loss" else 1)

    def of_stage(self, figures: dict[str, float], model: keras.Model) -> float:
        """Reuses the accuracy in `figures`. Their loss includes the regularizers, so it is measured again."""
        return figures["accuracy"] if self._name == "accuracy" else self(model)
