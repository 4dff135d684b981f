"""Make `load_weights` refuse a file that was quantized differently, and leave the model unchanged on an error."""

import contextlib
import json
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import keras

from qat_plugin.checkpoints.changes import described_changes, follow_changes
from qat_plugin.errors import QATWarning
from qat_plugin.layers.dormancy import MayBeDormant
from qat_plugin.layers.lookup import forget_traces, layers_of
from qat_plugin.layers.mends import Mendable
from qat_plugin.layers.plans import (
    REMEDY,
    OtherPlanError,
)
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.numerics.qtype import QType
from qat_plugin.tracing.keras_private import optimizers_in, own_variables, remake


def guard_loading(model: keras.Model, load: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
    """`load` is the model's own `load_weights`."""
    try:
        with undone_on_error(model) as held:
            _load_with_new_variables(model, lambda: load(filepath, *args, **kwargs), held)
    except ValueError as error:
        # Keras puts the first layer's complaint between a heading and a list of all the others.
        complaint, listed, _ = str(error).partition(":\n\n")[2].rpartition("\n\nList of objects")
        if not listed:
            raise
        advice = complaint if REMEDY in complaint else f"{complaint} {REMEDY}"
        raise OtherPlanError(f"{filepath} does not fit this model, which stays as it was. {advice}") from error


def _load_with_new_variables(model: keras.Model, load: Callable[[], None], held: list[warnings.WarningMessage]) -> None:
    """A layer that adopts the file's blocks gets new variables, which neither a trace nor a built optimizer knows."""
    before = list(map(type, layers_of(model, QuantizedLayer)))

    def has_adopted() -> bool:
        return before != list(map(type, layers_of(model, QuantizedLayer)))

    try:
        load()
    except ValueError:
        # If it is not about the optimizer, the second try raises it again.
        if not has_adopted():
            raise
    if not has_adopted():
        return
    forget_traces(model)
    if (optimizer := getattr(model, "optimizer", None)) is not None and optimizer.built:
        model.optimizer = type(optimizer).from_config(optimizer.get_config())
        model.optimizer.build(model.trainable_variables)
    held[:] = [warning for warning in held if warning.category is QATWarning]
    load()


def match_whole_h5_model(path: Any, model: keras.Model) -> None:
    """Keras assigns the weights of such a file without asking any layer, but the file has the layers' configs."""
    if not (Path(path).is_file() and h5py.is_hdf5(path)):
        return
    with h5py.File(path, "r") as file:
        config = file.attrs.get("model_config")
    if not config:
        return
    saved, own = (_rounding_layers(each) for each in (json.loads(config)["config"], model.get_config()))
    if list(map(_outline, saved)) != list(map(_outline, own)):
        raise OtherPlanError(f"{path} holds a model that is quantized otherwise. Open it with load_model.")
    configs = {ours["name"]: theirs for theirs, ours in zip(saved, own, strict=True)}
    for layer in model.layers:
        if theirs := configs.get(layer.name):
            layer.qtype = layer.unmended_qtype.with_reduced(QType(**theirs["grid"]).reduced)
            if isinstance(layer, Mendable):
                layer.take_findings(theirs.get("record", {}))


def _rounding_layers(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [layer["config"] for layer in config.get("layers", ()) if "grid" in layer["config"]]


def _outline(config: dict[str, Any]) -> tuple[Any, ...]:
    return QType(**config["grid"]).nominal_bits, config.get("target"), config.get("channels")


def _arithmetic(model: keras.Model) -> tuple[Any, ...]:
    """What a file may change, and a trace has as constants."""
    return described_changes(model), [layer.qtype for layer in layers_of(model, QuantizedLayer)]


@contextlib.contextmanager
def undone_on_error(model: keras.Model) -> Iterator[list[warnings.WarningMessage]]:
    """Keras goes on loading after an error. The layers' warnings wait for success, as an error undoes their cause."""
    optimizer = getattr(model, "optimizer", None)
    variables = [*model.variables, *(variable for each in optimizers_in(model) for variable in each.variables)]
    wrappers = {layer: (type(layer), own_variables(layer)) for layer in layers_of(model, QuantizedLayer)}
    values = [variable.numpy() for variable in variables]
    attributes = {layer: dict(vars(layer)) for layer in layers_of(model, MayBeDormant)}
    arithmetic = _arithmetic(model)
    try:
        with warnings.catch_warnings(record=True) as held:
            yield held
    except BaseException:
        if optimizer is not None:
            model.optimizer = optimizer
        for layer, (cls, own_before) in wrappers.items():
            if type(layer) is not cls:
                remake(layer, cls, own_before)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        for layer, own in attributes.items():
            vars(layer).clear()
            vars(layer).update(own)
        raise
    if arithmetic != _arithmetic(model):
        follow_changes(model)
    for warning in held:
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
