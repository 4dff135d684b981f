"""The subclass that a block or model gets when it is quantized in place.

It has the name of the user's class. Its config is that class's own together with the record of the quantization, and
its `compile` and `train_step` add loss scaling and the quantizers' training mode.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
from keras import tree

from qat_plugin.checkpoints.changes import CarriesChanges
from qat_plugin.checkpoints.finding import FlatFile, find_quantizers, stopping_at_a_flat_file
from qat_plugin.checkpoints.loading import guard_loading
from qat_plugin.errors import QATError
from qat_plugin.in_place.flat_view import first_call, flat_view
from qat_plugin.in_place.handler import InPlace
from qat_plugin.in_place.installing import install, record_of
from qat_plugin.layers.averaged_weights import expect_averaged_weights
from qat_plugin.layers.lookup import layers_of, wake_for_training
from qat_plugin.layers.scale_updates import adapt_optimizer
from qat_plugin.models.saved_adapters import SavesAdapters, enable_lora, lora_settings
from qat_plugin.quantizing.flat_weights import load_flat_weights
from qat_plugin.tracing.adapters import freeze_adapted_kernels
from qat_plugin.tracing.blocks import Untraceable
from qat_plugin.tracing.bodies import build_on
from qat_plugin.tracing.fit_call import run_recorded
from qat_plugin.tracing.graph import Node, Tensor, like, mask_of, tensors_in
from qat_plugin.tracing.handlers import KeptClass, handler_of, own_class, saving_the_record
from qat_plugin.tracing.keras_private import as_pickled, forget_compiled_metrics
from qat_plugin.tracing.modes import model_mode
from qat_plugin.tracing.rebuilding import computes_in_float16
from qat_plugin.tracing.tasks import add_forgotten_flags
from qat_plugin.training.loss_scaling import LossScaleOptimizer, check_loss_scaling
from qat_plugin.versioning import FORMAT_VERSION, require_known_version, serializable


class _Unsaveable(QATError, NotImplementedError):
    """Keras takes that error to mean that a model has no config, as where it only asks."""


def quantize_in_place(call: Node, record: dict[str, Any]) -> None:
    """Changes the call's layer. Each model inside it can then be trained and saved alone too."""
    install(call, record)
    for layer in layers_of(call.op, keras.Layer):
        handler = handler_of(layer)
        if layer is call.op or (isinstance(layer, keras.Model) and handler and handler.contents.is_block):
            layer.__class__ = _subclass_of(own_class(type(layer)))


@serializable
class QuantizedInPlace(KeptClass):
    """The class that saved files name. Its `from_config` rebuilds the user's class and quantizes it again."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A new instance has no quantizers, so it is of the user's own class."""
        return cls.own_class(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle finds a class by its name, which leads to the user's own."""
        return as_pickled(self)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        """Keras 3.12 takes the product of a tensor and a number for sparse, which a quantizer cannot round."""

        def dense(x: Any) -> Any:
            return like(Tensor(x.shape, x.dtype), mask_of(x) is not None) if isinstance(x, Tensor) and x.sparse else x

        args, kwargs = tree.map_structure(dense, (args, kwargs))
        return super().compute_output_spec(*args, **kwargs)  # type: ignore[misc]

    def get_config(self: Any) -> dict[str, Any]:
        call = first_call(self)
        # It refuses an attribute that no longer suits the quantizers, with which the file would not load.
        flat_view(self)
        try:
            with _in_their_own_classes(self), saving_the_record():
                in_float = keras.saving.serialize_keras_object(self)
        except NotImplementedError as error:
            raise _Unsaveable(
                f"{self.name!r} keeps its class {type(self).__name__}, which Keras cannot save without a get_config. "
                "Give it one, or use save_weights, or quantize with keep_class=False for a Functional model."
            ) from error
        add_forgotten_flags(in_float, layers_of(self, keras.Model))
        in_float.pop("compile_config", None)
        stand_ins = tree.map_structure(lambda x: like(x) if isinstance(x, Tensor) else x, [call.args, call.kwargs])
        return {
            "name": self.name,
            "format_version": FORMAT_VERSION,
            "in_float": in_float,
            "arguments": keras.saving.serialize_keras_object(stand_ins),
            "masked": [mask_of(tensor) is not None for tensor in tensors_in(stand_ins)],
            "record": record_of(self),
            "lora": lora_settings(self),
            "trainable_layers": [[type(layer).__name__, layer.trainable] for layer in layers_of(self, keras.Layer)],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None) -> Any:
        require_known_version(config["format_version"])
        layer = keras.saving.deserialize_keras_object(config["in_float"], custom_objects)
        arguments, masked = keras.saving.deserialize_keras_object(config["arguments"]), iter(config["masked"])
        args, kwargs = tree.map_structure(lambda x: like(x, next(masked)) if isinstance(x, Tensor) else x, arguments)
        layer.name = config["name"]
        call = Node(layer.name, layer, tuple(args), kwargs)
        build_on(call)
        enable_lora(layer, config.get("lora", {}))
        try:
            quantize_in_place(call, config["record"])
        except Untraceable as reason:
            raise QATError(
                f"{layer.name!r} ({type(layer).__name__}) is not the block that was quantized: {reason}. Load the "
                "model with the code, and on the back end, that it was saved with."
            ) from reason
        _set_trainable(layer, config.get("trainable_layers", []))
        return layer


def _set_trainable(block: keras.Layer, saved: list[list[Any]]) -> None:
    """The class's own config may not say what was frozen, and the saved optimizer fits only the same variables."""
    layers = layers_of(block, keras.Layer)
    if [type(layer).__name__ for layer in layers] != [name for name, _ in saved]:
        return
    # Outer layers come first, as setting one sets all inside it.
    for layer, (_, trainable) in zip(layers, saved, strict=True):
        if layer.trainable != trainable:
            layer.trainable = trainable
    freeze_adapted_kernels(block)


class _QuantizedModel(CarriesChanges, SavesAdapters, QuantizedInPlace):
    @property
    def layers(self) -> list[keras.Layer]:
        """The user's code may loop over these."""
        return [layer for layer in super().layers if not isinstance(layer, InPlace)]  # type: ignore[misc]

    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        """Ranges follow the batches even if the user's step does not pass `training=True`."""
        with model_mode(True):
            return super().train_step(*args, **kwargs)  # type: ignore[misc]

    def compile(self: Any, *args: Any, **kwargs: Any) -> None:
        forget_compiled_metrics(self)
        super().compile(*args, **kwargs)  # type: ignore[misc]
        scale_the_loss(self, kwargs.get("auto_scale_loss", True))

    def compile_from_config(self: Any, config: dict[str, Any]) -> None:
        """Keras skips compiling a loaded model whose class overrides `compile`, as this one does."""
        with _in_their_own_classes(self):
            self.compile_from_config(config)

    def load_weights(self: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        flatten = handler_of(self).contents.flatten
        try:
            with stopping_at_a_flat_file(self if flatten else None):
                guard_loading(self, super().load_weights, filepath, *args, **kwargs)  # type: ignore[misc]
        except FlatFile:
            load_flat_weights(self, flatten, lambda twin: twin.load_weights(filepath, *args, **kwargs))

    def save_own_variables(self: Any, store: Any) -> None:
        with self.saving_adapters(store):
            super().save_own_variables(store)  # type: ignore[misc]

    def load_own_variables(self: Any, store: Any) -> None:
        with self.loading_adapters(store):
            super().load_own_variables(store)  # type: ignore[misc]
            find_quantizers(store, self)

    def make_train_function(self: Any, force: bool = False) -> Any:
        wake_for_training(self, force)
        adapt_optimizer(self)
        expect_averaged_weights(self)
        return super().make_train_function(force)  # type: ignore[misc]

    def fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        return run_recorded(super().fit, *args, **kwargs)  # type: ignore[misc]


def scale_the_loss(model: Any, is_wanted: bool = True) -> None:
    """Add loss scaling if any layer computes in float16. Keras looks only at the model's own dtype policy."""
    if not (isinstance(getattr(model, "optimizer", None), keras.Optimizer) and computes_in_float16(model)):
        return
    # A step that does not scale the loss would have its gradients divided by the scale all the same.
    scales_loss = {"scale_loss", "train_step"}.intersection(model.own_class.train_step.__code__.co_names)
    if scales_loss and is_wanted and not isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer):
        model.optimizer = LossScaleOptimizer(model.optimizer)
    check_loss_scaling(model)


@functools.cache
def _subclass_of(cls: type) -> type:
    ours = _QuantizedModel if issubclass(cls, keras.Model) else QuantizedInPlace
    subclass = type(cls.__name__, (ours, cls), {"own_class": cls, "__module__": cls.__module__, "__doc__": cls.__doc__})
    # Both are saved under one name. Loading finds the one registered last, which must be the base class.
    for each in subclass, QuantizedInPlace:
        keras.saving.register_keras_serializable("qat_plugin", QuantizedInPlace.__name__)(each)
    return subclass


@contextlib.contextmanager
def _in_their_own_classes(root: keras.Layer) -> Iterator[None]:
    classes = {layer: type(layer) for layer in layers_of(root, KeptClass)}
    try:
        for layer, cls in classes.items():
            layer.__class__ = own_class(cls)
        yield
    finally:
        for layer, cls in classes.items():
            layer.__class__ = cls
