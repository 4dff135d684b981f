"""Put a rewritten flat graph back together: each kept block becomes one call again, of a copy quantized in place."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import keras

from qat_plugin.decompose.attention import Unmasked
from qat_plugin.errors import QATError
from qat_plugin.in_place.flat_view import IS_THE_MODEL
from qat_plugin.in_place.records import Recorder, outermost
from qat_plugin.ir.patterns import positions
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.wiring import introduce_neighbours
from qat_plugin.layers.wrapper import unwrapped
from qat_plugin.planning.plan import Plan
from qat_plugin.quantizing.kept_class import quantize_in_place
from qat_plugin.tracing.blocks import Untraceable
from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.graph import Graph, Node, Tensor, fresh_name, like
from qat_plugin.tracing.importing import Imported
from qat_plugin.tracing.keras_private import sublayers
from qat_plugin.tracing.parts import note_sources, unsplit


def with_blocks_whole(rewritten: Graph, source: Graph, imported: Imported, decisions: Plan, keep_class: bool) -> Graph:
    """`source` is the float graph. With `keep_class`, the result is one call: that of the quantized model."""
    if not any(map(outermost, rewritten.nodes)):
        return rewritten
    _number_calls_of_blocks(rewritten)
    rounded_for_all, target = {imported.tensor[value] for value in decisions.outputs}, decisions.target
    recorder, copier = Recorder(rewritten, rounded_for_all, keep_class), _copier(source, rewritten)
    ids = {imported.tensor[value] for value in positions(imported.program)}
    nodes: list[Node] = []
    unrounded: dict[Tensor, Tensor] = {}
    latest: dict[Tensor, Tensor] = {}
    done: set[Node] = set()
    available, taken = set(rewritten.inputs), rewritten.names()

    def current(tensor: Tensor) -> Tensor:
        return current(latest[tensor]) if tensor in latest else tensor

    def add(node: Node) -> None:
        nodes.append(node)
        available.update(node.outputs)

    def add_block(block: Node) -> None:
        assert block.kept
        for idle in Graph("", [], [x for x in block.inputs if x not in available], None, block.kept.before).nodes:
            if idle.outputs[0] not in available:
                add(replace(idle.reading({x: current(x) for x in idle.inputs}), op=copier(idle.op, idle.name)))
        op, record = copier(block.op, block.name or None), recorder.record_of(block, target, ids)
        # A block that is called again, or shares a layer with another, has quantizers already.
        originals = copier.originals()
        copies = [variable for variable in op.weights if id(variable) in originals]
        note_sources(copies, [originals[id(variable)] for variable in copies])
        record["layer"][IS_THE_MODEL] = not (block.name or keep_class)
        call = block.reading({tensor: current(tensor) for tensor in block.inputs})
        try:
            quantize_in_place(replace(call, op=op), record)
        except Untraceable as reason:
            raise QATError(
                f"A copy of {op.name!r} ({type(op).__name__}) does not call its own layers as the original does: "
                f"{reason}. Let its call() reach each layer through `self`, not through a global or its class."
            ) from reason
        # A block may return one of its inputs, or one tensor twice.
        outputs = [like(x) if x in available or x in block.outputs[:i] else x for i, x in enumerate(block.outputs)]
        add(replace(call, name=op.name, op=op, outputs=outputs, kept=None))

    for node in rewritten.nodes:
        block, call = outermost(node), node.reading(unrounded)
        if node in recorder.moved_inside:
            unrounded[node.outputs[0]] = call.inputs[0]
        elif block is None:
            if (quantizer := recorder.lacking.get(node)) is not None:
                add(Node(fresh_name(quantizer.name, taken), quantizer, (call.inputs[0],), {}, [like(call.inputs[0])]))
                call = call.reading({call.inputs[0]: nodes[-1].outputs[0]})
            add(call)
            if isinstance(node.op, Unmasked) or (isinstance(node.op, Quantizer) and node.inputs[0] in rounded_for_all):
                latest[call.inputs[0]] = node.outputs[0]
        elif block not in done:
            done.add(block)
            add_block(block)
    graph = rewritten.with_nodes(nodes, unrounded)
    introduce_neighbours(graph)
    return graph


def _number_calls_of_blocks(graph: Graph) -> None:
    calls_of = defaultdict(list)
    for block in dict.fromkeys(filter(None, map(outermost, graph.nodes))):
        calls_of[block.name].append(block)
    for calls in calls_of.values():
        for number, block in enumerate(calls):
            block.call_number = number if len(calls) > 1 else None


def _copier(source: Graph, rewritten: Graph) -> Copier:
    """A copier that reuses the copies in `rewritten`, so that what a block shares with other layers stays shared."""
    copier, copies = Copier(), {node.name: unwrapped(node.op) for node in rewritten.nodes}
    inside = {id(call.op) for node in source.nodes if outermost(node) for call in (node, *node.parents)}
    for node in source.layers():
        twin: Any = copies[node.name]
        for variable, copy in zip(node.op.weights, twin.weights, strict=True):
            copier.knows(unsplit(variable), copy)
        if not outermost(node) and inside.isdisjoint(map(id, sublayers(node.op))) and isinstance(twin, keras.Layer):
            copier.knows(node.op, twin)
    return copier
