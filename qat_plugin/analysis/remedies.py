"""Which settings, on which layers of the float model, would relieve a kernel or a quantizer."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from qat_plugin.analysis.units import Unit
from qat_plugin.frontend.graph import Graph, Node, Tensor
from qat_plugin.guard.explaining import asks_for_codes, has_a_lasting_name, layer_before, readers_of
from qat_plugin.guard.trials import Rounder
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.numerics.channels import as_columns
from qat_plugin.numerics.grid import BYTE_BITS
from qat_plugin.planning.schemes import Rule, exactly, overrides
from qat_plugin.planning.support import Target

_WIDTHS = "weight_bits", "activation_bits"


@dataclass(frozen=True)
class Remedy:
    # Rule's arguments, by layer name.
    changes: dict[str, dict[str, Any]]
    description: str
    goes_float: bool = False


def changes_of(rule: Rule) -> dict[str, Any]:
    """The rule's arguments, apart from its pattern."""
    return {"skip": True} if rule.skip else overrides(rule)


def rule_as_dict(rule: Rule) -> dict[str, Any]:
    """As a settings file of `qat-plugin train` has it."""
    return {"pattern": rule.pattern, **changes_of(rule)}


class Remedies:
    def __init__(self, graph: Graph, units: list[Unit], target: Target) -> None:
        self._graph, self._target = graph, target
        self._kernels = {unit.node.name: unit for unit in units if unit.wrapper}
        self.names = {node.op: node.name for node in graph.layers()}
        # The layers that round their own output, by that quantizer.
        self._outputs = {
            node.op: layer_before(graph, node).name
            for node in graph.layers()
            if isinstance(node.op, Quantizer) and node.op.reason == "output"
        }

    def _has_gated_activation(self, name: str) -> bool:
        activations = {node.name for node in self._graph.nodes if node.whole_if("activation") == name}
        return any(node.whole_if("gate") in activations for node in self._graph.nodes)

    def for_rounder(self, rounder: Rounder) -> Remedy | None:
        return self._for_kernel(rounder) if isinstance(rounder, KernelWrapper) else self._for_quantizer(rounder)

    def rule(self, name: str, changes: dict[str, Any]) -> Rule:
        """Restates what the layer has now, since the rule takes the place of any other that matched it."""
        if changes.get("skip"):
            return Rule(exactly(name), skip=True)
        kept: dict[str, Any] = {"quantize_output": True} if name in self._outputs.values() else {}
        if unit := self._kernels.get(name):
            wrapper, wrappers = unit.node.op, [other.node.op for other in self._kernels.values()]
            bits = min((quantizer.grid.bits for quantizer in unit.quantizers), default=None)
            # A rule's width would also narrow the product inside a swish that was taken out of the layer.
            if bits and self._has_gated_activation(name):
                bits = BYTE_BITS
            kept |= {"weight_bits": wrapper.grid.bits, "activation_bits": bits}
            if not all(other.per_channel for other in wrappers):
                kept["per_channel"] = wrapper.per_channel
            if not all(other.grid.narrow for other in wrappers):
                kept["narrow_range"] = wrapper.grid.narrow
        return Rule(exactly(name), **kept | changes)

    def added_bytes(self, name: str, changes: dict[str, Any]) -> int:
        """As `summary` counts them."""
        if name not in self._kernels:
            return 0
        wrapper = self._kernels[name].node.op
        codes, steps = math.prod(wrapper.kernel.shape), wrapper.channels or 1
        now = math.ceil(codes * wrapper.grid.bits / 8) + 4 * steps
        if changes.get("skip"):
            return 4 * codes - now
        loses_blocks = wrapper.block_size and "weight_bits" in changes
        steps = len(_peaks(wrapper)) if changes.get("per_channel") or loses_blocks else steps
        return math.ceil(codes * changes.get("weight_bits", wrapper.grid.bits) / 8) + 4 * steps - now

    def _for_kernel(self, wrapper: KernelWrapper) -> Remedy | None:
        name, changes, words = self.names[wrapper], dict[str, Any](), []
        if wrapper.grid.has_few_bits:
            changes["weight_bits"] = BYTE_BITS
            words.append("8-bit weights")
        if not wrapper.per_channel and _is_uneven(wrapper):
            changes["per_channel"] = True
            words.append("a scale per channel")
        if changes:
            return Remedy({name: changes}, " with ".join(words))
        if self._target.integer_only:
            return None
        return Remedy({name: {"skip": True}}, "the layer in float", goes_float=True)

    def _for_quantizer(self, quantizer: Quantizer) -> Remedy | None:
        """A quantizer stays for as long as any layer asks for it, so each of them gets a rule."""
        calls = [node for node in self._graph.nodes if node.op is quantizer]
        askers = [asker for call in calls for asker in self._askers(call.outputs[0], quantizer)]
        if not all(map(has_a_lasting_name, askers)):
            return None
        names = [asker.name for asker in askers] + ([self._outputs[quantizer]] if quantizer in self._outputs else [])
        if names and quantizer.grid.dynamic_block:
            return Remedy({name: dict.fromkeys(_WIDTHS, BYTE_BITS) for name in names}, "FP8 weights and inputs")
        if names and quantizer.grid.is_coarse:
            return Remedy({name: {"activation_bits": BYTE_BITS} for name in names}, "8-bit inputs")
        # Where ops pass integers to each other, the previous op rounds its result whatever its readers ask for.
        is_result = self._target.quantizes_results and quantizer.reason != "input of an integer op"
        if not names or is_result or self._target.integer_only:
            return None
        return Remedy({name: {"activation_bits": None} for name in names}, "float inputs", goes_float=True)

    def _askers(self, tensor: Tensor, quantizer: Quantizer) -> list[Node]:
        # Where ops pass integers to each other, one without a kernel sets the width only through a rule for fewer bits.
        others_ask = not self._target.quantizes_results or quantizer.grid.is_coarse
        readers = readers_of(self._graph, tensor)
        return [x for x in readers if isinstance(x.op, KernelWrapper) or (others_ask and asks_for_codes(x))]


def _peaks(wrapper: KernelWrapper) -> np.ndarray:
    columns = as_columns(wrapper.exact_kernel(), wrapper.channel_axes)
    return np.abs(ops.convert_to_numpy(columns)).max(axis=0).astype(float)


def _is_uneven(wrapper: KernelWrapper) -> bool:
    """Whether per-channel scales would be at least twice as fine as the shared one, in the root mean square."""
    peaks = _peaks(wrapper)
    alive = peaks[peaks > 0]
    return bool(alive.size and np.mean((alive.max() / alive) ** 2) >= 4)
