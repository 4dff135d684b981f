"""Put parts in the place of the calls that the table has a row for."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

from keras import tree

from qat_plugin.decompose.builders import LAST, PartBuilder
from qat_plugin.decompose.table import Stage, decomposition_of
from qat_plugin.tracing.graph import Graph, Node, Part, fresh_name, stand_ins
from qat_plugin.tracing.history import recorded_graph
from qat_plugin.tracing.keras_private import maker
from qat_plugin.tracing.penalties import with_activity_penalty


def is_split(node: Node) -> bool:
    """Whether `quantize` splits it for every target, unless a rule skips it."""
    return decomposition_of(node, Stage.KERNELS) is not None


class Splitter:
    """Opens the layers of `Stage.KERNELS` for the tracer, which puts the whole's name before those of the parts."""

    def __init__(self) -> None:
        self._shared: dict[Any, dict[Hashable, Any]] = defaultdict(dict)

    def __call__(self, node: Node) -> Graph | None:
        row = decomposition_of(node, Stage.KERNELS)
        if row is None:
            return None
        args, kwargs = stand_ins((node.args, node.kwargs))
        parts = PartBuilder(replace(node, args=args, kwargs=kwargs), self._shared[node.op], name_for=lambda role: role)
        results = row.split(parts)
        body = recorded_graph(parts.whole.inputs, results)
        namesake = parts.once("namesake", lambda: maker(body.outputs[0])) if row.keeps_name else None

        def with_role(call: Node) -> Node:
            if call.op not in parts.roles:
                return call
            name = "" if call.op is namesake else call.name
            return replace(call, name=name, part=Part("", parts.roles[call.op]))

        body = body.with_nodes([with_role(call) for call in body.nodes])
        return body if row.hands_on_penalty(node.op) else with_activity_penalty(body, node)


def split(graph: Graph, stage: Stage, is_wanted: Callable[[Node], bool]) -> Graph:
    """Apply one of the stages after `Stage.KERNELS`. Whatever is wanted is split as far as that stage goes."""
    shared: dict[Any, dict[Hashable, Any]] = defaultdict(dict)
    taken = graph.names()
    inherited: set[str] = set()

    def name_for(whole: Node, role: str) -> str:
        if role == LAST and whole.name not in inherited:
            inherited.add(whole.name)
            return whole.name
        return fresh_name(f"{whole.name}.{role or 'again'}", taken)

    def parts_of(whole: Node) -> list[Node] | None:
        row = decomposition_of(whole, stage)
        if row is None:
            return None
        parts = PartBuilder(whole, shared[whole.op], partial(name_for, whole))
        results = row.split(parts)
        if results is None:
            return None
        # The whole's readers stay as they are, because the parts write its own tensors.
        same = dict(zip(tree.flatten(results), whole.outputs, strict=True))
        calls = [replace(call.reading(same), outputs=[same.get(x, x) for x in call.outputs]) for call in parts.nodes]
        return [part for call in calls for part in parts_of(call) or [call]]

    def is_read(node: Node) -> bool:
        """The part that gives the first result records the call, and a graph drops what nothing reads."""
        return bool(graph.consumers[node.outputs[0]]) or graph.returns(node.outputs[0])

    candidates = [node for node in graph.nodes if decomposition_of(node, stage)]
    found = {node: parts_of(node) if is_read(node) and is_wanted(node) else None for node in candidates}
    # A name stands for one layer, so a layer is split in all its calls or in none.
    left_whole = {node.name for node, parts in found.items() if parts is None}
    replacements = {node: parts for node, parts in found.items() if parts and node.name not in left_whole}
    return graph.with_nodes([part for node in graph.nodes for part in replacements.get(node, [node])])
