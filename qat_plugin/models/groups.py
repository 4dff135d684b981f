"""Find by its name what a flat model has only the pieces of: a nested model, a block, or a layer that was split.

Such a *group* is recorded in plain values, which are saved with the model. It names its layers, and for each of its
calls, the calls inside it that read its inputs and give its outputs.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
from keras import tree

from qat_plugin.errors import QATError
from qat_plugin.layers.activation import Quantizer
from qat_plugin.tracing.graph import Graph, Node, Tensor
from qat_plugin.tracing.history import first_source, recorded_graph
from qat_plugin.tracing.keras_private import calls_of, maker, set_own_trainable
from qat_plugin.tracing.parts import OUTPUT_NAME, read_part
from qat_plugin.tracing.saving import without_fixed_mode

# By name: {"layers": [[its own name, its name in the flat model]], "calls": [{"inputs": [...], "outputs": [...]}]}.
# A tensor is [the name of a call inside, the number of that call, the position among that call's inputs or outputs].
Groups = dict[str, dict[str, Any]]
_SIDES = "inputs", "outputs"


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
    def __init__(self, model: keras.Model, groups: Groups) -> None:
        self._groups = groups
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
        if name not in self._groups:
            return own if own is not None and own.weights else self._carriers.get(name, own)
        view = LayerGroup(name, self, own)
        is_all = own is not None and len(view.weights) == len(own.weights) and self._gives_the_output(own, name)
        return own if is_all else view

    def _gives_the_output(self, layer: keras.Layer, name: str) -> bool:
        is_computed = self._groups[name]["calls"][0]["outputs"][0] is not None
        return is_computed and self._tensor(name, 0, "outputs", 0) is tree.flatten(layer.output)[0]

    def members(self, name: str) -> Iterator[tuple[str, keras.Layer]]:
        for own_name, flat_name in self._groups[name]["layers"]:
            if flat_name is None:
                yield own_name, keras.layers.Identity(name=own_name)
            elif (member := self._own_layer(name) if flat_name == name else self.layer(flat_name)) is not None:
                yield own_name, member

    def tensors(self, name: str, side: str) -> list[Tensor]:
        """Those of its first call, as for any Keras layer."""
        return [self._tensor(name, 0, side, index) for index in range(len(self._groups[name]["calls"][0][side]))]

    def _tensor(self, group: str, number: int, side: str, index: int) -> Tensor:
        reference = self._groups[group]["calls"][number][side][index]
        if reference is None:
            raise QATError(
                f"The quantized model does not compute {side} {index} of {group!r}, as nothing reads it. Cut the "
                "float model there, and quantize that."
            )
        name, number, index = reference
        if name in self._groups and name != group:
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
        return _alone_if_one(self.inputs)

    @property
    def output(self) -> Any:
        return _alone_if_one(self.outputs)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        def visit(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return node.op(*args, **kwargs)

        return _alone_if_one(recorded_graph(self.inputs, self.outputs).run(tree.flatten(inputs), visit))


def _alone_if_one(tensors: list[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 else tensors
