"""What a quantized model needs beyond Keras's Functional one."""

import functools
from typing import Any

import keras

from qat_plugin.checkpoints.changes import CarriesChanges
from qat_plugin.checkpoints.finding import Origin, find_layers, write_keys
from qat_plugin.checkpoints.loading import guard_loading, match_whole_h5_model
from qat_plugin.layers.averaged_weights import expect_averaged_weights
from qat_plugin.layers.lookup import wake_for_training
from qat_plugin.layers.scale_updates import adapt_optimizer
from qat_plugin.layers.updates import updating_together
from qat_plugin.layers.widening import Widenable
from qat_plugin.models.layer_group import GroupFinder
from qat_plugin.models.saved_adapters import SavesAdapters
from qat_plugin.tracing.fit_call import run_recorded
from qat_plugin.tracing.handlers import KeptClass
from qat_plugin.tracing.keras_private import paths_for_torch
from qat_plugin.tracing.saving import StockFunctional, tie_shared_layers, without_fixed_mode
from qat_plugin.versioning import serializable


@serializable
class Functional(CarriesChanges, SavesAdapters, StockFunctional):
    """Named as Keras's class is, because the weights file of a model around this one finds it by that name."""

    # What `quantize` made it from. A model that was loaded does not know.
    origin: Origin | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        tie_shared_layers(self)

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.Layer:
        """Every layer and nested model of the float model is found by its name, and gives the same `output`."""
        found = GroupFinder(self).layer(name) if name and index is None else None
        return super().get_layer(name, index) if found is None else found

    @classmethod
    @paths_for_torch()
    def from_config(cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None) -> "Functional":
        return super().from_config(config, custom_objects)

    def save_own_variables(self, store: Any) -> None:
        with self.saving_adapters(store):
            super().save_own_variables(store)
            write_keys(store, self, self.origin)

    def load_own_variables(self, store: Any) -> None:
        with self.loading_adapters(store):
            super().load_own_variables(store)
            find_layers(store, self, self.origin)

    def load_weights(self, filepath: Any, skip_mismatch: bool = False, **kwargs: Any) -> None:
        load_plainly = super().load_weights

        def load(path: Any) -> None:
            if not (skip_mismatch or kwargs.get("by_name")):
                match_whole_h5_model(path, self)
            load_plainly(path, skip_mismatch=skip_mismatch, **kwargs)

        guard_loading(self, load, filepath)

    @functools.wraps(StockFunctional.call)
    def call(self, *args: Any, **kwargs: Any) -> Any:
        with updating_together():
            return super().call(*args, **kwargs)

    def make_train_function(self, force: bool = False) -> Any:
        wake_for_training(self, force)
        adapt_optimizer(self)
        expect_averaged_weights(self)
        return super().make_train_function(force)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        return run_recorded(super().fit, *args, **kwargs)


def adopt(model: Any) -> None:
    """Give our class to a quantized model that was saved in Keras's. Any other model is left alone."""
    if type(model) is not StockFunctional:
        return
    if any(isinstance(without_fixed_mode(op), Widenable | KeptClass) for op in model.layers):
        tie_shared_layers(model)
        model.__class__ = Functional
