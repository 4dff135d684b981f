"""Load a weights file into a model whose quantizers stand elsewhere, as they may after an upgrade.

Keras finds a layer in a file by its number among those of its class, so one quantizer more or less shifts the rest.
Here a layer is found by its name instead, and a quantizer by the call whose result it rounds. A layer that has since
been split gets its values variable by variable. What the file lacks is dormant:
it stays in float until it is calibrated or trained.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from qat_plugin.checkpoints.blocks_by_key import BlocksByKey
from qat_plugin.checkpoints.keys import producer_of, stem_of
from qat_plugin.checkpoints.listing import FROZEN, Listed, listing, own_listing, own_names
from qat_plugin.checkpoints.matching import match_quantizers
from qat_plugin.checkpoints.optimizer_state import SavedVariables, Variables, optimizer_entries
from qat_plugin.errors import some, warn
from qat_plugin.layers.activation import ActivationQuantizer, FrozenQuantizer, Quantizer, SkipQuantizer
from qat_plugin.layers.dormancy import DORMANT, MayBeDormant
from qat_plugin.layers.learned_scale import with_gain
from qat_plugin.layers.lookup import layers_of, target_of
from qat_plugin.layers.plans import MARK, REMEDY, OtherPlanError, decoded, require_same
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.layers.saved_blocks import adopt_saved_blocks
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.tracing.graph import Graph, Node
from qat_plugin.tracing.handlers import HANDLER, has_handlers
from qat_plugin.tracing.importing import keeps_quantization
from qat_plugin.tracing.keras_private import class_in_files, entries_of, maker, own_variables
from qat_plugin.tracing.parts import unsplit
from qat_plugin.tracing.saving import WeightsFile, moved_path


@dataclass
class _Sources:
    """What the file has for the model."""

    # For the layers that it has as they are, the path there.
    layers: dict[keras.Layer, str] = field(default_factory=dict)
    # For the variables of the others, by the id of the user's own variable: the path and the entry.
    variables: dict[int, tuple[str, str]] = field(default_factory=dict)
    # The variables that each layer of the file had, as far as they train. None stands for one that is gone.
    trained: dict[Listed, list[keras.Variable | None]] = field(default_factory=dict)
    # The same for kept blocks, as `BlocksByKey.trained_variables` gives them without ops.
    trained_without_ops: dict[Listed, list[keras.Variable | None]] = field(default_factory=dict)


class KeyedLoad:
    """`source` is the float graph that the model was made from, if that is still known."""

    def __init__(self, file: WeightsFile, model: keras.Model, source: Graph | None, has_same_settings: bool) -> None:
        self._file, self._model, self._has_same_settings = file, model, has_same_settings
        self._names = file.layer_names()
        self._saved, self._own = listing(self._names), own_listing(model)
        nodes = source.nodes if source else []
        self._source = source
        self._nodes = {node.name: node for node in nodes}
        self._wholes = {whole.name: whole for node in nodes for whole in node.parents}
        self._layers = {each.name: layer for each, layer in self._own.items() if not each.is_quantizer}
        self._trainable = {id(unsplit(variable)): variable for variable in model.trainable_variables}
        self._with_values = {x for x in self._saved if not x.is_quantizer and self._values_under(x.path)}
        self._own_name = own_names(self._saved, self._with_values, model, source)
        self._errors: list[OtherPlanError] = []
        self._sources, self._given = _Sources(), dict[str, dict[str, Any]]()
        # The layers that the file has whole, and the model in parts.
        self._split: set[str] = set()

    def redirect(self, order: list[str] | None, kept: dict[str, Any]) -> None:
        """Have the rest of this load read each layer from its own place.

        `order` is that of the file's layers. If the model has kept blocks, `kept` is its `members_in_files`.
        """
        self._require_same_kind()
        for saved in self._saved:
            if not saved.is_quantizer:
                with self._going_on():
                    self._find_layer(saved)
        is_any_gone = self._find_quantizers()
        moved, dormant = {}, []
        for own, layer in self._own.items():
            if layer in self._sources.layers:
                moved[own.path] = self._sources.layers[layer]
            elif own.path not in self._given:
                with self._going_on():
                    dormant += self._give_values(layer, own.path)
                if own.path not in self._given:
                    self._given |= entries_of(layer, own.path)
                if isinstance(layer, KernelWrapper) and layer.layer in self._sources.layers:
                    moved[f"{own.path}/layer"] = self._sources.layers[layer.layer]
        if kept:
            with self._going_on():
                blocks = self._find_in_blocks(kept, moved)
                is_any_gone, dormant = is_any_gone or blocks.is_any_gone, dormant + blocks.dormant
        if (optimizer := getattr(self._model, "optimizer", None)) is not None:
            with self._going_on():
                trained = self._sources.trained
                readings = (self._saved_variables(order, trained | x) for x in ({}, self._sources.trained_without_ops))
                self._given |= optimizer_entries(self._file.read("optimizer"), optimizer, "optimizer", *readings)
            if self._errors:
                self._given |= entries_of(optimizer, "optimizer")
        self._file.serve(self._given, lambda path: moved_path(path, moved))
        if self._errors:
            raise self._errors[0]
        warn_of_other_places(is_any_gone, dormant)

    def _find_in_blocks(self, kept: dict[str, Any], moved: dict[str, str]) -> BlocksByKey:
        blocks = BlocksByKey(self._file, kept, lambda path: moved_path(path, moved))
        if blocks.differs:
            self._given |= blocks.entries(has_same_settings=self._has_same_settings)
            saved_at = {saved.path: saved for saved in self._saved}
            for layer, path in self._sources.layers.items():
                if has_handlers(layer):
                    self._sources.trained[saved_at[path]] = blocks.trained_variables(layer, with_ops=True)
                    self._sources.trained_without_ops[saved_at[path]] = blocks.trained_variables(layer, with_ops=False)
            self._given |= blocks.optimizer_entries(but=getattr(self._model, "optimizer", None))
        return blocks

    @contextlib.contextmanager
    def _going_on(self) -> Iterator[None]:
        """Under `skip_mismatch` Keras loads on after an error, so the other layers must still find their places."""
        try:
            yield
        except OtherPlanError as error:
            self._errors.append(error)

    def _require_same_kind(self) -> None:
        saved, own = ([each for each in side if each.is_quantizer] for side in (self._saved, self._own))
        has_blocks = any(path.endswith(f"/{HANDLER}") for path in self._names)
        if not (saved or has_blocks or any(map(self._is_wrapper, self._saved))):
            raise OtherPlanError("The file is of a float model. Load it into that model, and then call quantize.")
        if saved and not layers_of(self._model, Quantizer):
            raise OtherPlanError(f"The file has quantized activations, and this model has none. {REMEDY}")
        if own and not (saved or has_blocks):
            raise OtherPlanError(f"This model has quantized activations, and the file has none. {REMEDY}")

    def _is_wrapper(self, saved: Listed) -> bool:
        """A wrapper has the name of the layer in it."""
        inner = self._names.get(f"{saved.path}/layer")
        return inner is not None and inner in (saved.name, self._names[saved.path])

    def _find_layer(self, saved: Listed) -> None:
        name = self._own_name.get(saved.name, "")
        layer, whole = self._layers.get(name), self._wholes.get(name)
        if self._is_wrapper(saved):
            if not isinstance(layer, QuantizedLayer):
                raise OtherPlanError(f"The file quantizes {saved.name!r}, and this model does not. {REMEDY}")
            if entry := self._plan_of(saved):
                adopt_saved_blocks(layer, entry)
                if entry != layer.planned() and not layer.lacks_width_of(self._file.read(saved.path)):
                    require_same([entry], [layer.planned()], [layer.name])
            self._take_layer(saved, layer)
        elif whole and isinstance(whole.op, keras.Layer) and self._is_saved_whole(saved, whole.op, layer):
            self._split.add(name)
            self._take_variables(saved, whole.op)
        elif isinstance(layer, KernelWrapper) and self._file.keys(MARK) == ["layers"]:
            # Format 3 had a wrapper for every stock layer that has one today, so a rule skipped it.
            raise OtherPlanError(f"This model quantizes {layer.name!r}, and the file does not. {REMEDY}")
        elif layer is not None:
            self._take_layer(saved, layer.layer if isinstance(layer, KernelWrapper) else layer)
        elif saved in self._with_values:
            raise OtherPlanError(f"The file has the layer {saved.name!r}, for which this model has none. {REMEDY}")

    def _values_under(self, path: str) -> list[str]:
        inside = (inner for inner in self._names if inner == path or inner.startswith(f"{path}/"))
        return [inner for inner in inside if self._file.keys(inner)]

    def _is_saved_whole(self, saved: Listed, whole: keras.Layer, namesake: keras.Layer | None) -> bool:
        """The last part of a split layer may have its name, and so has a block that is quantized in place."""
        if namesake is None or has_handlers(namesake):
            return not any(path.endswith(f"/{HANDLER}") for path in self._values_under(saved.path))
        wanted = {path for path, entries in entries_of(whole, saved.path).items() if entries}
        return bool(wanted) and set(self._values_under(saved.path)) == wanted and saved.cls != _class_of(namesake)

    def _take_layer(self, saved: Listed, layer: keras.Layer) -> None:
        self._sources.layers[layer] = saved.path
        if any(inner in self._own.values() for inner in layers_of(layer, keras.Layer)[1:]):
            # It holds a layer that has a place of its own in the model, and may have none in the file.
            self._take_variables(saved, layer)
        self._sources.trained[saved] = list(layer.trainable_variables)

    def _take_variables(self, saved: Listed, whole: keras.Layer) -> None:
        for path, entries in entries_of(whole, saved.path).items():
            found = {id(unsplit(x)): (path, key) for key, x in entries.items() if isinstance(x, keras.Variable)}
            self._sources.variables |= found
        # What trains is told by the model, since that may have been changed after `quantize`.
        originals = map(id, map(unsplit, whole.variables))
        self._sources.trained[saved] = [self._trainable[each] for each in originals if each in self._trainable]

    def _give_values(self, layer: keras.Layer, path: str) -> list[str]:
        """For a layer that the file does not have as it is. Returns the names of what is left dormant in it."""
        ours = layers_of(layer, MayBeDormant)
        has_inner = isinstance(layer, KernelWrapper) and layer.layer in self._sources.layers
        if not has_inner:
            self._require_weights(layer)
        for part in ours if has_handlers(layer) else ():
            part.set_dormant(True)
        for inner, entries in entries_of(layer, path).items():
            if inner == path or not has_inner:
                self._given[inner] = {key: self._value_of(entry) for key, entry in entries.items()}
        if isinstance(layer, MayBeDormant):
            self._given[path][DORMANT] = 1
        return [part.name for part in ours]

    def _require_weights(self, layer: keras.Layer) -> None:
        node = self._nodes.get(layer.name) or self._nodes.get(layer.name.removesuffix(".inner"))
        if node and not all(getattr(whole.op, "weights", None) for whole in node.parents):
            # Its kernel is a constant of the model's code.
            return
        for part in layers_of(layer, keras.Layer):
            for variable in () if isinstance(part, MayBeDormant) else own_variables(part):
                if id(unsplit(variable)) not in self._sources.variables:
                    raise OtherPlanError(f"The file has no value for {variable.path!r}. {REMEDY}")

    def _value_of(self, entry: Any) -> Any:
        if id(unsplit(entry)) not in self._sources.variables:
            return entry
        path, key = self._sources.variables[id(unsplit(entry))]
        if key not in (saved := self._file.read(path)):
            raise OtherPlanError(f"The file has no value for {entry.path!r}. {REMEDY}")
        return saved[key]

    def _find_quantizers(self) -> bool:
        """Returns whether the file has any that the model has no place for."""
        saved_on = defaultdict(list)
        for saved in sorted((each for each in self._saved if each.is_quantizer), key=lambda each: each.name):
            saved_on[self._producer_today(saved)].append(saved)
        listed = sorted((each for each in self._own if each.is_quantizer), key=lambda each: each.name)
        own: dict[Any, Listed] = {self._own[each]: each for each in listed}
        producers = {layer: [producer_of(each.name)] for layer, each in own.items()}
        taken = match_quantizers(producers, saved_on, self._root, self._fits, each_once=True)
        for layer, saved in taken.items():
            self._sources.layers[layer] = saved.path
            self._sources.trained[saved] = list(layer.trainable_variables)
        for layer, each in own.items():
            if layer not in taken:
                self._make_up_for(each, layer, saved_on[producer_of(each.name)])
        left = {each for each in self._saved if each.is_quantizer} - set(taken.values())
        for saved in left:
            # A learned scale comes first, and so moves the one pair of values to the fifth place.
            self._sources.trained[saved] = [None] if np.shape(self._file.read(saved.path).get("4", 0)) == (2,) else []
        if any(saved.cls == FROZEN for saved in left) and not target_of(self._model).qparams_of_functions:
            raise OtherPlanError(f"The file is of a model for another target. {REMEDY}")
        return bool(left)

    def _make_up_for(self, own: Listed, layer: Quantizer, beside: list[Listed]) -> None:
        """What files without a plan tell by lacking a quantizer."""
        if not beside or self._plan_of(beside[0]):
            return
        if isinstance(layer, FrozenQuantizer) and self._producer_class(beside[0]) == "activation":
            raise OtherPlanError(f"The file is of a model for another target. {REMEDY}")
        if isinstance(layer, SkipQuantizer) and "widened" not in (narrow := self._file.read(beside[0].path)):
            # The skip shared the narrow quantizer.
            values = [narrow[str(index)] for index in range(len(narrow))]
            if len(values) > len(layer.weights):
                values[:2] = [keras.ops.convert_to_numpy(with_gain(values[1], values[0]))]
            self._given[own.path] = {str(index): value for index, value in enumerate(values)}

    def _producer_class(self, quantizer: Listed) -> str | None:
        return next((each.cls for each in self._saved if each.name == producer_of(quantizer.name)), None)

    def _plan_of(self, saved: Listed) -> dict[str, Any] | None:
        if MARK not in self._file.keys(saved.path):
            return None
        return decoded(self._file.read(saved.path)[MARK])[0]

    def _fits(self, saved: Listed, layer: Any) -> bool:
        if plan := self._plan_of(saved):
            if not isinstance(layer, ActivationQuantizer):
                return False
            return plan == layer.planned() or layer.lacks_width_of(self._file.read(saved.path))
        entries = self._file.read(saved.path)
        shapes = [entries[key].shape for key in sorted(filter(str.isdigit, entries))]
        return saved.cls == _class_of(layer) and shapes == [tuple(x.shape) for x in layer.weights]

    def _producer_today(self, quantizer: Listed) -> str | None:
        """The call that gives the tensor which the quantizer rounded. Of a split layer, that is its last part."""
        name = self._own_name.get(producer_of(quantizer.name))
        if name in self._wholes and (name in self._split or name not in self._nodes) and self._source:
            return self._name_of_maker(self._wholes[name].outputs[0])
        return name

    def _name_of_maker(self, tensor: Any) -> str:
        assert self._source
        return (self._source.producer.get(tensor) or maker(tensor)).name

    def _root(self, name: str) -> str:
        """The call that computes the values, which those after it may only have moved."""
        node: Node | None = self._nodes.get(name)
        while node is not None and keeps_quantization(node):
            assert self._source
            name, node = self._name_of_maker(node.inputs[0]), self._source.producer.get(node.inputs[0])
        return name

    def _saved_variables(self, order: list[str] | None, trained: dict[Listed, Variables]) -> Iterator[SavedVariables]:
        """The file's layers that train. Up to format 3, a file does not state their order."""
        rank = {place: index for index, place in enumerate(order or self._file.order_of_writing())}
        for saved in sorted(filter(trained.get, trained), key=lambda saved: rank.get(saved.place, len(rank))):
            yield SavedVariables(saved.cls, saved.number, trained[saved])


def warn_of_other_places(is_any_gone: bool, dormant: list[str]) -> None:
    if not (is_any_gone or dormant):
        return
    told = ["Another release, or other rules, placed this model's quantizers otherwise in the file."]
    if is_any_gone:
        told.append("Some of its quantizers are gone, so the results differ.")
    if dormant:
        told.append(f"{some(dormant)} will not round, as in the file, until you call calibrate or fit.")
    warn(" ".join(told))


def _class_of(layer: keras.Layer) -> str:
    return stem_of(class_in_files(type(layer)))
