"""Find by its name what a flat model has only the pieces of: a nested model, a block, or a layer that was split.

Such a *group* is recorded in plain values, which one of the model's layers saves. It names its layers, and for each of
its calls, the calls inside it that read its inputs and give its outputs.
"""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
from keras import tree

from qat_plugin.errors import QATError
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.widening import Widenable
from qat_plugin.tracing.graph import Graph, Node, Tensor, tensors_in
from qat_plugin.tracing.history import first_source, recorded_graph
from qat_plugin.tracing.keras_private import calls_of, maker, set_own_trainable
from qat_plugin.tracing.modes import FixedMode, heeds_mode
from qat_plugin.tracing.parts import OUTPUT_NAME, read_part
from qat_plugin.tracing.saving import without_fixed_mode
from qat_plugin.tracing.tracer import functional_of

# By name. "layers" has each layer's own name with its name in the flat model, and "calls" has "inputs" and "outputs".
# A tensor is the name of a call inside, the number of that call, and a position among that call's inputs or outputs.
# A nested model also has "inputs" and "outputs" itself, which say in JSON how those are packed.
Groups = dict[str, dict[str, Any]]
_SIDES = "inputs", "outputs"
_GROUPS = "groups"


def record_groups(qmodel: keras.Model, groups: Groups) -> None:
    """In a layer's config, they last through any file and any clone."""
    for layer in _recording_layers(qmodel)[:1]:
        layer.note(**{_GROUPS: groups or None})


def recorded_groups(qmodel: keras.Model) -> Groups:
    return next((layer.record[_GROUPS] for layer in _recording_layers(qmodel) if _GROUPS in layer.record), {})


def _recording_layers(qmodel: keras.Model) -> list[Any]:
    return [layer for layer in map(without_fixed_mode, qmodel.layers) if isinstance(layer, Widenable)]


def groups_in(graph: Graph) -> Groups:
    inside = _calls_inside(graph)
    numbers, counts = {}, Counter[tuple[str, bool]]()
    for call in dict.fromkeys(call for node in graph.nodes for call in _nesting(node)):
        kind = call.name, call in inside
        numbers[call] = counts[kind]
        counts[kind] += 1

    def reference(whole: Node, side: str, tensor: Tensor) -> list[Any] | None:
        for call in inside[whole]:
            for position, own in enumerate(getattr(call, side)):
                if own is tensor:
                    return [call.name, numbers[call], position]
        return None

    groups: Groups = {}
    for whole, calls in inside.items():
        group = groups.setdefault(whole.name, {"layers": _layers_of(whole, calls), "calls": []})
        if (model := functional_of(whole.op)) is not None:
            for side, structure in zip(_SIDES, (model.input, model.output), strict=True):
                group[side] = json.dumps(tree.map_structure(lambda _: 0, structure))
        group["calls"].append({side: [reference(whole, side, x) for x in getattr(whole, side)] for side in _SIDES})
    return groups


def _nesting(node: Node) -> list[Node]:
    """The groups around a node, and then the call that the flat model makes: the node's, or that of a kept block."""
    calls = [*node.parents, node]
    last = next(index for index, call in enumerate(calls) if call.kept or call is node)
    # A part that has its whole's name may be split again.
    wholes = {call.name: call for call in reversed(calls[:last])}
    return [*reversed(wholes.values()), calls[last]]


def _calls_inside(graph: Graph) -> dict[Node, list[Node]]:
    inside: dict[Node, dict[Node, None]] = defaultdict(dict)
    for node in graph.nodes:
        calls = _nesting(node)
        for whole, call in itertools.pairwise(calls):
            inside[whole][call] = None
    for whole, calls_in_it in inside.items():
        # A kernel whose activation was split off keeps its own call, which has no parent.
        readers = (node for tensor in whole.inputs for node in graph.consumers[tensor])
        namesakes = dict.fromkeys(node for node in readers if node.name == whole.name)
        inside[whole] = namesakes | calls_in_it
    return {whole: list(calls) for whole, calls in inside.items()}


def _layers_of(whole: Node, calls: list[Node]) -> list[list[str | None]]:
    """A nested model lists the layers that it had, in their order. Its input layers are not in the flat model."""
    names = {id(call.op): call.name for call in calls if isinstance(call.op, keras.Layer)}
    if isinstance(whole.op, keras.Model):
        return [[layer.name, names.get(id(layer))] for layer in whole.op.layers]
    return [[name.removeprefix(f"{whole.name}."), name] for name in dict.fromkeys(names.values())]


class GroupFinder:
    def __init__(self, model: keras.Model) -> None:
        self._groups = recorded_groups(model)
        self._ops: dict[str, list[Any]] = defaultdict(list)
        for op in model.operations:
            self._ops[without_fixed_mode(op).name].append(op)
        # A layer may have handed its name to one that only names an output.
        self._carriers = {}
        for op in model.operations:
            part = read_part(op)
            if part and part.role == OUTPUT_NAME:
                self._carriers[op.name] = op
                self._ops[op.name] = self._ops.pop(part.whole, [])

    def layer(self, name: str) -> keras.Layer | None:
        """The model's own layer if that is all there is to the name, and otherwise a view of the group."""
        own = self._own_layer(name)
        if not self._is_group(name):
            return own if own is not None and own.weights else self._carriers.get(name, own)
        is_alone = [member for _, member in self._groups[name]["layers"]] == [name]
        return own if is_alone else LayerGroup(name, self, own)

    def _is_group(self, name: str) -> bool:
        """A cut may have taken layers from it, or a move to another target may have joined its parts."""
        if name not in self._groups:
            return False
        members = [member for _, member in self._groups[name]["layers"] if member is not None]
        return all(self._ops.get(member) or (member != name and self._is_group(member)) for member in members)

    def members(self, name: str) -> Iterator[tuple[str, keras.Layer]]:
        for own_name, flat_name in self._groups[name]["layers"]:
            if flat_name is None:
                yield own_name, keras.layers.Identity(name=own_name)
            elif (member := self._own_layer(name) if flat_name == name else self.layer(flat_name)) is not None:
                yield own_name, member

    def tensors(self, name: str, side: str) -> list[Tensor]:
        """Those of its first call, as for any Keras layer."""
        return [self._tensor(name, 0, side, index) for index in range(len(self._groups[name]["calls"][0][side]))]

    def packed(self, name: str, side: str, values: list[Any]) -> Any:
        structure = json.loads(self._groups[name].get(side, "null"))
        if isinstance(structure, dict):
            return tree.pack_sequence_as(structure, values)
        return values[0] if len(values) == 1 else values

    def _tensor(self, group: str, number: int, side: str, index: int) -> Tensor:
        reference = self._groups[group]["calls"][number][side][index]
        if reference is None:
            raise QATError(
                f"The quantized model does not compute {side} {index} of {group!r}, as nothing reads it. Cut the "
                "float model there, and quantize that."
            )
        name, number, index = reference
        if name != group and self._is_group(name):
            return self._tensor(name, number, side, index)
        call = [call for op in self._ops[name] for call in calls_of(op)][number]
        if side == "outputs":
            return call.outputs[index]
        tensor = call.input_tensors[index]
        while isinstance(maker(tensor), Quantizer):
            tensor = first_source(tensor)
        return tensor

    def _own_layer(self, name: str) -> keras.Layer | None:
        return next((op for op in self._ops.get(name, ()) if isinstance(op, keras.Layer)), None)


@dataclass(frozen=True)
class _Source:
    finder: GroupFinder
    namesake: keras.Layer | None
    by_name: dict[str, keras.Layer]


class LayerGroup(keras.Model):
    """A view of some layers of a quantized model. What it lacks, it has from the part that took its name."""

    def __init__(self, name: str, finder: GroupFinder, namesake: keras.Layer | None) -> None:
        super().__init__(name=name, dtype="float32", autocast=False)
        members = dict(finder.members(name))
        self.members = list(members.values())
        self._source = _Source(finder, namesake, members)
        weighted = [layer for layer in members.values() if layer.weights]
        set_own_trainable(self, any(layer.trainable for layer in weighted or members.values()))
        self.built = True

    def __getattr__(self, name: str) -> Any:
        source = vars(self).get("_source")
        if source and source.namesake is not None and not name.startswith("_"):
            return getattr(source.namesake, name)
        # On torch, sublayers are found through `Module.__getattr__`.
        if inherited := getattr(super(), "__getattr__", None):
            return inherited(name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        source = vars(self).get("_source")
        if name == "trainable" and source:
            # TensorFlow would skip a value that the group has already, although some of its layers may differ.
            set_own_trainable(self, bool(value))
            for layer in self.members:
                layer.trainable = value
        else:
            super().__setattr__(name, value)

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.Layer:
        if index is None and name in self._source.by_name:
            return self._source.by_name[name]
        return super().get_layer(name, index)

    @property
    def inputs(self) -> list[Tensor]:
        return self._source.finder.tensors(self.name, "inputs")

    @property
    def outputs(self) -> list[Tensor]:
        return self._source.finder.tensors(self.name, "outputs")

    @property
    def input(self) -> Any:
        return self._source.finder.packed(self.name, "inputs", self.inputs)

    @property
    def output(self) -> Any:
        return self._source.finder.packed(self.name, "outputs", self.outputs)

    @property
    def input_shape(self) -> Any:
        return tree.map_structure(lambda tensor: tensor.shape, self.input)

    @property
    def output_shape(self) -> Any:
        return tree.map_structure(lambda tensor: tensor.shape, self.output)

    def __call__(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        """A model that is built on the group gets its layers, and so can be saved and exported."""
        if tensors_in((args, kwargs)):
            return self._run(tree.flatten((args, kwargs)), fixed_mode=training)
        return super().__call__(tree.flatten((args, kwargs)), training=training)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self._run(tree.flatten(inputs), fixed_mode=None)

    def _run(self, inputs: list[Any], fixed_mode: bool | None) -> Any:
        def visit(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            op = node.op
            # Ranges follow the mode of the whole model.
            if fixed_mode is not None and heeds_mode(op) and not isinstance(op, Quantizer | FixedMode):
                op = FixedMode(op, fixed_mode)
            return op(*args, **kwargs)

        results = recorded_graph(self.inputs, self.outputs).run(inputs, visit)
        return self._source.finder.packed(self.name, "outputs", results)
