"""KerasHub's tasks: models that come compiled, and whose `fit` and `predict` take raw text or images."""

from collections.abc import Callable
from typing import Any

import keras

from qat_plugin.frontend.registry import is_from


def is_task(model: Any) -> bool:
    return any(is_from("keras_hub", cls) and cls.__name__ == "Task" for cls in type(model).__mro__)


def preprocessing_of(model: Any) -> Callable[..., Any] | None:
    """From raw inputs and labels to the model's."""
    return model.preprocess_samples if is_task(model) and model.preprocessor is not None else None


def gives_logits(model: Any) -> bool:
    over_classes = keras.losses.SparseCategoricalCrossentropy, keras.losses.CategoricalCrossentropy
    if not (is_task(model) and len(model.outputs) == 1 and isinstance(getattr(model, "loss", None), over_classes)):
        return False
    config = model.loss.get_config()
    return config["from_logits"] and config.get("axis", -1) == -1


def compile_like(model: keras.Model, source: keras.Model) -> None:
    """With the same losses, and with new metrics and a new optimizer. A task's own `compile` has other arguments."""

    def fresh(value: Any) -> Any:
        has_state = isinstance(value, keras.Optimizer | keras.Metric)
        return type(value).from_config(value.get_config()) if has_state else value

    if source.compiled:
        keras.Model.compile(model, **keras.tree.map_structure(fresh, source._compile_config.config))
