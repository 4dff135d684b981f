"""Record what a flat model has only the pieces of: a nested model, a block, or a layer that was split.

Such a *group* is recorded in plain values, which one of the model's layers saves. It names its layers, and for each of
its calls, the calls inside it that read its inputs and give its outputs.
"""

import itertools
import json
from collections import Counter, defaultdict
from typing import Any

import keras
from keras import tree

from qat_plugin.layers.widening import Widenable
from qat_plugin.tracing.graph import Graph, Node, Tensor
from qat_plugin.tracing.saving import without_fixed_mode
from qat_plugin.tracing.tracer import functional_of

# By name. "layers" has each layer's own name with its name in the flat model, and "calls" has "inputs" and "outputs".
# A tensor is the name of a call inside, the number of that call, and a position among that call's inputs or outputs.
# A nested model also has "inputs" and "outputs" itself, which show how those are packed.
Groups = dict[str, dict[str, Any]]
_SIDES = "inputs", "outputs"
_GROUPS = "groups"


def record_groups(qmodel: keras.Model, groups: Groups) -> None:
    """In a layer's config, they last through any file and any clone. As text, Keras does not search them for layers."""
    for layer in _recording_layers(qmodel)[:1]:
        layer.note(**{_GROUPS: json.dumps(groups) if groups else None})


def recorded_groups(qmodel: keras.Model) -> Groups:
    texts = (layer.record[_GROUPS] for layer in _recording_layers(qmodel) if _GROUPS in layer.record)
    return json.loads(next(texts, "{}"))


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
                group[side] = tree.map_structure(lambda _: 0, structure)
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
