"""Say, in the plain values that `install` takes, what a rewritten flat graph does inside each kept block.

A quantizer goes to the layer whose result it rounds, or to those that read it. So it is there too when a training
step or another method calls that layer by itself. All calls of a layer share its quantizers.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import keras

from qat_plugin.compiling.installing import saved
from qat_plugin.compiling.parting import relative
from qat_plugin.frontend.bodies import is_glue
from qat_plugin.frontend.graph import Graph, Node, Tensor
from qat_plugin.frontend.importing import keeps_grid
from qat_plugin.frontend.keras_private import sublayers
from qat_plugin.frontend.registry import DECLARED, record_of
from qat_plugin.layers.activation import FrozenQuantizer, Quantizer
from qat_plugin.layers.batch_norm import ScheduledBatchNorm
from qat_plugin.layers.in_place import READS, WRITES, Slot, slot_name
from qat_plugin.layers.wrapper import KernelWrapper, unwrapped
from qat_plugin.planning.floats import is_users_block
from qat_plugin.planning.support import Target


def outermost(node: Node) -> Node | None:
    """The call of the outermost kept block that the node is inside of."""
    return next((parent for parent in node.parents if parent.kept), None)


def _path(node: Node) -> list[Node]:
    """The kept blocks around the node, and then the call that the innermost of them makes."""
    calls = [*node.parents, node]
    kept = [index for index, call in enumerate(calls) if call.kept]
    return calls[kept[0] : kept[-1] + 2] if kept else []


def _identity(path: list[Node]) -> tuple[str, ...]:
    """A key for the last call's layer. Glue goes by its block and key, as each trace of the block makes it anew."""
    return (path[-2].name, path[-1].key) if is_glue(path[-1].key) else (path[-1].name,)


class Recorder:
    def __init__(self, graph: Graph, rounded_for_all: set[Tensor], keep_class: bool) -> None:
        """The quantizer of a tensor in `rounded_for_all` serves all of its readers."""
        self._graph = graph
        self._calls = Counter((node.name, node.parents) for node in graph.nodes)
        self._slots: dict[tuple[str, ...], dict[Slot, tuple[Quantizer, bool]]] = defaultdict(dict)
        self._merged: dict[Quantizer, Quantizer] = {}
        # Each quantizer with the name of a block in which it observes its range, or None for outside all blocks.
        self._observed: set[tuple[Quantizer, str | None]] = set()
        # The quantizer calls that were moved into a block, to the layer whose result they round.
        self.moved_inside: set[Node] = set()
        # Pools outside the blocks, whose result is on the grid of a quantizer that is inside one.
        self.lacking: dict[Node, Quantizer] = {}
        calls = [node for node in graph.nodes if isinstance(node.op, Quantizer)]
        for node in calls:
            self._place(node, node.inputs[0] in rounded_for_all, keep_class)
        for node in (node for node in calls if not _observes(node)):
            pool = graph.producer[node.inputs[0]]
            if (node.op, _scope(pool)) not in self._observed:
                self._observed.add((node.op, _scope(pool)))
                self._at_reader(node.op, pool, pool.inputs[0], True)
                self.lacking |= {} if outermost(pool) else {pool: node.op}
        if keep_class:
            self._round_inputs_of_models()

    def _place(self, node: Node, is_for_all: bool, keep_class: bool) -> None:
        source, result = self._graph.producer.get(node.inputs[0]), node.outputs[0]
        readers, block = self._graph.consumers[result], source and outermost(source)
        if is_for_all and source and block:
            is_read_inside = any(outermost(reader) is block for reader in self._past_quantizers(readers))
            if keep_class or is_read_inside or node.inputs[0] not in block.outputs or not _observes(node):
                self.moved_inside.add(node)
                if self._at(node.op, source, WRITES, source.outputs.index(node.inputs[0]), _observes(node)):
                    return
        is_outside = not keep_class and node not in self.moved_inside
        if is_outside and _observes(node) and (is_for_all or not all(map(outermost, readers))):
            self._observed.add((node.op, None))
        for reader in () if is_outside and is_for_all else readers:
            self._at_reader(node.op, reader, result, _observes(node))

    def _past_quantizers(self, readers: list[Node]) -> Iterator[Node]:
        for reader in readers:
            yield from self._graph.consumers[reader.outputs[0]] if isinstance(reader.op, Quantizer) else [reader]

    def _at_reader(self, quantizer: Quantizer, reader: Node, tensor: Tensor, observes: bool) -> None:
        """Put the quantizer on the reader's input or, if the reader only moves values and cannot take it, after it.

        One that is called several times, as a dropout often is, cannot: all its tensors would share the quantizer.
        """
        is_passed = keeps_grid(reader) and self._calls[reader.name, reader.parents] > 1
        for position in (index for index, given in enumerate(reader.inputs) if given is tensor and outermost(reader)):
            if is_passed or (not self._at(quantizer, reader, READS, position, observes) and keeps_grid(reader)):
                for later in self._graph.consumers[reader.outputs[0]]:
                    self._at_reader(quantizer, later, reader.outputs[0], observes)

    def _at(self, quantizer: Quantizer, node: Node, side: str, position: int, observes: bool) -> bool:
        path = _path(node)
        if not path[-1].key:
            return False
        slots, slot = (
            self._slots[_identity(path)],
            Slot(slot_name(relative(node.name, path[-1].name), node), side, position),
        )
        earlier, observed = slots.get(slot, (quantizer, False))
        narrow, wide = sorted(map(self._kept_of, (quantizer, earlier)), key=_generality)
        if narrow is not wide:
            self._merged[narrow] = wide
        slots[slot] = wide, observes or observed
        self._observed |= {(quantizer, _scope(node))} if observes else set()
        return True

    def _kept_of(self, quantizer: Quantizer) -> Quantizer:
        return self._kept_of(self._merged[quantizer]) if quantizer in self._merged else quantizer

    def _round_inputs_of_models(self) -> None:
        """A nested model rounds its inputs even if they are rounded already, so that it can be exported alone."""
        graph, counts = self._graph, Counter(node.name for node in self._graph.nodes)
        for node in (node for node in graph.nodes if counts[node.name] == 1):
            models = {call for call in node.parents if call.kept and isinstance(call.op, keras.Model)}
            for position, tensor in enumerate(node.inputs if models else ()):
                source = rounding = graph.producer.get(tensor)
                while source and isinstance(source.op, Quantizer):
                    source = graph.producer.get(source.inputs[0])
                while rounding and keeps_grid(rounding) and not isinstance(rounding.op, Quantizer):
                    rounding = graph.producer.get(rounding.inputs[0])
                if source and rounding and isinstance(rounding.op, Quantizer) and models - set(source.parents):
                    self._at(rounding.op, node, READS, position, _observes(rounding))

    def record_of(self, block: Node, target: Target) -> dict[str, Any]:
        nodes = [node for node in self._graph.nodes if _scope(node) == block.name]
        declared = record_of(sublayers(block.op), nodes[0].declared) or None
        entries: dict[tuple[str, ...], dict[str, Any]] = {}
        quantizers: dict[str, Any] = {}

        def config_of(layer: KernelWrapper | Quantizer) -> dict[str, Any]:
            layer.note(**{DECLARED: declared})
            return saved(layer)

        for node in nodes:
            path = _path(node)
            empty = {"path": path[-1].name, "split": [], "blocks": [], "policies": {}, "wrappers": {}, "slots": []}
            entry = _with_part(entries.setdefault(_identity(path), empty), node, path)
            if isinstance(node.op, KernelWrapper):
                entry["wrappers"][relative(node.name, entry["path"])] = config_of(node.op)
            slots = {slot: (self._kept_of(q), observes) for slot, (q, observes) in self._slots[_identity(path)].items()}
            entry["slots"] = [[*slot, quantizer.name, observes] for slot, (quantizer, observes) in slots.items()]
            quantizers |= {q.name: config_of(q) for q, _ in slots.values() if q.name not in quantizers}
            is_needed = path[-1].key and (entry["policies"] or slots)
            for end in range(len(path) - 1, 0, -1):
                outer = entries.setdefault(_identity(path[:end]), {"path": path[end - 1].name, "inside": {}})
                outer["inside"] |= {path[end].key: entry} if is_needed else {}
                entry, is_needed = outer, True
        return {"target": target.name, "layer": entries[_identity([block])], "quantizers": quantizers}


def _with_part(entry: dict[str, Any], node: Node, path: list[Node]) -> dict[str, Any]:
    """Record the layers that were split to reach the node. `policies` stays empty if the layer runs unchanged."""
    wholes = node.parents[node.parents.index(path[-2]) + 1 :]
    for field, calls in ("split", wholes), ("blocks", filter(is_users_block, wholes)):
        entry[field] = sorted({*entry[field], *(relative(whole.name, entry["path"]) for whole in calls)})
    if wholes or isinstance(node.op, KernelWrapper | ScheduledBatchNorm):
        policy = getattr(unwrapped(node.op), "dtype_policy", None)
        entry["policies"][relative(node.name, entry["path"])] = policy and policy.name
    return entry


def _scope(node: Node) -> str | None:
    block = outermost(node)
    return block.name if block else None


def _observes(node: Node) -> bool:
    return node.kwargs.get("observe", True)


def _generality(quantizer: Quantizer) -> tuple[bool, bool, int]:
    return not isinstance(quantizer, FrozenQuantizer), not quantizer.grid.unsigned, quantizer.grid.bits
