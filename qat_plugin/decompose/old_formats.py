"""File formats 1 and 2 do not record parts. This gives their graphs the records that a model has today.

It cannot be done in `from_config`: a part is known only by the names of its neighbours, and most are stock layers.
"""

from collections.abc import Collection
from dataclasses import replace

from keras import layers

from qat_plugin.tracing.graph import Graph, Node, Part
from qat_plugin.tracing.parts import OUTPUT_NAME, without_name_carriers
from qat_plugin.versioning import Versioned

_OF_ATTENTION = "query", "key", "value", "gate", "gating", "attention", "attention_output"


def with_parts_of_old_formats(graph: Graph) -> Graph:
    """An old model may be nested in a new one, so each model is judged by its own layers."""
    old_models = {_model_of(node) for node in graph.nodes if _has_no_record(node)}
    if not old_models:
        return graph
    names = {node.name.removesuffix(".inner") for node in graph.nodes}

    def migrated(node: Node) -> Node:
        if node.part or _model_of(node) not in old_models:
            return node
        return replace(node, part=_part_by_name(node, names, graph.output_names or ()))

    return without_name_carriers(graph.with_nodes([migrated(node) for node in graph.nodes]))


def _model_of(node: Node) -> str:
    return node.parents[-1].name if node.parents else ""


def _has_no_record(node: Node) -> bool:
    return isinstance(node.op, Versioned) and "parts_unrecorded" in node.op.record


def _part_by_name(node: Node, names: set[str], output_names: Collection[str]) -> Part | None:
    if type(node.op) is layers.Identity and not node.op.autocast and node.name in output_names:
        return Part(f"{node.name}.inner", OUTPUT_NAME)
    whole, _, role = node.name.rpartition(".")
    if role in ("depthwise", "pointwise"):
        has_both = {f"{whole}.depthwise", f"{whole}.pointwise"} <= names
        return Part(whole, role) if has_both else None
    if role in _OF_ATTENTION and f"{whole}.attention" in names:
        return Part(whole, role)
    role = "partial" if role.startswith("partial_") else role
    return Part(whole, role) if role in ("activation", "gate", "partial") and whole in names else None
