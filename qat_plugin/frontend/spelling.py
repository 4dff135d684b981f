"""Break calls into steps of one op each, so that quantizers fit between them, and put the calls back together.

The last step has the call's name, and records which steps read the call's arguments. One step holds the original layer.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import keras
from keras import tree

from qat_plugin.frontend.call import Call
from qat_plugin.frontend.copying import Copier
from qat_plugin.frontend.graph import Graph, Node, Part, Tensor, fresh_name, like, mask_of
from qat_plugin.frontend.spellings import recipe_for
from qat_plugin.frontend.steps import Step

_CALL = "call"


def spell_out(graph: Graph, is_wanted: Callable[[Node], bool]) -> Graph:
    speller = _Speller(graph)
    return graph.with_nodes(
        [step for node in graph.nodes for step in (is_wanted(node) and speller.steps(node)) or [node]]
    )


class _Speller:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._taken, self._copier = graph, graph.names(), Copier(share_weights=True)
        # Calls of one layer share their steps if they have the same form.
        self._made: dict[tuple[str, str, str], keras.Layer] = {}

    def steps(self, whole: Node) -> list[Node]:
        recipe, result = recipe_for(whole), whole.outputs[0]
        leaves = tree.flatten((whole.args, whole.kwargs))
        is_plain = all(x is None or isinstance(x, Tensor | bool | int | float) for x in leaves)
        is_read = self._graph.consumers[result] or self._graph.returns(result)
        if not (recipe and is_plain and is_read and all("float" in x.dtype for x in (whole.inputs[0], result))):
            return []
        form = repr([(x.shape, mask_of(x) is None) if isinstance(x, Tensor) else x for x in leaves])
        steps: dict[str, Node] = {}

        def add(role: str, kind: str, *inputs: Tensor, **options: Any) -> Tensor:
            if (key := (whole.name, form, role)) not in self._made:
                holds = kind == "scale" or not (role or "scaled" in steps)
                self._made[key] = self._layer(whole, role, kind, options, holds)
            op, argument = self._made[key], inputs[0] if kind == "dropout" else list(inputs)
            output = like(op.compute_output_spec(tree.map_structure(like, argument)), mask_of(inputs[0]) is not None)
            part = Part(whole.name, role) if role else whole.part
            mode = whole.training if kind == "dropout" else None
            steps[role] = Node(op.name, op, (argument,), {}, [output], mode, (*whole.parents, whole), part)
            return output

        if (results := recipe(Call(whole), add)) is None:
            return []
        roles = {node.outputs[0]: role for role, node in steps.items()}
        places = {x: f"{role}/{index}" for role, node in reversed(steps.items()) for index, x in enumerate(node.inputs)}
        arguments = tree.map_structure(lambda x: places[x] if isinstance(x, Tensor) else x, [whole.args, whole.kwargs])
        results = results[: len(whole.outputs)]
        steps[""].op.note(**{_CALL: json.dumps([*arguments, [roles[x] for x in results]])})
        same = dict(zip(results, whole.outputs, strict=True))
        return [replace(node.reading(same), outputs=[same.get(x, x) for x in node.outputs]) for node in steps.values()]

    def _layer(self, whole: Node, role: str, kind: str, options: dict[str, Any], holds: bool) -> keras.Layer:
        is_first_form = not any(key[0] == whole.name and not key[2] for key in self._made)
        name = whole.name if is_first_form and not role else fresh_name(f"{whole.name}.{role or 'again'}", self._taken)
        common = {"name": name, "dtype": getattr(whole.op, "dtype_policy", whole.outputs[0].dtype)}
        if kind == "dropout":
            return keras.layers.Dropout(**options, **common)
        step = Step(kind, options, self._copier(whole.op) if holds else None, ends=not role, **common)
        step.activity_regularizer = None if role else getattr(whole.op, "activity_regularizer", None)
        return step


def with_calls_put_back(graph: Graph) -> Graph:
    """Undo `spell_out` in a graph without quantizers."""
    wholes = {
        node: _whole(graph, node) for node in graph.nodes if isinstance(node.op, Step) and _CALL in node.op.record
    }
    theirs = {x for whole in wholes.values() for x in whole.outputs}
    return graph.with_nodes(
        [wholes.get(x, x) for x in graph.nodes if x in wholes or not theirs.intersection(x.outputs)]
    )


def _whole(graph: Graph, last: Node) -> Node:
    def step(role: str) -> Node:
        return next(node for node in _nearest_first(graph, last) if not role or _role(node) == role)

    def argument(leaf: Any) -> Any:
        role, _, index = leaf.partition("/") if isinstance(leaf, str) else ("", "", "")
        return step(role).inputs[int(index)] if index else leaf

    *arguments, results = json.loads(last.op.record[_CALL])
    args, kwargs = tree.map_structure(argument, arguments)
    layer = last.op.layer or step("scaled").op.layer
    return replace(last, op=layer, args=tuple(args), kwargs=kwargs, outputs=[step(x).outputs[0] for x in results])


def _role(node: Node) -> str | None:
    """The role of a step. Dropout is a stock layer, which cannot record one."""
    return "dropout" if type(node.op) is keras.layers.Dropout else node.part and node.part.role


def _nearest_first(graph: Graph, node: Node) -> Iterator[Node]:
    found = [node]
    for each in found:
        yield each
        found += [source for source in map(graph.producer.get, each.inputs) if source and source not in found]
