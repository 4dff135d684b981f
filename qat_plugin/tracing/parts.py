"""How a model remembers which of its layers were split from which, through saving, cloning, cutting and nesting.

The record is in each part's config. A stock layer has no room for one, so a part without weights gets a subclass.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
from keras import layers

from qat_plugin.tracing.graph import Graph, Part
from qat_plugin.versioning import Versioned, serializable

# The role of a layer that only gives an output its name. Its `whole` is the layer that had to give up that name.
OUTPUT_NAME = "output name"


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
        op.note(part=list(part) if part else None, parts_unrecorded=None)


def read_part(op: Any) -> Part | None:
    return Part(*op.record["part"]) if isinstance(op, Versioned) and "part" in op.record else None


def without_name_carriers(graph: Graph) -> Graph:
    """Drop the layers that `rebuild` adds only to carry an output's name, and give that name back."""
    sources, displaced = {}, {}
    for tensor, wanted in zip(graph.outputs, graph.output_names or (), strict=False):
        node = graph.producer.get(tensor)
        if node and node.name == wanted and (other := node.whole_if(OUTPUT_NAME)) is not None:
            sources[tensor] = node.inputs[0]
            displaced[other] = wanted
    if not sources:
        return graph
    nodes = [replace(node, name=displaced.get(node.name, node.name)) for node in graph.nodes]
    return graph.with_nodes(nodes, sources)


def take_weights(variables: Sequence[keras.Variable], sources: Sequence[keras.Variable]) -> None:
    for variable, source in zip(variables, sources, strict=True):
        variable.assign(source)
        variable.regularizer = source.regularizer
        variable.constraint = source.constraint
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
