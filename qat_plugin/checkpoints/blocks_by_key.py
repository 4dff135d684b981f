"""Load the quantizers inside kept blocks from a file that has them in other places.

Keras finds the layers of a block by their attributes, which the planner does not change. Each of the file's quantizers
has a slot at one of those layers. That slot names a tensor, or one for each call, and the model's quantizer on that
tensor gets its range. A quantizer that the file lacks is dormant.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np

from qat_plugin.checkpoints.keys import Names, translation
from qat_plugin.checkpoints.matching import match_quantizers
from qat_plugin.checkpoints.optimizer_state import SavedVariables, Variables, optimizer_entries
from qat_plugin.errors import some
from qat_plugin.in_place.flat_view import flat_view
from qat_plugin.in_place.handler import InPlace
from qat_plugin.in_place.slots import READS, WRITES, Slot, numbered_calls, part_of, slot_of_all_calls
from qat_plugin.layers.activation import ActivationQuantizer, Quantizer
from qat_plugin.layers.dormancy import DORMANT
from qat_plugin.layers.lookup import without_quantization
from qat_plugin.layers.plans import MARK, REMEDY, Entry, OtherPlanError, decoded, encoded, require_same_target
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.tracing.bodies import is_glue
from qat_plugin.tracing.call_paths import kept_calls
from qat_plugin.tracing.graph import Graph, Tensor
from qat_plugin.tracing.handlers import HANDLER, handler_of
from qat_plugin.tracing.importing import keeps_quantization
from qat_plugin.tracing.keras_private import direct_sublayers, own_variables, sublayers, trained_by
from qat_plugin.tracing.saving import WeightsFile

# A layer, and the label of a quantizer or a wrapper at it.
Place = tuple[keras.Layer, str]


@dataclass(frozen=True, eq=False)
class _SavedQuantizer:
    entries: dict[str, Any]

    @cached_property
    def plan(self) -> Entry | None:
        """None for one with a fixed range."""
        return decoded(self.entries[MARK])[0] if MARK in self.entries else None

    def fits(self, quantizer: Quantizer) -> bool:
        if not isinstance(quantizer, ActivationQuantizer):
            return self.plan is None
        return self.plan == quantizer.planned() or quantizer.lacks_width_of(self.entries)


class BlocksByKey:
    """`members` are a model's `members_in_files`. `saved_path` gives the file's path for one of theirs, or None."""

    def __init__(self, file: WeightsFile, members: dict[str, Any], saved_path: Callable[[str], str | None]) -> None:
        self._file, self._model = file, members[""]
        # By its path in the model: an optimizer, and its path in the file.
        self._optimizers = {
            path: (member, saved)
            for path, member in members.items()
            if isinstance(member, keras.Optimizer) and member.built and (saved := saved_path(path)) is not None
        }
        # Of each layer's handler: the path in the model, the path in the file, and what the file says is there.
        self._own_paths: dict[keras.Layer, str] = {}
        self._saved_paths: dict[keras.Layer, str] = {}
        self._saved_plans: dict[keras.Layer, Entry] = {}
        for path, layer in members.items():
            own = f"{path}/{HANDLER}".lstrip("/")
            if isinstance(layer, InPlace | keras.Optimizer) or (saved := saved_path(own)) is None:
                continue
            self._own_paths[layer], self._saved_paths[layer] = own, saved
            if MARK in file.keys(saved):
                (self._saved_plans[layer],) = decoded(file.entry(saved, MARK))
        self._handlers: dict[keras.Layer, InPlace] = {
            x: handler_of(x) for x in self._own_paths if handler_of(x) is not None
        }
        self._taken: dict[Quantizer, _SavedQuantizer] = {}
        self.dormant: list[str] = []

    @property
    def differs(self) -> bool:
        if self._saved_plans != {layer: handler.plan() for layer, handler in self._handlers.items()}:
            return True
        for (layer, label), member in self._own.items():
            path, key = self._saved_paths[layer], f"{label}|{MARK}"
            if isinstance(member, ActivationQuantizer):
                saved = decoded(self._file.entry(path, key)) if key in self._file.keys(path) else None
                if saved != [member.planned()]:
                    return True
        if not any(_has_ops_that_train(layer) for layer in self._handlers):
            return False
        return any(0 < len(self._file.keys(saved)) < len(own.variables) for own, saved in self._optimizers.values())

    @property
    def is_any_gone(self) -> bool:
        return not set(self._saved_quantizers.values()) <= set(self._taken.values())

    def entries(self, *, has_same_settings: bool) -> dict[str, dict[str, Any]]:
        """What the file would hold for the handlers had it been saved from this model, by path."""
        self._require_same_kernels(has_same_settings)
        self._find_quantizers()
        given = {}
        for layer, handler in self._handlers.items():
            entries = {MARK: encoded([handler.plan()])}
            for label, member in handler.stateful():
                entries |= {f"{label}|{key}": value for key, value in self._entries_for(layer, label, member).items()}
            given[self._own_paths[layer]] = entries
        return given

    def optimizer_entries(self, but: keras.Optimizer | None = None) -> dict[str, dict[str, Any]]:
        """What the file would hold for the optimizers, by path. `entries` must have been called."""
        given: dict[str, dict[str, Any]] = {}
        for path, (optimizer, saved_path) in self._optimizers.items():
            if optimizer is not but:
                readings = (self._saved_as(trained_by(optimizer), with_ops) for with_ops in (True, False))
                given |= optimizer_entries(self._file.read(saved_path), optimizer, path, *readings)
        return given

    def _saved_as(self, variables: list[keras.Variable], with_ops: bool) -> Iterator[SavedVariables]:
        """An optimizer may train only some layers, as a GAN's does. Each is the largest whose variables come next."""
        owned = {layer: list(map(id, layer.trainable_variables)) for layer in self._own_paths}
        ids, start = list(map(id, variables)), 0
        found: Variables = []
        while start < len(ids):
            coming = [layer for layer, own in owned.items() if own and ids[start : start + len(own)] == own]
            layer = max(coming, key=lambda layer: len(owned[layer]), default=None)
            found += [variables[start]] if layer is None else self.trained_variables(layer, with_ops)
            start += 1 if layer is None else len(owned[layer])
        yield SavedVariables("", 0, found)

    def trained_variables(self, layer: keras.Layer, with_ops: bool) -> Variables:
        """The layer's, in the order that they had in the file. None is a learned scale that is gone.

        On Keras 3.12, files of format 3 are without the scales at the `keras.ops` calls of a Functional model.
        """
        inside = set(sublayers(layer))
        gains = {saved: own.trainable_variables for own, saved in reversed(self._taken.items()) if own in inside}
        seen: set[_SavedQuantizer] = set()

        def walk(owner: keras.Layer) -> Iterator[keras.Variable | None]:
            yield from (variable for variable in own_variables(owner) if variable.trainable)
            for inner in direct_sublayers(owner):
                if not isinstance(inner, InPlace):
                    yield from walk(inner)
            if isinstance(owner, keras.Function) and not with_ops:
                return
            for label in sorted(self._saved_labels(owner), key=lambda label: self._rank(owner, label)):
                saved = self._saved_quantizers.get((owner, label))
                if saved is None:
                    yield from self._own[owner, label].trainable_variables
                elif saved not in seen and saved.plan and saved.plan["learned"] and owner.trainable:
                    seen.add(saved)
                    yield from gains.get(saved, [None])

        return list(walk(layer))

    def _rank(self, owner: keras.Layer, label: str) -> tuple[bool, bool, int]:
        """A handler tracks its quantizers, its wrappers and then its glue, each in the order of the calls."""
        order = self._order.get((owner, label), 0)
        return is_glue(label), (owner, label) not in self._saved_quantizers, order

    def _saved_labels(self, layer: keras.Layer) -> list[str]:
        return list(self._labels_today(layer).values())

    def _labels_today(self, layer: keras.Layer) -> dict[str, str]:
        """From the file's labels. A part may have an automatic name, which Keras numbers by process."""
        saved = self._saved_plans[layer]["labels"] if layer in self._saved_plans else []
        own = [label for label, _ in self._handlers[layer].stateful()] if layer in self._handlers else []
        parts = [{_part_in(label) for label in side if not is_glue(label)} for side in (saved, own)]
        renamed = translation(Names(parts[0], ()), Names(parts[1], ()))
        labels = {}
        for label in saved:
            part = _part_in(label)
            labels[label] = renamed.get(part, part) + label.removeprefix(part)
        return labels

    @cached_property
    def _own(self) -> dict[Place, Any]:
        return {
            (layer, label): member for layer, handler in self._handlers.items() for label, member in handler.stateful()
        }

    @cached_property
    def _saved(self) -> dict[Place, dict[str, Any]]:
        found: dict[Place, dict[str, Any]] = {}
        for layer in self._saved_plans:
            labels = self._labels_today(layer)
            found |= {(layer, label): {} for label in labels.values()}
            for key, value in self._file.read(self._saved_paths[layer]).items():
                label, is_of_a_member, own_key = key.rpartition("|")
                if is_of_a_member:
                    found[layer, labels[label]][own_key] = value
        return found

    @cached_property
    def _saved_quantizers(self) -> dict[Place, _SavedQuantizer]:
        """A quantizer that stands in several slots is saved at each, with the same values."""
        distinct: dict[Any, _SavedQuantizer] = {}
        found = {}
        for place, entries in self._saved.items():
            if slot_of_all_calls(place[1]) is not None:
                values = tuple((key, np.asarray(entries[key]).tobytes()) for key in sorted(entries))
                found[place] = distinct.setdefault(values, _SavedQuantizer(entries))
        return found

    def _require_same_kernels(self, has_same_settings: bool) -> None:
        saved = [place for place in self._saved if place not in self._saved_quantizers]
        own = [place for place, member in self._own.items() if isinstance(member, KernelWrapper)]
        if extra := [layer.name for layer, label in saved if (layer, label) not in own]:
            raise OtherPlanError(f"The file quantizes {some(extra)}, and this model does not. {REMEDY}")
        lacking = [layer.name for layer, label in own if (layer, label) not in self._saved]
        # Unless the file says otherwise, a rule skipped them.
        if lacking and not has_same_settings:
            raise OtherPlanError(f"This model quantizes {some(lacking)}, and the file does not. {REMEDY}")

    def _find_quantizers(self) -> None:
        places_of: dict[Quantizer, list[Place]] = defaultdict(list)
        for place, member in self._own.items():
            if isinstance(member, Quantizer):
                places_of[member].append(place)
        if bool(places_of) != bool(self._saved_quantizers):
            raise OtherPlanError(f"Only one of the file and this model has quantized activations. {REMEDY}")
        require_same_target(
            [saved.plan for saved in self._saved_quantizers.values() if saved.plan],
            [quantizer.planned() for quantizer in places_of if isinstance(quantizer, ActivationQuantizer)],
        )
        # A slot counts before the tensors at it.
        saved_on: dict[Place | Tensor, list[_SavedQuantizer]] = defaultdict(list)
        for place, saved in self._saved_quantizers.items():
            for key in place, *self._tensors_at(place):
                saved_on[key].append(saved)
        keys_of: dict[Quantizer, list[Place | Tensor]] = {}
        for quantizer, places in places_of.items():
            slots = [each for place in places for each in _with_all_calls(place)]
            keys_of[quantizer] = [*slots, *(tensor for place in places for tensor in self._tensors_at(place))]
        self._taken = match_quantizers(keys_of, saved_on, self._root, _SavedQuantizer.fits, each_once=False)
        self.dormant += [quantizer.name for quantizer in places_of if quantizer not in self._taken]

    def _entries_for(self, layer: keras.Layer, label: str, member: Any) -> dict[str, Any]:
        if member in self._taken:
            return self._taken[member].entries
        if isinstance(member, KernelWrapper):
            if (layer, label) in self._saved:
                return self._saved[layer, label]
            self.dormant.append(member.name)
        entries: dict[str, Any] = {}
        member.save_own_variables(entries)
        return entries | {DORMANT: 1}

    @cached_property
    def _graph(self) -> Graph:
        return without_quantization(flat_view(self._model))

    @cached_property
    def _slots(self) -> dict[Place, list[Tensor]]:
        """The tensors at each slot that a layer could have, in the order of the calls."""
        tensors: dict[Place, list[Tensor]] = defaultdict(list)
        for node, number in numbered_calls(self._graph).items():
            *blocks, call = calls = kept_calls(node)
            layer, prefix = (blocks[-1].op, f"{call.key} ") if is_glue(call.key) else (call.op, "")
            part = part_of(node, calls)
            for side, own in (READS, node.inputs), (WRITES, node.outputs):
                tensors[layer, prefix + part] = []
                for position, tensor in enumerate(own):
                    for slot in {Slot(part, side, position), Slot(part, side, position, number.call, number.repeat)}:
                        tensors[layer, prefix + slot.label].append(tensor)
        return dict(tensors)

    @cached_property
    def _order(self) -> dict[Place, int]:
        return {place: index for index, place in enumerate(self._slots)}

    def _tensors_at(self, place: Place) -> list[Tensor]:
        """A model that is loaded alone does not show all the calls that it had inside another."""
        return next((self._slots[each] for each in _with_all_calls(place) if each in self._slots), [])

    def _root(self, tensor: Tensor) -> Tensor:
        """The tensor that has the values first, which later calls may only have moved."""
        while (node := self._graph.producer.get(tensor)) is not None and keeps_quantization(node):
            tensor = node.inputs[0]
        return tensor


def _has_ops_that_train(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.Function) and bool(handler_of(layer).trainable_variables)


def _part_in(label: str) -> str:
    slot = slot_of_all_calls(label)
    return label if slot is None else slot.rsplit(" ", 2)[0]


def _with_all_calls(place: Place) -> list[Place]:
    layer, label = place
    return [place, (layer, slot_of_all_calls(label) or label)]
