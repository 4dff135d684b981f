"""Compile and score a classifier."""

import math
import sys
from typing import Any

import keras
import numpy as np

from qat_plugin.errors import QATError


def verbosity() -> int:
    """Keras's bar would fill a log file with a line a step."""
    return 1 if sys.stdout.isatty() else 2


def gives_logits(model: keras.Model, data: Any) -> bool:
    """Judged by the outputs, since any kind of layer may make them."""
    scores = np.concatenate([model.predict_on_batch(x) for x, _ in data.take(4)]).astype(np.float32)
    return bool(scores.min() < 0 or scores.max() > 1)


def compile_classifier(model: keras.Model, optimizer: Any, logits: bool) -> None:
    if model.outputs[0].shape[-1] > 1:
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=logits), metrics=["accuracy"])
    else:
        # Keras refuses a threshold of zero.
        accuracy = keras.metrics.BinaryAccuracy("accuracy", threshold=1e-30 if logits else 0.5)
        model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=logits), metrics=[accuracy])


def score(model: keras.Model, data: Any, remedy: str = "Check the model and --preprocessing.") -> dict[str, float]:
    return finite(model.evaluate(data, verbose=verbosity(), return_dict=True), remedy)


def finite(logs: dict[str, Any], remedy: str) -> dict[str, float]:
    figures = {name: float(value) for name, value in logs.items()}
    if not all(map(math.isfinite, figures.values())):
        raise QATError(f"The loss is NaN or infinite. {remedy}")
    return figures
