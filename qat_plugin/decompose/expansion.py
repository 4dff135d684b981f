"""Expand a call into primitives by its formula.

One primitive holds the original layer. The last has the call's name, and records which of them read its arguments.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras
from keras import tree

from qat_plugin.decompose.builders import LAST, PartBuilder, WholeBuilder
from qat_plugin.decompose.formulas import formula_for
from qat_plugin.decompose.primitives import Step
from qat_plugin.tracing.call import Call
from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.graph import Graph, Node, Tensor, like, mask_of

# The entry of the record. It has the arguments, with "role/index" for each tensor, and the roles of the results.
_CALL = "call"


def applies_to(node: Node) -> bool:
    if formula_for(node) is None:
        return False
    can_be_recorded = all(x is None or isinstance(x, Tensor | bool | int | float) for x in _leaves(node))
    return can_be_recorded and all("float" in x.dtype for x in (node.inputs[0], node.outputs[0]))


def _leaves(node: Node) -> list[Any]:
    return tree.flatten((node.args, node.kwargs))


def split(parts: PartBuilder) -> list[Tensor] | None:
    whole, formula = parts.whole, formula_for(parts.whole)
    assert formula
    # A primitive's options depend on these, so only calls that agree in them can share it.
    variant = repr([(x.shape, mask_of(x) is None) if isinstance(x, Tensor) else x for x in _leaves(whole)])
    calls: dict[str, Node] = {}

    def add(role: str, kind: str, *inputs: Tensor, **options: Any) -> Tensor:
        holds_layer = kind == "scale" or (role == LAST and "scaled" not in calls)
        layer = parts.layer(role, lambda name: _primitive(parts, name, role, kind, options, holds_layer), variant)
        argument = inputs[0] if kind == "dropout" else list(inputs)
        spec = layer.compute_output_spec(tree.map_structure(like, argument))
        result = like(spec, masked=mask_of(inputs[0]) is not None)
        parts.add(role, layer, argument, result, training=whole.training if kind == "dropout" else None)
        calls[role] = parts.nodes[-1]
        return result

    results = formula(Call(whole), add)
    if results is None:
        return None
    results = results[: len(whole.outputs)]
    calls[LAST].op.note(**{_CALL: _recorded(whole, calls, results)})
    return results


def _primitive(
    parts: PartBuilder, name: str, role: str, kind: str, options: dict[str, Any], holds_layer: bool
) -> keras.Layer:
    whole = parts.whole.op
    policy = getattr(whole, "dtype_policy", parts.whole.outputs[0].dtype)
    if kind == "dropout":
        return keras.layers.Dropout(**options, name=name, dtype=policy)
    held = parts.once("held", lambda: Copier(share_weights=True)(whole)) if holds_layer else None
    primitive = Step(kind, options, held, ends=role == LAST, name=name, dtype=policy)
    if role == LAST:
        primitive.activity_regularizer = getattr(whole, "activity_regularizer", None)
    return primitive


def _recorded(whole: Node, calls: dict[str, Node], results: list[Tensor]) -> str:
    places: dict[Tensor, str] = {}
    for role, call in reversed(calls.items()):
        places |= {tensor: f"{role}/{index}" for index, tensor in enumerate(call.inputs)}
    arguments = tree.map_structure(lambda x: places[x] if isinstance(x, Tensor) else x, [whole.args, whole.kwargs])
    roles = {call.outputs[0]: role for role, call in calls.items()}
    return json.dumps([*arguments, [roles[tensor] for tensor in results]])


def join(wholes: WholeBuilder, last: Node) -> Node | None:
    if not (isinstance(last.op, Step) and _CALL in last.op.record):
        return None

    def part(role: str) -> Node:
        return last if role == LAST else next(x for x in _nearest_first(wholes.graph, last) if _role(x) == role)

    def argument(leaf: Any) -> Any:
        if not isinstance(leaf, str):
            return leaf
        role, _, index = leaf.partition("/")
        return part(role).inputs[int(index)]

    *arguments, results = json.loads(last.op.record[_CALL])
    args, kwargs = tree.map_structure(argument, arguments)
    layer = last.op.layer or part("scaled").op.layer
    outputs = [part(role).outputs[0] for role in results]
    return replace(last, op=layer, args=tuple(args), kwargs=kwargs, outputs=outputs)


def _role(node: Node) -> str | None:
    """Dropout is a stock layer, which cannot record its role."""
    if type(node.op) is keras.layers.Dropout:
        return "dropout"
    return node.part.role if node.part else None


def _nearest_first(graph: Graph, node: Node) -> Iterator[Node]:
    found = [node]
    for each in found:
        yield each
        sources = map(graph.producer.get, each.inputs)
        found += [source for source in sources if source and source not in found]
