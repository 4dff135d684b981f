"""Say, in the plain values that `install` takes, what a rewritten flat graph does inside each kept block.

A quantizer goes to the layer whose result it rounds, or to those that read it. So it is there too when a training
step or another method calls that layer by itself. Each call of a layer has its own.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import keras

from qat_plugin.in_place.installing import IN_FLOAT32, saved, saved_slots
from qat_plugin.in_place.slots import READS, WRITES, Slot, Slots, Use, numbered_calls, owner_of, part_of, relative
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.batch_norm import ScheduledBatchNorm
from qat_plugin.layers.wrapper import KernelWrapper, unwrapped
from qat_plugin.planning.floats import is_users_block
from qat_plugin.planning.support import Target
from qat_plugin.tracing.call_paths import kept_calls
from qat_plugin.tracing.graph import Graph, Node, Tensor
from qat_plugin.tracing.importing import keeps_quantization
from qat_plugin.tracing.keras_private import sublayers
from qat_plugin.tracing.registry import DECLARED, record_of


def outermost(node: Node) -> Node | None:
    """The call of the outermost kept block that the node is inside of."""
    return next((parent for parent in node.parents if parent.kept), None)


class Recorder:
    def __init__(self, graph: Graph, rounded_for_all: set[Tensor], keep_class: bool) -> None:
        """The quantizer of a tensor in `rounded_for_all` serves all of its readers."""
        self._graph = graph
        self._slots: dict[tuple[str, ...], Slots] = defaultdict(lambda: Slots({}))
        self._numbers = numbered_calls(graph)
        for node, number in self._numbers.items():
            paths = self._slots[owner_of(kept_calls(node))].calls
            if number.call == len(paths):
                paths.append(list(number.path))
        # Each quantizer with the name of a block in which it observes its range, or None for outside all blocks.
        self._observed: set[tuple[Quantizer, str | None]] = set()
        # The quantizer calls that were moved into a block, to the layer whose result they round.
        self.moved_inside: set[Node] = set()
        # Pools outside the blocks, whose result is rounded by a quantizer that is inside one.
        self.lacking: dict[Node, Quantizer] = {}
        calls = [node for node in graph.nodes if isinstance(node.op, Quantizer)]
        for node in calls:
            self._place(node, node.inputs[0] in rounded_for_all, keep_class)
        for node in calls:
            if not _use_of(node).observes:
                self._observe_before(graph.producer[node.inputs[0]], node.op)
        if keep_class:
            self._round_inputs_of_models()

    def _observe_before(self, pool: Node, quantizer: Quantizer) -> None:
        """A pool's result has the range of its input, which the quantizer must see on this side of a block's border."""
        if (quantizer, _scope(pool)) in self._observed:
            return
        self._observed.add((quantizer, _scope(pool)))
        self._at_reader(Use(quantizer, True), pool, pool.inputs[0])
        if outermost(pool) is None:
            self.lacking[pool] = quantizer

    def _place(self, node: Node, is_for_all: bool, keep_class: bool) -> None:
        use = _use_of(node)
        tensor, result = node.inputs[0], node.outputs[0]
        source = self._graph.producer.get(tensor)
        readers = self._graph.consumers[result]
        block = outermost(source) if source else None
        if is_for_all and source and block:
            is_read_inside = any(outermost(reader) is block for reader in self._past_quantizers(readers))
            can_stand_outside = tensor in block.outputs and use.observes and not is_read_inside
            if keep_class or not can_stand_outside:
                self.moved_inside.add(node)
                if self._at(use, source, WRITES, source.outputs.index(tensor)):
                    return
        is_outside = not keep_class and node not in self.moved_inside
        is_read_outside = is_for_all or not all(map(outermost, readers))
        if is_outside and use.observes and is_read_outside:
            self._observed.add((node.op, None))
        if not (is_outside and is_for_all):
            for reader in readers:
                self._at_reader(use, reader, result)

    def _past_quantizers(self, readers: list[Node]) -> Iterator[Node]:
        for reader in readers:
            yield from self._graph.consumers[reader.outputs[0]] if isinstance(reader.op, Quantizer) else [reader]

    def _at_reader(self, use: Use, reader: Node, tensor: Tensor) -> None:
        """Put the quantizer on the reader's input or, if the reader only moves values and cannot take it, after it."""
        positions = [index for index, given in enumerate(reader.inputs) if given is tensor]
        for position in positions if outermost(reader) else ():
            if not self._at(use, reader, READS, position) and keeps_quantization(reader):
                for later in self._graph.consumers[reader.outputs[0]]:
                    self._at_reader(use, later, reader.outputs[0])

    def _at(self, use: Use, node: Node, side: str, position: int) -> bool:
        """Returns False for glue that cannot hold a quantizer."""
        calls = kept_calls(node)
        if not calls[-1].key:
            return False
        if number := self._numbers.get(node):
            slot = Slot(part_of(node, calls), side, position, number.call, number.repeat)
            self._slots[owner_of(calls)].uses.setdefault(slot, use)
        if use.observes:
            self._observed.add((use.quantizer, _scope(node)))
        return True

    def _round_inputs_of_models(self) -> None:
        """A nested model rounds its inputs even if they are rounded already, so that it can be exported alone."""
        for node in self._graph.nodes:
            models = {call for call in node.parents if call.kept and isinstance(call.op, keras.Model)}
            if not models:
                continue
            for position, tensor in enumerate(node.inputs):
                source = self._source_of(tensor)
                rounding = self._rounding_of(tensor)
                if source and rounding and models - set(source.parents):
                    self._at(_use_of(rounding), node, READS, position)

    def _source_of(self, tensor: Tensor) -> Node | None:
        """The call that computed the tensor, before any rounding."""
        source = self._graph.producer.get(tensor)
        while source and isinstance(source.op, Quantizer):
            source = self._graph.producer.get(source.inputs[0])
        return source

    def _rounding_of(self, tensor: Tensor) -> Node | None:
        """The call of the quantizer whose values the tensor has."""
        node = self._graph.producer.get(tensor)
        while node and not isinstance(node.op, Quantizer):
            node = self._graph.producer.get(node.inputs[0]) if keeps_quantization(node) else None
        return node

    def record_of(self, block: Node, target: Target, ids: set[Tensor]) -> dict[str, Any]:
        """`ids` are floats that pick the rows of a table."""
        nodes = [node for node in self._graph.nodes if _scope(node) == block.name]
        declared = record_of(sublayers(block.op), nodes[0].declared) or None
        entries: dict[tuple[str, ...], dict[str, Any]] = {}
        quantizers: dict[str, Any] = {}

        def config_of(layer: KernelWrapper | Quantizer) -> dict[str, Any]:
            layer.note(**{DECLARED: declared})
            return saved(layer)

        for node in nodes:
            calls = kept_calls(node)
            empty = {"path": calls[-1].name, "split": [], "blocks": [], "policies": {}, "wrappers": {}}
            entry = _with_part(entries.setdefault(owner_of(calls), empty), node, calls)
            if isinstance(node.op, KernelWrapper):
                entry["wrappers"][relative(node.name, entry["path"])] = config_of(node.op)
            slots = self._slots[owner_of(calls)]
            entry |= saved_slots(slots)
            for quantizer, _ in slots.uses.values():
                if quantizer.name not in quantizers:
                    quantizers[quantizer.name] = config_of(quantizer)
            is_needed = calls[-1].key and (entry["policies"] or slots.uses)
            for end in range(len(calls) - 1, 0, -1):
                outer = entries.setdefault(owner_of(calls[:end]), {"path": calls[end - 1].name, "inside": {}})
                if is_needed:
                    outer["inside"][calls[end].key] = entry
                entry, is_needed = outer, True
        root = entries[owner_of([block])]
        if any(_may_round(call.op) for node in nodes if ids.intersection(node.inputs) for call in kept_calls(node)):
            root[IN_FLOAT32] = True
        return {"target": target.name, "layer": root, "quantizers": quantizers}


def _may_round(op: Any) -> bool:
    """Whether it casts its float inputs to 16 bits."""
    return isinstance(op, keras.Layer) and op.autocast and "16" in op.compute_dtype


def _with_part(entry: dict[str, Any], node: Node, calls: list[Node]) -> dict[str, Any]:
    """Record the layers that were split to reach the node. `policies` stays empty if the layer runs unchanged."""
    wholes = node.parents[node.parents.index(calls[-2]) + 1 :]
    for field, chosen in ("split", wholes), ("blocks", filter(is_users_block, wholes)):
        entry[field] = sorted({*entry[field], *(relative(whole.name, entry["path"]) for whole in chosen)})
    if wholes or isinstance(node.op, KernelWrapper | ScheduledBatchNorm):
        policy = getattr(unwrapped(node.op), "dtype_policy", None)
        entry["policies"][relative(node.name, entry["path"])] = policy and policy.name
    return entry


def _scope(node: Node) -> str | None:
    block = outermost(node)
    return block.name if block else None


def _use_of(rounding: Node) -> Use:
    return Use(rounding.op, rounding.kwargs.get("observe", True))
