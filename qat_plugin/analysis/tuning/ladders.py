"""The ways to widen each kernel and each quantizer, as far as the target can run them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from qat_plugin.frontend.graph import Graph, Node, Tensor
from qat_plugin.frontend.importing import keeps_grid
from qat_plugin.guard.explaining import asks_for_codes, has_a_lasting_name, layer_before
from qat_plugin.guard.trials import Rounder
from qat_plugin.layers.activation import ActivationQuantizer, Quantizer
from qat_plugin.layers.lookup import target_of_grids
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.numerics.grid import BYTE_BITS, WORD_BITS
from qat_plugin.planning.schemes import FloatScheme, Rule, exactly
from qat_plugin.planning.settings import Settings

_FLOAT_BITS, _HALF_BYTE = 32, 4
# For a size that the model leaves free.
_ASSUMED_SIZE = 32


@dataclass(frozen=True)
class Rung:
    # Bits by the name of a layer and of a rule's setting.
    widths: dict[tuple[str, str], int] = field(default_factory=dict)
    added_bytes: float = 0.0
    # The share of the squared error that remains.
    remaining: float = 1.0


class Ladders:
    """`named` are the layers that the user's own rules match, which are left to those."""

    def __init__(self, graph: Graph, settings: Settings, named: set[str]) -> None:
        self._graph, self._settings, self._named, self._target = graph, settings, named, target_of_grids(graph)
        self._kernels = [node for node in graph.layers() if isinstance(node.op, KernelWrapper)]
        quantizers = [node for node in graph.layers() if isinstance(node.op, ActivationQuantizer) and not node.op.idle]
        wider = {node.op: list(self._of_kernel(node)) for node in self._kernels}
        wider |= {node.op: list(self._of_quantizer(node)) for node in quantizers}
        self.rungs: dict[Rounder, list[Rung]] = {op: [Rung(), *rungs] for op, rungs in wider.items() if rungs}

    def rules(self, rungs: Sequence[Rung]) -> list[Rule] | None:
        """The user's own rules, then those for these rungs. None if no kernel would be left to quantize."""
        widths: dict[str, dict[str, int]] = {}
        for rung in rungs:
            for (name, setting), bits in rung.widths.items():
                own = widths.setdefault(name, {})
                own[setting] = max(own.get(setting, 0), bits)
        for whole, own in list(widths.items()):
            # A layer that goes float is not taken apart, so no rule could name its parts. Its rule covers them.
            if own.get("weight_bits") == _FLOAT_BITS or (_FLOAT_BITS in own.values() and not self._within(whole)):
                widths = {name: each for name, each in widths.items() if not name.startswith(f"{whole}.")}
        in_float = [name for name, own in widths.items() if own.get("weight_bits") == _FLOAT_BITS]
        if {node for name in in_float for node in self._within(name)}.issuperset(self._kernels):
            return None
        rules = [self._rule(node.name, widths.pop(node.name)) for node in self._graph.nodes if node.name in widths]
        had_blocks = [node.name for node in self._kernels if node.op.block_size]
        if had_blocks and {rule.pattern for rule in rules}.issuperset(map(exactly, had_blocks)):
            # A scheme of blocks is refused where no kernel has any.
            rules.append(Rule("*", weight_bits=BYTE_BITS, narrow_range=True, **self._without_blocks()))
        return [*self._settings.rules, *rules]

    def widest(self) -> list[Rule] | None:
        """For an integer-only target, this also reaches the calls that no rule can name."""
        if not self._target.integer_only:
            return None
        return [*self._settings.rules, Rule("*", weight_bits=BYTE_BITS, activation_bits=WORD_BITS, narrow_range=True)]

    def _within(self, name: str) -> list[Node]:
        """The kernels that a rule of this name reaches. A recurrent layer's rule also reaches its input kernel."""
        return [node for node in self._kernels if node.name == name or node.name.startswith(f"{name}.")]

    def _without_blocks(self) -> dict[str, Any]:
        scheme = self._settings.scheme
        return {"block_size": None} | ({"activation_bits": BYTE_BITS} if isinstance(scheme, FloatScheme) else {})

    def _rule(self, name: str, widths: dict[str, int]) -> Rule:
        if widths.get("weight_bits") == _FLOAT_BITS:
            return Rule(exactly(name), skip=True)
        scheme = self._settings.scheme
        changes: dict[str, Any] = {key: None if bits == _FLOAT_BITS else bits for key, bits in widths.items()}
        if scheme.block_size:
            changes = {"weight_bits": BYTE_BITS, **self._without_blocks(), **changes}
        if changes.get("weight_bits") == BYTE_BITS and not scheme.narrow_range:
            # LiteRT allows no weight of -128.
            changes["narrow_range"] = True
        return Rule(exactly(name), **changes)

    def _of_kernel(self, node: Node) -> Iterator[Rung]:
        wrapper = node.op
        widths = [_HALF_BYTE] * (not wrapper.block_size) + [BYTE_BITS] + [_FLOAT_BITS] * (not self._target.integer_only)
        if node.name not in self._named:
            values = sum(math.prod(each.op.kernel.shape) for each in self._within(node.name))
            yield from _rungs(wrapper, widths, values, [node.name], "weight_bits")

    def _of_quantizer(self, node: Node) -> Iterator[Rung]:
        """A quantizer's cost is counted as the bytes of its tensor for one example."""
        calls = [call for call in self._graph.nodes if call.op is node.op]
        askers = [asker for call in calls for asker in self._askers(call.outputs[0], call)]
        names = [asker.name for asker in askers if has_a_lasting_name(asker) and asker.name not in self._named]
        # A runtime that passes integers from op to op has no float input for an integer kernel.
        top = WORD_BITS if self._target.quantizes_results else _FLOAT_BITS
        values = sum(math.prod(size or _ASSUMED_SIZE for size in call.outputs[0].shape[1:]) for call in calls)
        if names:
            yield from _rungs(node.op, [_HALF_BYTE, BYTE_BITS, top], values, names, "activation_bits")

    def _askers(self, tensor: Tensor, quantizer: Node) -> Iterator[Node]:
        """The calls whose width decides that of the quantizer."""
        readers, rounds_results = self._graph.consumers[tensor], self._target.quantizes_results
        if quantizer.op.reason == "output":
            yield layer_before(self._graph, quantizer)
        elif rounds_results and not readers:
            yield self._graph.producer[quantizer.inputs[0]]
        for reader in readers:
            if keeps_grid(reader):
                yield from self._askers(reader.outputs[0], quantizer)
            elif not isinstance(reader.op, Quantizer) and (rounds_results or _reads_codes(reader)):
                yield reader


def _reads_codes(node: Node) -> bool:
    return isinstance(node.op, KernelWrapper) or asks_for_codes(node)


def _rungs(op: Rounder, widths: list[int], values: int, names: list[str], setting: str) -> Iterator[Rung]:
    for bits in widths:
        if (added := bits - op.grid.bits) > 0:
            # Each bit halves the scale, and so quarters the squared error.
            yield Rung({(name, setting): bits for name in names}, values * added / 8, 4.0**-added)
