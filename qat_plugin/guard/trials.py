"""Run a quantized model on a few examples: with all of its rounding, with some, or with none.

Nothing here is compiled, since one trace takes longer than all of these runs.
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from qat_plugin.guard.examples import Inputs
from qat_plugin.guard.parts import in_three_axes
from qat_plugin.guard.simulation import (
    Outputs,
    Override,
    Overrides,
    RoundedKernel,
    RoundedValues,
    Rounder,
    is_trained,
    kernel_nodes,
    quantizer_nodes,
    rounder_nodes,
    run_eagerly,
    unrounded,
)
from qat_plugin.guard.starving import Starved, starved_attention, starved_values, starved_weights
from qat_plugin.ir.attention import attentions
from qat_plugin.ir.program import Instruction
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.numerics.channels import as_columns, map_columns
from qat_plugin.numerics.qtype import MIN_SCALE
from qat_plugin.tracing.graph import Graph, Node
from qat_plugin.tracing.importing import Imported

# Below 8 bits some clipping is intended, so only values this many times beyond the range count as clipped.
_FAR_BEYOND = 4.0


@dataclass(frozen=True)
class Suspect:
    """A quantizer or a kernel that starves some of its values, or a quantizer that clips."""

    node: Node
    starved: Starved | None
    # The least and the largest value that reach a quantizer.
    observed_range: tuple[float, float] = (0.0, 0.0)
    clipped_share: float = 0.0

    @property
    def share(self) -> float:
        starved_share = self.starved.share if self.starved else 0.0
        return max(starved_share, self.clipped_share)


class Trials:
    """Runs the model with any part of its rounding switched off.

    What training has adapted to is no damage, so it is never switched off: trained rounding below 8 bits, and the
    clipping of a trained range. With `only`, just the layers of those names are.
    """

    def __init__(self, graph: Graph, inputs: Inputs, only: Collection[str] | None = None) -> None:
        idle = {node.op for node in quantizer_nodes(graph) if node.op.idle}
        self.graph = graph.with_ops(lambda node: None if node.op in idle else node.op) if idle else graph
        self.inputs = inputs
        nodes = rounder_nodes(self.graph)
        self.trained = {node.op for node in nodes if is_trained(node.op)}
        adapted = {layer for layer in self.trained if layer.qtype.has_few_bits}
        # Those that can be switched off.
        self.rounders = [node.op for node in nodes if (node.op not in adapted if only is None else node.name in only)]
        self._kernels = {node.op: RoundedKernel(node.op) for node in kernel_nodes(self.graph)}
        self._ranges = {node.op: RoundedValues.of(node.op) for node in quantizer_nodes(self.graph)}
        self._off = {layer: self._switched_off(layer) for layer in self.rounders}

    def floats(self) -> Outputs:
        return self.without(self.rounders)

    def without(self, switched_off: Collection[Rounder], recalibrated: Collection[Rounder] = ()) -> Outputs:
        """The `recalibrated` quantizers get the range of the values that reach them here."""
        fitted = {layer: _rounded_to_own_range for layer in recalibrated if isinstance(layer, Quantizer)}
        return self.run({**fitted, **self.switched_off(switched_off)})

    def with_only(self, rounding: Collection[Rounder], overrides: Overrides) -> Outputs:
        others = set(self.rounders).difference(rounding)
        return self.run({**self.switched_off(others), **overrides})

    def switched_off(self, layers: Collection[Rounder]) -> Overrides:
        return {layer: self._off.get(layer) or self._switched_off(layer) for layer in layers}

    def spared(self, wrapper: KernelWrapper) -> Overrides:
        """With this, the kernel's starved weights stay unrounded."""
        return {wrapper: lambda node: self._spare_weights(node)[0]}

    def without_starving(self) -> tuple[Outputs, list[Suspect]]:
        """The outputs with only the starved and clipped values left unrounded, and the layers that had such values."""
        suspects: list[Suspect] = []
        in_attention = _calls_in_attention(self.graph)

        def kernel(node: Node) -> Any:
            result, suspect = self._spare_weights(node)
            suspects.append(suspect)
            return result

        def values(node: Node, x: Any) -> Any:
            result, suspect = self._spare_values(node, x, node in in_attention)
            suspects.append(suspect)
            return result

        outputs = self.run({layer: values if isinstance(layer, Quantizer) else kernel for layer in self.rounders})
        return outputs, [suspect for suspect in suspects if suspect.share]

    def run(self, overrides: Overrides) -> Outputs:
        return run_eagerly(self.graph, self.inputs, {**self._kernels, **self._ranges, **overrides})

    def _switched_off(self, layer: Rounder) -> Override:
        if isinstance(layer, Quantizer) and layer in self.trained:
            ends = layer.ends()
            return lambda _, x: ops.clip(x, *ends)
        if isinstance(layer, Quantizer):
            return unrounded(layer)
        # Computed once for all runs.
        return functools.cache(unrounded(layer))

    def _spare_weights(self, node: Node) -> tuple[Any, Suspect]:
        wrapper: KernelWrapper = node.op
        axes = wrapper.channel_axes
        kernel, scales = self._kernels[wrapper].kernel, self._kernels[wrapper].scales
        exact = as_columns(self._off[wrapper](node), axes)
        starved = starved_weights(ops.convert_to_numpy(exact), scales, wrapper.qtype)
        if starved:
            kernel = map_columns(functools.partial(ops.where, starved.mask, exact), kernel, axes)
        return kernel, Suspect(node, starved)

    def _spare_values(self, node: Node, x: Any, is_attention: bool) -> tuple[Any, Suspect]:
        quantizer: Quantizer = node.op
        x = self._off[quantizer](node, x)
        values = ops.convert_to_numpy(x)
        if not values.size:
            return x, Suspect(node, None)
        rounding = self._ranges[quantizer]
        find_starved = starved_attention if is_attention else starved_values
        starved = find_starved(values, rounding.scale, rounding.qtype)
        spared = starved.mask if starved else np.False_

        least, largest = float(values.min()), float(values.max())
        low, high = _clipping_bounds(rounding)
        clipped_share = 0.0
        if least < low or largest > high:
            clipped = in_three_axes((values < low) | (values > high))
            clipped_share = np.count_nonzero(clipped) / clipped.size
            spared = spared | clipped

        result = rounding(node, x)
        if starved or clipped_share:
            spared = np.broadcast_to(spared, in_three_axes(values).shape).reshape(values.shape)
            mixed = np.where(spared, values, ops.convert_to_numpy(result))
            result = ops.convert_to_tensor(mixed)
        return result, Suspect(node, starved, (least, largest), clipped_share)


def _clipping_bounds(rounding: RoundedValues) -> tuple[float, float]:
    """Values beyond these count as clipped."""
    qtype, scale, zero_point = rounding.qtype, rounding.scale, rounding.zero_point
    margin = _FAR_BEYOND if qtype.is_coarse else 1.0
    low = scale * (qtype.low - 1 - zero_point)
    high = scale * (qtype.high + 1 - zero_point)
    return margin * low, margin * high


def _rounded_to_own_range(node: Node, x: Any) -> Any:
    qtype = node.op.qtype
    least = min(float(ops.min(x)), 0.0)
    largest = max(float(ops.max(x)), MIN_SCALE)
    if qtype.asymmetric:
        scale, zero_point = qtype.covering(least, largest)
    else:
        scale, zero_point = qtype.scale_for(max(largest, -least)), 0
    return RoundedValues(qtype, scale, round(zero_point))(node, x)


def _calls_in_attention(graph: Graph) -> set[Node]:
    """Those from a softmax up to the product that reads it."""
    imported = Imported(graph)
    found = set()
    for attention in attentions(imported.program):
        instruction: Instruction | None = attention.softmax
        while instruction and instruction is not attention.result:
            found.add(imported.node[instruction])
            instruction = imported.program.sole_consumer(instruction.result)
    return found
