"""KerasHub's tasks: models that come compiled, and whose `fit` and `predict` take raw text or images."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras

from qat_plugin.tracing.handlers import own_class
from qat_plugin.tracing.keras_private import compile_arguments
from qat_plugin.tracing.registry import is_from


def is_task(model: Any) -> bool:
    return any(is_from("keras_hub", cls) and cls.__name__ == "Task" for cls in type(model).__mro__)


def preprocessing_of(model: Any) -> Callable[..., Any] | None:
    """From raw inputs and labels to the model's."""
    return model.preprocess_samples if is_task(model) and model.preprocessor is not None else None


def gives_logits(model: Any) -> bool:
    over_classes = keras.losses.SparseCategoricalCrossentropy, keras.losses.CategoricalCrossentropy
    has_class_loss = isinstance(getattr(model, "loss", None), over_classes)
    if not (has_class_loss and is_task(model) and len(model.outputs) == 1):
        return False
    config = model.loss.get_config()
    return config["from_logits"] and config.get("axis", -1) == -1


def compile_like(model: keras.Model, source: keras.Model) -> None:
    """With the same losses, and with new metrics and a new optimizer. A task's own `compile` has other arguments."""

    def fresh(value: Any) -> Any:
        has_state = isinstance(value, keras.Optimizer | keras.Metric)
        return type(value).from_config(value.get_config()) if has_state else value

    if source.compiled:
        keras.Model.compile(model, **keras.tree.map_structure(fresh, compile_arguments(source)))


def add_forgotten_flags(config: Any, models: Sequence[keras.Layer]) -> None:
    """Add the boolean arguments that KerasHub's `models` omit from their configs, wherever those are in `config`.

    Its Llama omits that its head is tied, and then cannot load.
    """
    if isinstance(config, dict):
        for inner in config.values():
            add_forgotten_flags(inner, models)
        for model in (each for each in models if is_from("keras_hub", own_class(type(each)))):
            if config.get("class_name") == type(model).__name__ and config["config"].get("name") == model.name:
                arguments = inspect.signature(own_class(type(model)).__init__).parameters  # type: ignore[misc]
                flags = {name: getattr(model, name, None) for name in arguments}
                flags = {name: x for name, x in flags.items() if isinstance(x, bool)}
                config["config"] = flags | config["config"]
