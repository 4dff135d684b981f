"""Split a layer that is quantized in place as `quantize` split it in the flat graph, on the layer's own variables."""

import contextlib
from dataclasses import replace
from typing import Any

import keras
from keras import tree

from qat_plugin.decompose.splitting import Splitter
from qat_plugin.in_place.slots import relative
from qat_plugin.layers.batch_norm import training_class
from qat_plugin.layers.lookup import layers_of
from qat_plugin.planning.schemes import Rule, exactly
from qat_plugin.planning.settings import Settings
from qat_plugin.planning.support import Target
from qat_plugin.planning.unfusing import unfuse
from qat_plugin.tracing.blocks import Untraceable, open_block
from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.graph import Graph, Node
from qat_plugin.tracing.parts import unsplit
from qat_plugin.tracing.signatures import Signature
from qat_plugin.tracing.tracer import inlined_model, trace_whole


def parts_of(op: Any, signature: Signature, record: dict[str, Any], target: Target) -> Graph:
    """The calls of the parts, under their relative names. The parts themselves have their names in the flat graph."""
    path, twin, split = record["path"], Copier(share_weights=True, in_float=True)(op), Splitter()
    # The layer itself still adds that loss.
    twin.activity_regularizer = None
    structure = twin.compute_output_spec(*signature.args, **signature.kwargs)

    def opener(node: Node) -> Graph | None:
        if relative(node.name, path) in record["split"] and inlined_model(node) is None:
            with contextlib.suppress(Untraceable):
                return split(node) or (open_block(node) if relative(node.name, path) in record["blocks"] else None)
        return None

    graph = trace_whole(Node(path, twin, signature.args, signature.kwargs, tree.flatten(structure)), opener)
    names = [node.name for node in graph.nodes if relative(node.name, path) not in record["split"]]
    graph = unfuse(graph, Settings("w8a8", [Rule(exactly(name), skip=True) for name in names]), target)
    nodes = [
        replace(
            node,
            name=relative(node.name, path),
            op=_on_the_variables_of(op, node, record["policies"].get(relative(node.name, path))),
            part=node.part and node.part._replace(whole=relative(node.part.whole, path)),
        )
        for node in graph.nodes
    ]
    return Graph("", signature.tensors, tree.pack_sequence_as(structure, graph.outputs), None, nodes)


def _on_the_variables_of(whole: Any, part: Node, policy: str | None) -> Any:
    copier = Copier(dtype=policy, share_weights=True)
    own = {id(unsplit(variable)): variable for variable in getattr(whole, "weights", ())}
    for variable in getattr(part.op, "weights", ()):
        copier.knows(variable, own.get(id(unsplit(variable)), variable))
    op = copier(part.op, part.name, training_class(part.op))
    if isinstance(whole, keras.layers.RNN) and whole.stateful:
        # So that resetting the layer resets its loop.
        for loop in layers_of(op, keras.layers.RNN):
            vars(loop)["states"] = whole.states
    return op
