"""Turn a Keras 2 model, live or described by its config, into a Keras 3 model."""

import json
import sys
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from qat_plugin.errors import QATError
from qat_plugin.files.keras2.graph import Converted, ModelBuilder
from qat_plugin.files.keras2.masks import require_masks_kept
from qat_plugin.files.keras2.weights import Named, WeightPairs, assign_weights, weights_by_path
from qat_plugin.files.tfmot.marks import TFMOT_LAYERS, live_config
from qat_plugin.process_settings import deep_recursion
from qat_plugin.tracing.keras_private import as_json_type, network_config

_STOCK_MODULES = ("tf_keras.", "tensorflow.", "tensorflow_model_optimization.")


def is_keras2_model(obj: object) -> bool:
    """Whether `obj` is a `tf_keras` model. If nobody imported `tf_keras`, it cannot be one."""
    tf_keras = sys.modules.get("tf_keras")
    return tf_keras is not None and isinstance(obj, tf_keras.Model)


def convert_live(model: Any, custom_objects: dict[str, Any] | None = None) -> Converted:
    """An uncompiled Keras 3 copy of a live `tf_keras` model, which stays as it is."""
    if not model.built:
        raise QATError(f"The model {model.name!r} is not built. Start it with an Input, or call it once.")

    def stored_at(path: tuple[str, ...]) -> Named:
        layer = reduce(lambda parent, name: layers_by_name[id(parent)][name], path, model)
        # tfmot lists a weight twice if its layer was frozen after wrapping.
        weights = {id(weight): weight for weight in layer.trainable_weights + layer.non_trainable_weights}
        return [(weight.name, weight.numpy()) for weight in weights.values()]

    with deep_recursion():
        config, functions = describe(model)
        # get_layer searches a list, which is quadratic over a whole model.
        layers_by_name = {id(parent): {layer.name: layer for layer in parent.layers} for parent in _models_in(model)}
        weights = partial(weights_by_path, stored_at)
        return convert(config, weights, custom_objects={**functions, **(custom_objects or {})})


def convert(
    config: dict[str, Any],
    weights: Callable[[Converted], WeightPairs],
    *,
    custom_objects: dict[str, Any] | None = None,
    safe_mode: bool = True,
) -> Converted:
    """Build the Keras 3 model for a Keras 2 `{"class_name": ..., "config": ...}` and fill it.

    `weights` is given the tree of converted layers and pairs each of its variables with a value.
    """
    with deep_recursion():
        root = ModelBuilder(custom_objects or {}, safe_mode).build(config)
        if not root.layer.built:
            raise QATError("The model has no input shape. In Keras 2, start it with an Input and save it again.")
        require_masks_kept(root.layer)
        assign_weights(root, weights(root))
        for _, node in root.walk():
            # Last, as it freezes every layer inside, and those layers' own flags order the saved weights.
            if node.children and not node.trainable:
                node.layer.trainable = False
    return root


def describe(model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A live model's config as in a file, and the Python functions that this config names.

    `model.to_json` would lose the globals of a `Lambda`, and whether a `Sequential` is frozen.
    """
    import tf_keras

    functions: dict[str, Any] = {}

    def name_of(function: Callable[..., Any]) -> str:
        functions[f"function_{id(function)}"] = function
        return f"function_{id(function)}"

    def config_of(layer: Any) -> dict[str, Any]:
        if isinstance(layer, tf_keras.Sequential):
            input_layers = [tensor.node.layer for tensor in layer.inputs or []]
            inner = [inner for inner in layer.layers if inner not in input_layers]
            return {"layers": [entry_of(inner) for inner in input_layers + inner]}
        if network := network_config(layer, entry_of):
            return network
        if type(layer).__name__ in TFMOT_LAYERS and hasattr(layer, "quantize_config"):
            return {"layer": entry_of(layer.layer), "quantize_config": live_config(layer)}
        if type(layer) is tf_keras.layers.Lambda:
            function = name_of(layer.function)
            return {"function": function, "arguments": layer.arguments, "dtype": layer.dtype_policy.name}
        try:
            config = layer.get_config()
        except NotImplementedError as error:
            raise QATError(
                f"The Keras 2 layer {layer.name!r} ({type(layer).__name__}) has no get_config, so it "
                "cannot be converted. Add one, and pass the class's Keras 3 version in custom_objects."
            ) from error
        activation = getattr(layer, "activation", None)
        is_stock = str(getattr(activation, "__module__", "")).startswith(_STOCK_MODULES)
        if "activation" in config and callable(activation) and not is_stock:
            config["activation"] = name_of(activation)
        return config

    def entry_of(layer: Any) -> dict[str, Any]:
        return {
            "module": type(layer).__module__,
            "class_name": "Sequential" if isinstance(layer, tf_keras.Sequential) else type(layer).__name__,
            "config": {**config_of(layer), "name": layer.name, "trainable": layer.trainable},
            "shared_object_id": id(layer),
        }

    return json.loads(json.dumps(entry_of(model), default=as_json_type)), functions


def _models_in(model: Any) -> list[Any]:
    return [
        model,
        *(inner for layer in model.layers if is_keras2_model(layer) for inner in _models_in(layer)),
    ]
