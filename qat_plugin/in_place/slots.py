"""Where the quantizers of a layer that is quantized in place stand, and which of them a call gets.

Each call that the model makes has quantizers of its own, as in a flat model. A call from elsewhere, such as a training
step, could stand for any of those. It moves all of their ranges, and is rounded with the widest.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from keras import ops, tree

from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.wrapper import unwrapped
from qat_plugin.tracing.bodies import has_no_call, is_glue, models_in
from qat_plugin.tracing.call_paths import CallPath, closest, kept_calls, path_of
from qat_plugin.tracing.embeddings import is_reversed
from qat_plugin.tracing.graph import Graph, Node, Tensor, like
from qat_plugin.tracing.handlers import Holder
from qat_plugin.tracing.keras_private import sublayers
from qat_plugin.tracing.masks import in_place_of
from qat_plugin.tracing.modes import mode_of_this_call

READS, WRITES = "reads", "writes"


class Slot(NamedTuple):
    """One of the tensors that a part reads or writes. The part "" is the layer itself."""

    part: str
    side: str
    position: int
    # Which call of the layer, and which call of the part within that. None stands for all calls of both.
    call: int | None = None
    repeat: int = 0

    @property
    def label(self) -> str:
        """Its key in a weights file."""
        fields = self[:3] if self.call is None else self
        return " ".join(map(str, fields))


def slot_of_all_calls(label: str) -> str | None:
    """The label without the call that it names. None if it is not the label of a slot."""
    found = re.fullmatch(rf"(.* (?:{READS}|{WRITES}) \d+)( \d+ \d+)?", label, re.DOTALL)
    return found[1] if found else None


def relative(name: str, whole: str) -> str:
    """A part's name within the layer that it was split from, without the suffixes that mark a repeated call."""
    return name.removeprefix(whole).rstrip("_").removesuffix(".again").removeprefix(".")


def part_of(node: Node, calls: list[Node]) -> str:
    """The part that a node of a flat graph is. `calls` are its `kept_calls`."""
    return _part_name(relative(node.name, calls[-1].name), node)


def _part_name(name: str, node: Node) -> str:
    """A tied head is another part than its embedding."""
    return f"{name}:reverse" if is_reversed(replace(node, op=unwrapped(node.op))) else name


def owner_of(calls: list[Node]) -> tuple[str, ...]:
    """A key for the last call's layer. Glue goes by its block and key, as each trace of the block makes it anew."""
    return (calls[-2].name, calls[-1].key) if is_glue(calls[-1].key) else (calls[-1].name,)


class CallNumber(NamedTuple):
    # As in `Slot`.
    call: int | None
    repeat: int
    path: CallPath


def numbered_calls(graph: Graph) -> dict[Node, CallNumber]:
    """For the nodes inside kept blocks. They get a number only if the layer, or a part of it, is called again."""
    paths: dict[tuple[str, ...], dict[CallPath, int]] = defaultdict(dict)
    repeats = Counter[tuple[CallPath, str]]()
    found: dict[Node, CallNumber] = {}
    called_again = set()
    for node in graph.nodes:
        calls = kept_calls(node)
        if not calls or _is_only_shown(calls):
            continue
        path, part, known = path_of(calls, lambda block: block.name), part_of(node, calls), paths[owner_of(calls)]
        number = found[node] = CallNumber(known.setdefault(path, len(known)), repeats[path, part], path)
        repeats[path, part] += 1
        if number.call or number.repeat:
            called_again.add(owner_of(calls))
    once = CallNumber(None, 0, ())
    return {node: number if owner_of(kept_calls(node)) in called_again else once for node, number in found.items()}


def _is_only_shown(calls: list[Node]) -> bool:
    """A model without `call` shows each model in it on inputs of its own, even one that only the others call."""
    if not has_no_call(calls[0].op):
        return False
    return any(calls[1].op in sublayers(other)[1:] for other in models_in(calls[0].op))


class Use(NamedTuple):
    quantizer: Quantizer
    # Whether the tensor affects the range.
    observes: bool

    @property
    def options(self) -> dict[str, Any]:
        return {} if self.observes else {"observe": False}


@dataclass(frozen=True)
class Rounding(Holder):
    """The quantizers that a tensor may get. There are several only if it is not known which call this is."""

    uses: tuple[Use, ...]

    def __call__(self, x: Any, training: bool) -> Any:
        first, *others = self.uses if training else self._with_a_range()
        with mode_of_this_call():
            result = first.quantizer(x, training=training, **first.options)
            widest = _width(first) if others else None
            for use in others:
                rounded = use.quantizer(x, training=training, **use.options)
                result = in_place_of(rounded, ops.where(_width(use) > widest, rounded, result))
                widest = ops.maximum(widest, _width(use))
        return result

    def widest(self) -> Use:
        first, *others = self._with_a_range()
        return max([first, *others], key=lambda use: float(_width(use))) if others else first

    def _with_a_range(self) -> Sequence[Use]:
        if len(self.uses) == 1:
            return self.uses
        return [use for use in self.uses if use.quantizer.has_range()] or self.uses


def _width(use: Use) -> Any:
    """A dormant quantizer clips nothing."""
    quantizer = use.quantizer
    levels = float("inf") if quantizer.dormant else quantizer.qtype.high - quantizer.qtype.low
    return ops.convert_to_tensor(quantizer.scale()) * levels


@dataclass
class Slots(Holder):
    uses: dict[Slot, Use]
    # The path of each call, if the model makes several.
    calls: list[list[str]] = field(default_factory=list)
    # What `to_run` has made, by the path and the graph's inputs.
    _to_run: dict[tuple[Any, ...], Graph] = field(default_factory=dict)

    def rounding(self, path: CallPath, slot: Slot) -> Rounding | None:
        """`slot` names no call."""
        slots = [slot._replace(repeat=0), *(slot._replace(call=call) for call in closest(path, self.calls))]
        found = {self.uses[each].quantizer: self.uses[each] for each in slots if each in self.uses}
        return Rounding(tuple(found.values())) if found else None

    def rounded(self, path: CallPath, side: str, structure: Any, training: bool) -> Any:
        """The arguments or the results of the layer's own `call`, rounded."""
        positions = sorted({slot.position for slot in self.uses if slot.side == side})
        if not positions:
            return structure
        leaves = tree.flatten(structure)
        counts = ops.is_tensor if side == READS else lambda leaf: leaf is not None
        places = [index for index, leaf in enumerate(leaves) if counts(leaf)]
        for position in positions:
            rounding = self.rounding(path, Slot("", side, position))
            if rounding and position < len(places):
                leaves[places[position]] = rounding(leaves[places[position]], training)
        return tree.pack_sequence_as(structure, leaves)

    def to_run(self, path: CallPath, graph: Graph) -> Graph:
        """`inserted`, with each `Rounding` as an op."""
        key = path, *graph.inputs
        if key not in self._to_run:
            self._to_run[key] = self.inserted(path, graph, _rounding_call)
        return self._to_run[key]

    def inserted(self, path: CallPath, graph: Graph, call_of: Callable[[Rounding, Tensor], Node]) -> Graph:
        """`graph`, whose nodes are the parts' calls under the parts' names, with a call for each rounding."""
        nodes: list[Node] = []
        results: dict[tuple[tuple[Quantizer, ...], Tensor], Tensor] = {}
        replaced: dict[Tensor, Tensor] = {}
        repeats = Counter[str]()

        def rounded(part: str, side: str, tensors: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
            for position, tensor in enumerate(tensors):
                rounding = self.rounding(path, Slot(part, side, position, repeat=repeats[part]))
                if rounding is None:
                    continue
                key = tuple(use.quantizer for use in rounding.uses), tensor
                if key not in results:
                    nodes.append(call_of(rounding, tensor))
                    results[key] = nodes[-1].outputs[0]
                yield tensor, results[key]

        for node in graph.nodes:
            part, call = _part_name(node.name, node), node.reading(replaced)
            nodes.append(call.reading(dict(rounded(part, READS, call.inputs))))
            replaced.update(rounded(part, WRITES, node.outputs))
            repeats[part] += 1
        return graph.with_nodes(nodes, replaced)


def _rounding_call(rounding: Rounding, tensor: Tensor) -> Node:
    return Node("quant", rounding, (tensor,), {}, [like(tensor)])


def widest_quantizer_call(rounding: Rounding, tensor: Tensor) -> Node:
    use = rounding.widest()
    return Node("quant", use.quantizer, (tensor,), use.options, [like(tensor)])
