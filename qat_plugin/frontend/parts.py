"""How a model remembers which of its layers were split from which, through saving, cloning, cutting and nesting.

The record is in each part's config. A stock layer has no room for one, so a part without weights gets a subclass.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
from keras import layers

from qat_plugin.frontend.graph import Graph, Node, Part
from qat_plugin.versioning import Versioned, serializable

# The role of a layer that only gives an output its name. Its `whole` is the layer that had to give up that name.
OUTPUT_NAME = "output name"
_OF_ATTENTION = "query", "key", "value", "gate", "gating", "attention", "attention_output"


@serializable
class SplitActivation(Versioned, layers.Activation):
    pass


@serializable
class SplitAdd(Versioned, layers.Add):
    pass


@serializable
class SplitMultiply(Versioned, layers.Multiply):
    pass


@serializable
class OutputName(Versioned, layers.Identity):
    pass


_RECORDING = {
    layers.Activation: SplitActivation,
    layers.Add: SplitAdd,
    layers.Multiply: SplitMultiply,
    layers.Identity: OutputName,
}
_STOCK = {own: stock for stock, own in _RECORDING.items()}


def stock_class(op: Any) -> type:
    return _STOCK.get(type(op), type(op))


def write_part(op: Any, part: Part | None) -> None:
    """Changes `op`, which must be a copy."""
    if type(op) in (*_RECORDING, *_STOCK):
        op.__class__ = _RECORDING[stock_class(op)] if part else stock_class(op)
    if isinstance(op, Versioned):
        op.note(part=part and list(part), parts_unrecorded=None)


def read_part(op: Any) -> Part | None:
    return Part(*op.record["part"]) if isinstance(op, Versioned) and "part" in op.record else None


def with_parts_of_old_formats(graph: Graph) -> Graph:
    """File formats 1 and 2 do not record parts, so infer them from the layer names that those formats used."""

    def model_of(node: Node) -> str:
        return node.parents[-1].name if node.parents else ""

    old = {model_of(n) for n in graph.nodes if isinstance(n.op, Versioned) and "parts_unrecorded" in n.op.record}
    if not old:
        return graph
    outputs = set(graph.output_names or ())
    names = {node.name.removesuffix(".inner") for node in graph.nodes}

    def guess(node: Node) -> Part | None:
        if type(node.op) is layers.Identity and not node.op.autocast and node.name in outputs:
            return Part(f"{node.name}.inner", OUTPUT_NAME)
        whole, _, role = node.name.rpartition(".")
        if role in ("depthwise", "pointwise"):
            return Part(whole, role) if {f"{whole}.depthwise", f"{whole}.pointwise"} <= names else None
        if role in _OF_ATTENTION and f"{whole}.attention" in names:
            return Part(whole, role)
        role = "partial" if role.startswith("partial_") else role
        return Part(whole, role) if role in ("activation", "gate", "partial") and whole in names else None

    return graph.with_nodes(
        [replace(node, part=node.part or guess(node)) if model_of(node) in old else node for node in graph.nodes]
    )


def take_weights(variables: Sequence[keras.Variable], sources: Sequence[keras.Variable]) -> None:
    for variable, source in zip(variables, sources, strict=True):
        variable.assign(source)
    note_sources(variables, sources)


def note_sources(variables: Sequence[keras.Variable], sources: Sequence[keras.Variable]) -> None:
    """Remember which original variable each new one replaces, for `unsplit`."""
    for variable, source in zip(variables, sources, strict=True):
        variable.split_from = unsplit(source)


def forget_sources(model: keras.Model) -> None:
    """So that the model does not keep the float one's weights in memory."""
    for variable in model.variables:
        vars(variable).pop("split_from", None)


def unsplit(variable: keras.Variable) -> keras.Variable:
    """The variable of the user's own model that this one stands for."""
    return getattr(variable, "split_from", variable)
