"""Remedies as the report suggests them: rules that go before the user's own, each with its cost in bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from qat_plugin.guard.remedies import Remedies, Remedy
from qat_plugin.guard.simulation import Rounder, quantizer_nodes
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import input_quantizer
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.numerics.channels import as_columns
from qat_plugin.numerics.qtype import BYTE_BITS
from qat_plugin.planning.schemes import Rule, exactly, overrides
from qat_plugin.tracing.graph import Graph


@dataclass(frozen=True)
class Suggestion:
    layer: str
    rule: Rule
    description: str
    added_bytes: int


def rule_as_dict(rule: Rule) -> dict[str, Any]:
    """As a settings file of `qat-plugin train` has it."""
    settings = {"skip": True} if rule.skip else overrides(rule)
    return {"pattern": rule.pattern, **settings}


def mildest_remedy(remedies: Remedies, layer: Rounder) -> Remedy | None:
    """8 bits and a scale per channel, or else float. None if the target has no more to give."""
    remedy = _for_kernel(remedies, layer) if isinstance(layer, KernelWrapper) else _for_quantizer(remedies, layer)
    if remedy is None or remedy.is_partial or not remedy.changes:
        return None
    return None if remedy.goes_float and remedies.target.integer_only else remedy


def suggestions_for(remedies: Remedies, chosen: Sequence[Remedy]) -> list[Suggestion]:
    """One for each layer."""
    kernels = {node.name: node.op for node in remedies.kernels}
    rounding_outputs = _layers_with_quantized_output(remedies)
    suggestions = []
    for name, settings in remedies.merged(remedy.changes for remedy in chosen).items():
        wrapper = kernels.get(name)
        own = [remedy for remedy in chosen if name in remedy.changes]
        # The rule takes the place of any other that matched the layer, so it restates what the layer has now.
        restated: dict[str, Any] = {}
        if settings.get("skip"):
            own = [remedy for remedy in own if remedy.changes[name].get("skip")]
        else:
            restated |= {"quantize_output": True} if name in rounding_outputs else {}
            restated |= _present_settings(remedies, wrapper) if wrapper else {}
        rule = Rule(exactly(name), **restated | settings)
        description = " and ".join(sorted({remedy.description for remedy in own}))
        added_bytes = _added_bytes(wrapper, settings) if wrapper else 0
        suggestions.append(Suggestion(name, rule, description, added_bytes))
    return suggestions


def _for_kernel(remedies: Remedies, wrapper: KernelWrapper) -> Remedy:
    mild = []
    if wrapper.qtype.has_few_bits:
        mild.append(remedies.widened(wrapper, BYTE_BITS))
    if not wrapper.per_channel and _has_uneven_channels(wrapper):
        mild.append(remedies.per_channel(wrapper))
    if not mild:
        return remedies.in_float(wrapper)
    changes = remedies.merged(remedy.changes for remedy in mild)
    return Remedy(changes, " with ".join(remedy.description for remedy in mild))


def _for_quantizer(remedies: Remedies, quantizer: Quantizer) -> Remedy | None:
    if quantizer.qtype.has_few_bits:
        return remedies.widened(quantizer, BYTE_BITS)
    # The result of an integer op goes float only with the kernels on both sides of it, which is worth it for damage.
    if remedies.target.quantizes_results and remedies.writer(quantizer):
        return None
    return remedies.in_float(quantizer)


def _layers_with_quantized_output(remedies: Remedies) -> set[str]:
    writers = (remedies.writer(node.op) for node in quantizer_nodes(remedies.graph) if node.op.reason == "output")
    return {writer.name for writer in writers if writer}


def _present_settings(remedies: Remedies, wrapper: KernelWrapper) -> dict[str, Any]:
    quantizers = (input_quantizer(remedies.graph, call) for call in remedies.calls(wrapper))
    input_bits = min((quantizer.qtype.bits for quantizer in quantizers if quantizer), default=None)
    # A rule's width would also narrow the product inside a swish that was taken out of the layer.
    if input_bits and _has_gated_activation(remedies.graph, remedies.name(wrapper)):
        input_bits = BYTE_BITS
    settings: dict[str, Any] = {"weight_bits": wrapper.qtype.bits, "activation_bits": input_bits}
    if wrapper.qtype.reduced:
        # Only a rule without a width leaves the kernel as it is.
        del settings["weight_bits"]
    if not all(node.op.per_channel for node in remedies.kernels):
        settings["per_channel"] = wrapper.per_channel
    if not all(node.op.qtype.narrow for node in remedies.kernels):
        settings["narrow_range"] = wrapper.qtype.narrow
    return settings


def _has_gated_activation(graph: Graph, name: str) -> bool:
    activations = {node.name for node in graph.nodes if node.whole_if("activation") == name}
    return any(node.whole_if("gate") in activations for node in graph.nodes)


def _added_bytes(wrapper: KernelWrapper, settings: dict[str, Any]) -> int:
    """As `summary` counts them."""
    weights = math.prod(wrapper.kernel.shape)
    scales = wrapper.channels or 1
    before = math.ceil(weights * wrapper.qtype.nominal_bits / 8) + 4 * scales
    if settings.get("skip"):
        return 4 * weights - before
    loses_blocks = wrapper.block_size and "weight_bits" in settings
    if settings.get("per_channel") or loses_blocks:
        scales = len(_channel_peaks(wrapper))
    bits = settings.get("weight_bits", wrapper.qtype.nominal_bits)
    return math.ceil(weights * bits / 8) + 4 * scales - before


def _channel_peaks(wrapper: KernelWrapper) -> np.ndarray:
    columns = as_columns(wrapper.exact_kernel(), wrapper.channel_axes)
    return np.abs(ops.convert_to_numpy(columns)).max(axis=0).astype(float)


def _has_uneven_channels(wrapper: KernelWrapper) -> bool:
    """Whether per-channel scales would be at least twice as fine as the shared one, in the root mean square."""
    peaks = _channel_peaks(wrapper)
    alive = peaks[peaks > 0]
    return bool(alive.size and np.mean((alive.max() / alive) ** 2) >= 4)
