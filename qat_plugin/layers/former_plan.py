"""Read a weights file that the same call wrote when it placed its quantizers otherwise.

Keras finds a layer in the file by its number among those of its class, so one quantizer less shifts the rest.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras

from qat_plugin.errors import QATWarning, some
from qat_plugin.frontend.saving import WeightsFile, layer_paths, without_fixed_mode


@dataclass(frozen=True)
class Former:
    model: keras.Model
    # For the layers of today's model, its own that do the same.
    counterparts: dict[keras.Layer, keras.Layer]


def read_as_former(file: WeightsFile, model: keras.Model, former: Former) -> None:
    def key(layer: keras.Layer, inner: Any) -> tuple[Any, bool | None]:
        return inner, None if without_fixed_mode(layer) is layer else layer.mode

    paths = {key(layer, without_fixed_mode(layer)): path for layer, path in layer_paths(former.model).items()}
    moved, given, new = {}, dict(_optimizer_entries(file, model, former.model)), []
    for layer, path in layer_paths(model).items():
        if (found := paths.get(key(layer, former.counterparts.get(without_fixed_mode(layer))))) is not None:
            moved[path] = found
        elif layer.weights:
            layer.save_own_variables(given.setdefault(path, {}))
            new.append(layer.name)
    file.redirect(moved, given)
    lacking = f" The file has no range for {some(new)}: call calibrate(qmodel, data), or train on." if new else ""
    warnings.warn(
        "The file is from a release that placed this model's quantizers otherwise. "
        f"Its weights are loaded onto today's quantizers, so the results differ.{lacking}",
        QATWarning,
        stacklevel=1,
    )


def _optimizer_entries(file: WeightsFile, model: keras.Model, former: keras.Model) -> Iterator[tuple[str, Any]]:
    """An optimizer's variables follow the order of the model's, and are named after them."""
    ours, path = getattr(model, "optimizer", None), "optimizer"
    if ours is None or not ours.built:
        return
    theirs = type(ours).from_config(ours.get_config())
    theirs.build(former.trainable_variables)
    while ours is not None and len(saved := file.read(path)) == len(theirs.variables):
        by_name = defaultdict(list)
        for index, variable in enumerate(theirs.variables):
            by_name[variable.name].append(saved[str(index)])
        values = [by_name[v.name].pop(0) if by_name[v.name] else v.numpy() for v in ours.variables]
        yield path, {str(index): value for index, value in enumerate(values)}
        ours, theirs = (getattr(optimizer, "inner_optimizer", None) for optimizer in (ours, theirs))
        path += "/inner_optimizer"
