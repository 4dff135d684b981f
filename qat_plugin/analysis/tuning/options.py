"""The widths that `tune` may give each kernel and each quantizer, with their costs, and the rules that give them."""

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from qat_plugin.guard.remedies import Changes, Remedies
from qat_plugin.guard.simulation import Rounder, quantizer_nodes
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.numerics.qtype import BYTE_BITS, WORD_BITS
from qat_plugin.planning.schemes import FloatScheme, Rule, exactly
from qat_plugin.planning.settings import Settings
from qat_plugin.tracing.graph import Graph

_FLOAT_BITS, _HALF_BYTE = 32, 4
# For a size that the model leaves free.
_ASSUMED_SIZE = 32


@dataclass(frozen=True)
class Option:
    changes: Changes = field(default_factory=dict)
    added_bytes: float = 0.0
    # The share of the squared error that remains.
    remaining: float = 1.0


class Options:
    """`reserved` names the layers that the user's own rules match, which are left to those."""

    def __init__(self, graph: Graph, settings: Settings, reserved: Set[str]) -> None:
        self._settings, self._reserved = settings, reserved
        self._remedies = Remedies(graph)
        self._target = self._remedies.target
        wider: dict[Rounder, list[Option]] = {node.op: self._of_kernel(node.op) for node in self._remedies.kernels}
        for node in quantizer_nodes(graph):
            if isinstance(node.op, ActivationQuantizer) and not node.op.idle:
                wider[node.op] = self._of_quantizer(node.op)
        # Cheapest first. The first option is to leave the layer as it is.
        self.by_layer = {layer: [Option(), *options] for layer, options in wider.items() if options}

    def rules(self, chosen: Sequence[Option]) -> list[Rule] | None:
        """The user's own rules, then those for these options. None if no kernel would be left to quantize."""
        remedies = self._remedies
        changes = remedies.merged(option.changes for option in chosen)
        if remedies.leaves_no_kernel(changes):
            return None
        in_order = dict.fromkeys(node.name for node in remedies.graph.nodes if node.name in changes)
        rules = [self._rule(name, changes[name]) for name in in_order]
        had_blocks = {node.name for node in remedies.kernels if node.op.block_size}
        if had_blocks and had_blocks.issubset(changes):
            # A scheme of blocks is refused where no kernel has any.
            rules.append(Rule("*", narrow_range=True, **self._without_blocks()))
        return [*self._settings.rules, *rules]

    def widest(self) -> list[Rule] | None:
        """For an integer-only target, this also reaches the calls that no rule can name."""
        if not self._target.integer_only:
            return None
        return [*self._settings.rules, Rule("*", weight_bits=BYTE_BITS, activation_bits=WORD_BITS, narrow_range=True)]

    def _rule(self, name: str, settings: dict[str, Any]) -> Rule:
        scheme = self._settings.scheme
        if scheme.block_size and not settings.get("skip"):
            settings = self._without_blocks() | settings
        if settings.get("weight_bits") == BYTE_BITS and not scheme.narrow_range:
            # LiteRT allows no weight of -128.
            settings = settings | {"narrow_range": True}
        return Rule(exactly(name), **settings)

    def _without_blocks(self) -> dict[str, Any]:
        settings = {"weight_bits": BYTE_BITS, "block_size": None}
        if isinstance(self._settings.scheme, FloatScheme):
            settings["activation_bits"] = BYTE_BITS
        return settings

    def _of_kernel(self, wrapper: KernelWrapper) -> list[Option]:
        widths = [BYTE_BITS] if wrapper.block_size else [_HALF_BYTE, BYTE_BITS]
        if not self._target.integer_only:
            widths.append(_FLOAT_BITS)
        kernels = self._remedies.kernels_within(self._remedies.name(wrapper))
        values = sum(math.prod(node.op.kernel.shape) for node in kernels)
        return list(self._wider(wrapper, widths, values))

    def _of_quantizer(self, quantizer: ActivationQuantizer) -> list[Option]:
        """A quantizer's cost is counted as the bytes of its tensor for one example."""
        # A runtime that passes integers from op to op has no float input for an integer kernel.
        widest = WORD_BITS if self._target.quantizes_results else _FLOAT_BITS
        shapes = [call.outputs[0].shape[1:] for call in self._remedies.calls(quantizer)]
        values = sum(math.prod(size or _ASSUMED_SIZE for size in shape) for shape in shapes)
        return list(self._wider(quantizer, [_HALF_BYTE, BYTE_BITS, widest], values))

    def _wider(self, layer: Rounder, widths: Sequence[int], values: int) -> Iterator[Option]:
        """A partial remedy is kept, since the user's score judges each trial."""
        for bits in widths:
            if bits <= layer.qtype.nominal_bits:
                continue
            added_bits = bits - layer.qtype.bits
            remedy = self._remedies.in_float(layer) if bits == _FLOAT_BITS else self._remedies.widened(layer, bits)
            changes = {name: settings for name, settings in remedy.changes.items() if name not in self._reserved}
            if changes:
                # Each bit halves the scale, and so quarters the squared error.
                yield Option(changes, values * added_bits / 8, 4.0**-added_bits)
