"""Build one Keras 3 layer from the config of a Keras 2 layer."""

import base64
import marshal
import sys
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

import keras

from qat_plugin.errors import QATError
from qat_plugin.tracing.keras_private import application_layer

LAMBDA_REFUSAL = (
    "it holds a Lambda layer, whose Python code would run on this machine. If you trust the file, pass safe_mode=False."
)

# Keys that Keras 3 refuses and that do not change the result, by a part of the class name.
_DROPPED_KEYS = {
    "": ("batch_input_shape", "dynamic", "autocast"),
    "DepthwiseConv": ("groups", "kernel_regularizer", "kernel_constraint"),
    "SeparableConv": ("groups", "kernel_regularizer", "kernel_constraint"),
    "Transpose": ("groups",),
    "BatchNormalization": ("fused",),
    "Embedding": ("input_length", "sparse"),
    "MultiHeadAttention": ("query_shape", "key_shape", "value_shape", "softmax_robust_masking"),
    "Softmax": ("robust_masking",),
    "LSTM": ("implementation",),
    "GRU": ("implementation",),
}
_RENAMED_KEYS = {"LeakyReLU": {"alpha": "negative_slope"}, "ThresholdedReLU": {"theta": "threshold"}}
_RENAMED_CLASSES = {
    "ThresholdedReLU": "ReLU",
    "SyncBatchNormalization": "BatchNormalization",
    "BatchNormalizationV1": "BatchNormalization",
}
# The layers that keras.applications defines for itself.
_APPLICATION_MODULES = {
    "LayerScale": "convnext",
    "StochasticDepth": "convnext",
    "CustomScaleLayer": "inception_resnet_v2",
}
# Vocabularies lie outside the weights. The others are not Keras 2 layers, and would load foreign code.
_NOT_CONVERTED = {
    *("IntegerLookup", "StringLookup", "TextVectorization"),
    *("FlaxLayer", "JaxLayer", "TFSMLayer", "TorchModuleWrapper"),
}


@keras.saving.register_keras_serializable(package="qat_plugin")
def keras2_hard_sigmoid(x: Any) -> Any:
    """Keras 2's `hard_sigmoid` has slope 1/5; Keras 3's has 1/6."""
    return keras.ops.clip(x * 0.2 + 0.5, 0.0, 1.0)


def keras3_name(name: str) -> str:
    return name.replace("/", ".")


class LayerBuilder:
    """Builds layers. `build_inner` builds what a wrapper holds, which may be a whole model."""

    def __init__(
        self,
        custom_objects: dict[str, Any],
        safe_mode: bool,
        build_inner: Callable[[dict[str, Any]], keras.Layer],
    ) -> None:
        self._custom_objects = custom_objects
        self._safe_mode = safe_mode
        self._build_inner = build_inner

    def build(self, entry: dict[str, Any]) -> keras.Layer:
        class_name = entry["class_name"]
        config = _without(entry["config"], _DROPPED_KEYS[""])
        if "name" in config:
            config["name"] = keras3_name(config["name"])
        if isinstance(config.get("dtype"), dict):
            config["dtype"] = config["dtype"]["config"]["name"]

        custom_class = self._custom(entry.get("registered_name") or class_name) or self._custom(class_name)
        if custom_class is not None:
            if not issubclass(custom_class, keras.Layer):
                raise QATError(
                    f"custom_objects gives {custom_class} for {class_name}, which is not a Keras 3 layer. "
                    "Derive the class from keras.Layer."
                )
            return custom_class.from_config(config)
        # Newer files name the module, which tells a user's "Attention" from the stock one.
        if (entry.get("module") or "keras").split(".")[0] in ("keras", "tf_keras"):
            if class_name == "InputLayer":
                shape = entry["config"]["batch_input_shape"]
                return keras.layers.InputLayer(batch_shape=shape, **_only(config, "name", "dtype", "sparse"))
            if class_name == "Lambda":
                settings = _only(config, "name", "dtype", "arguments")
                return keras.layers.Lambda(self._lambda_function(config), **settings)
            if class_name in _APPLICATION_MODULES:
                return application_layer(_APPLICATION_MODULES[class_name], class_name, config)
            stock_class = getattr(keras.layers, _RENAMED_CLASSES.get(class_name, class_name), None)
            if isinstance(stock_class, type) and class_name not in _NOT_CONVERTED:
                return stock_class(**self._arguments(class_name, config))
        raise QATError(
            f"The Keras 2 layer {config.get('name')!r} is of the unknown class {class_name}. Pass a Keras 3 "
            f'version of it to load_model: custom_objects={{"{class_name}": ...}}.'
        )

    def _custom(self, name: str) -> Any:
        for candidate in (name, name.rpartition(">")[2]):  # A registered name is "package>Name".
            if found := keras.saving.get_registered_object(candidate, self._custom_objects):
                return found
        return None

    def _arguments(self, class_name: str, config: dict[str, Any]) -> dict[str, Any]:
        if config.pop("time_major", False):
            raise ValueError("Keras 3 has no time_major=True.")
        if "BatchNormalization" in class_name and isinstance(config["axis"], list):
            if len(config["axis"]) > 1:
                raise ValueError("Keras 3 normalizes along one axis only.")
            config["axis"] = config["axis"][0]
        dropped = tuple(key for part, keys in _DROPPED_KEYS.items() if part in class_name for key in keys)
        renamed = _RENAMED_KEYS.get(class_name, {})
        return {
            renamed.get(key, key): self._argument(key, value)
            for key, value in _without(config, dropped).items()
            # The saved weights replace whatever an initializer gives, so a custom one need not be at hand.
            if not key.endswith("_initializer")
        }

    def _argument(self, key: str, value: Any) -> Any:
        if value is None:
            return None
        if key.endswith("activation"):
            return self._activation(value)
        if key.endswith("_regularizer"):
            return self._regularizer_or_constraint(value, keras.regularizers)
        if key.endswith("_constraint"):
            return self._regularizer_or_constraint(value, keras.constraints)
        if key in ("layer", "backward_layer", "cell"):
            return self._build_inner(value)
        if key == "cells":
            return [self._build_inner(cell) for cell in value]
        return value

    def _activation(self, value: Any) -> Any:
        if isinstance(value, dict) and value["class_name"] != "function":
            return self._build_inner(value)
        name = value["config"] if isinstance(value, dict) else value
        if function := self._custom(name):
            return function
        if name == "hard_sigmoid":
            return keras2_hard_sigmoid
        name = name.removesuffix("_v2")  # As in tf.nn.softmax, whose __name__ is softmax_v2.
        if not hasattr(keras.activations, name):
            raise _unknown("activation", name)
        return keras.activations.get(name)

    def _regularizer_or_constraint(self, value: Any, stock: ModuleType) -> Any:
        """`value` describes an object, or a function given by its name."""
        is_object = isinstance(value, dict) and value["class_name"] != "function"
        key = "class_name" if is_object else "config"
        name = value if isinstance(value, str) else value[key]
        found = self._custom(name) or getattr(stock, name, None)
        if found is None:
            raise _unknown("regularizer or constraint", name)
        return found.from_config(value["config"]) if is_object else found

    def _lambda_function(self, config: dict[str, Any]) -> Callable[..., Any]:
        if isinstance(config["function"], str):
            if function := self._custom(config["function"]):
                return function
            raise _unknown("function", config["function"])
        if self._safe_mode:
            raise QATError(LAMBDA_REFUSAL)
        import tensorflow as tf

        code, defaults, closure = config["function"]
        home = sys.modules.get(config.get("module", ""))
        # Only bytecode is saved, so the names that it uses must come from here.
        names = {"tf": tf, **(vars(home) if home else {}), **self._custom_objects}
        return FunctionType(
            marshal.loads(base64.b64decode(code)),
            names,
            argdefs=tuple(defaults or ()),
            closure=tuple(CellType(value) for value in closure or ()),
        )


def _without(config: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in keys}


def _only(config: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: config[key] for key in keys if key in config}


def _unknown(kind: str, name: str) -> QATError:
    return QATError(f'The model uses the unknown {kind} {name!r}. Pass custom_objects={{"{name}": ...}}.')
