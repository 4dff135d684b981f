"""Accept a user's model: check it, and trace it as deeply as the rules ask."""

import warnings
from typing import Any

import keras
import numpy as np
from keras import tree

from qat_plugin.errors import QATError, QATWarning
from qat_plugin.frontend.blocks import Untraceable, open_block
from qat_plugin.frontend.composites import Splitter, consume_masks
from qat_plugin.frontend.graph import Graph, Node
from qat_plugin.frontend.tracing import functional_of, trace, trace_call
from qat_plugin.layers.lookup import layers_of
from qat_plugin.planning.floats import is_users_block
from qat_plugin.planning.schemes import Settings


def check_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise QATError(
            f"quantize takes a Keras model, but got a {type(model).__name__}. Open a file with "
            "qat_plugin.load_model(path); put a single layer in a keras.Sequential."
        )
    if not model.built:
        raise QATError(
            f"The model {model.name!r} is not built, so it has no weights yet. "
            "Start it with keras.Input(shape), or call it on one batch."
        )
    for layer in layers_of(model, keras.Layer):
        if getattr(layer, "quantization_mode", None):
            raise QATError(f"Layer {layer.name!r} was already quantized by Keras. Start from the float model.")
        if getattr(layer, "lora_enabled", False):
            raise QATError(
                f"Layer {layer.name!r} has LoRA enabled, and its update would bypass the quantizer. Merge it "
                "first: model.save_weights(path), then load_weights(path) into the model built without LoRA."
            )
    check_finite(model)


def check_finite(model: keras.Model) -> None:
    for variable in model.weights:
        if "float" in variable.dtype and not np.isfinite(keras.ops.convert_to_numpy(variable)).all():
            raise QATError(
                f"The weight {variable.path!r} holds NaN or infinity. Go back to a checkpoint from before "
                "training diverged."
            )


def trace_for_quantizing(model: keras.Model, settings: Settings, example: Any = None) -> Graph:
    """`example` is a batch of inputs; a subclassed model states its input types nowhere else."""
    split = Splitter()

    def opener(node: Node) -> Graph | None:
        if not isinstance(node.op, keras.Layer) or settings.scheme_for(node) is None:
            return None
        if not is_users_block(node):
            return split(node)
        try:
            return open_block(node)
        except Untraceable as reason:
            raise QATError(
                f"The block {node.name!r} ({type(node.op).__name__}) cannot be traced, because {reason}. "
                f"To keep it in float and go on, pass rules=[Rule({node.name!r}, skip=True)]."
            ) from reason

    steps = ("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics")
    if own := [name for name in steps if getattr(type(model), name) is not getattr(keras.Model, name)]:
        warnings.warn(
            f"The quantized model is a plain Functional model, without {type(model).__name__}'s {', '.join(own)}. "
            "Call it from your own model or loop to keep that.",
            QATWarning,
            stacklevel=3,
        )
    if functional_of(model) is not None:
        return consume_masks(trace(model, opener))
    inputs = _inputs_of(model, example)
    try:
        return consume_masks(trace_call(model, inputs, open_block(Node(model.name, model, (inputs,), {})), opener))
    except Untraceable as reason:
        raise QATError(
            f"The model {model.name!r} ({type(model).__name__}) cannot be traced, because {reason}. To go on, "
            "write its call() with layers and keras.ops, or quantize the models inside it one by one."
        ) from reason


def _inputs_of(model: keras.Model, example: Any) -> Any:
    def free_batch(shape: Any, dtype: str = "float32") -> Any:
        return keras.Input(tuple(shape)[1:], dtype=dtype.replace("float64", "float32"))

    if example is not None:
        inputs = tree.map_structure(lambda x: free_batch(x.shape, keras.backend.standardize_dtype(x.dtype)), example)
    elif (shape := (model.get_build_config() or {}).get("input_shape")) is not None:
        inputs = tree.map_shape_structure(free_batch, shape)
    else:
        raise QATError(f"The subclassed model {model.name!r} does not say what it takes. Pass calibration_data.")
    if isinstance(inputs, dict) and not any(map(tree.is_nested, inputs.values())):
        return {key: keras.Input(t.shape[1:], dtype=t.dtype, name=key) for key, t in inputs.items()}
    return inputs
