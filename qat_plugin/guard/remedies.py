"""Which settings, on which layers of the float model, give a kernel or a quantizer more precision.

The damage warning, the report's advice and `tune` each choose among these remedies in their own way. Calibration
makes the same changes in place, without rules.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
from rich.filesize import decimal

from qat_plugin.guard.simulation import Rounder, kernel_nodes, quantizer_nodes
from qat_plugin.ir.attention import attentions
from qat_plugin.ir.ops import SelfContained
from qat_plugin.ir.patterns import writers_since_rounding
from qat_plugin.layers.activation import ActivationQuantizer, Quantizer
from qat_plugin.layers.lookup import target_of_quantizers
from qat_plugin.layers.mends import Change, is_ruled
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.numerics.qtype import QType
from qat_plugin.planning.askers import askers_of
from qat_plugin.planning.support import Result
from qat_plugin.tracing.graph import Graph, Node, Tensor
from qat_plugin.tracing.handlers import handler_of
from qat_plugin.tracing.importing import Imported, keeps_quantization, op_of

# The arguments of a `Rule`, by the name of its layer.
Changes = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Remedy:
    changes: Changes
    # Such as "8-bit inputs".
    description: str
    goes_float: bool = False
    # Whether it needs a rule for a call that no rule can name, and so may leave that call's rounding as it is.
    is_partial: bool = False


class Remedies:
    """For the layers of one quantized graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.target = target_of_quantizers(graph)
        self.kernels = kernel_nodes(graph)
        self._calls: dict[Rounder, list[Node]] = {}
        for node in graph.nodes:
            if isinstance(node.op, Rounder):
                self._calls.setdefault(node.op, []).append(node)

    def name(self, layer: Rounder) -> str:
        return self._calls[layer][0].name

    def calls(self, layer: Rounder) -> list[Node]:
        return self._calls[layer]

    def per_channel(self, wrapper: KernelWrapper) -> Remedy:
        return Remedy({self.name(wrapper): {"per_channel": True}}, "a scale per channel")

    def widened(self, layer: Rounder, bits: int) -> Remedy:
        if isinstance(layer, KernelWrapper):
            return Remedy({self.name(layer): {"weight_bits": bits}}, f"{bits}-bit weights")
        settings, description = {"activation_bits": bits}, f"{bits}-bit inputs"
        # A kernel in FP4 takes only inputs in FP4.
        if layer.qtype.dynamic_block:
            settings, description = {"weight_bits": bits, "activation_bits": bits}, "FP8 weights and inputs"
        deciders = [node for call in self._calls[layer] for node in self._deciders_of_width(call)]
        return _remedy([(node, settings) for node in deciders], description)

    def in_float(self, layer: Rounder) -> Remedy:
        """On an integer-only target, these rules are for the same model on ONNX Runtime."""
        if isinstance(layer, KernelWrapper):
            return Remedy({self.name(layer): {"skip": True}}, "the layer in float", goes_float=True)
        changes = [change for call in self._calls[layer] for change in self._changes_that_remove(call)]
        description = "the layer in float" if self.target.quantizes_results else "float inputs"
        return _remedy(changes, description, goes_float=True)

    def changes_in_place(self, group: tuple[Rounder, ...]) -> dict[Change, tuple[Rounder, ...]]:
        """What calibration may do to a kernel, or to one of `groups_of_quantizers`, and the layers that each changes.

        The cheapest comes first. The target runs all of them, and none goes against a rule.
        """
        if not all(map(self._may_change, group)):
            return {}
        first, changes = group[0], {}
        if isinstance(first, QuantizedLayer):
            # Stored scales are variables, whose shape has to stay.
            if not (first.per_channel or first.learned or first.adaptive):
                changes[Change.PER_CHANNEL] = group
        elif QType(self.target.widest_activation_bits).is_wide and not first.qtype.is_wide:
            changes[Change.WIDE] = group
        kernels = []
        if self.target.quantizes_results and isinstance(first, Quantizer):
            # Beside integer weights, ONNX Runtime rounds float inputs as it runs.
            kernels = list(dict.fromkeys([*self._kernels_reading(first), *self._kernels_that_must_write(first)]))
        leaves_a_kernel = not {*group, *kernels}.issuperset(node.op for node in self.kernels)
        if not self.target.integer_only and leaves_a_kernel and all(map(self._may_change, kernels)):
            changes[Change.FLOAT] = (*group, *kernels)
        return changes

    def cost_in_place(self, layer: Rounder, change: Change) -> str:
        if change is Change.FULL_RANGE:
            return "it costs nothing"
        if isinstance(layer, KernelWrapper):
            weights = math.prod(layer.kernel.shape)
            if change is Change.PER_CHANNEL:
                channels = math.prod(layer.kernel.shape[axis] for axis in layer.channel_axes)
                return f"it costs {decimal(4 * (channels - 1))}"
            added = decimal(4 * weights - math.ceil(weights * layer.qtype.bits / 8))
            return f"it costs {added}, and {self._share_of_work([layer])} of the kernels' work is done in float"
        way = "in 16 bits" if self.target.integer_only else "in float"
        if kernels := self._kernels_reading(layer):
            return f"{self._share_of_work(kernels)} of the kernels' work is done {way}, which is slower"
        return f"the ops that read it compute {way}, which is slower"

    def groups_of_quantizers(self) -> list[tuple[Rounder, ...]]:
        """Each alone, but for those of an attention that the runtime fuses only if all its inputs are quantized."""
        group_of: dict[Rounder, tuple[Rounder, ...]] = {node.op: (node.op,) for node in quantizer_nodes(self.graph)}
        program = self.imported.program
        for attention in attentions(program) if self.target.fuses_attention else ():
            sources = (program.quantizer_of.get(x) for x in (*attention.scores.inputs, *attention.result.inputs))
            group = tuple(dict.fromkeys(self.imported.node[source].op for source in sources if source))
            group_of |= dict.fromkeys(group, group)
        return list(dict.fromkeys(group_of.values()))

    def _may_change(self, layer: Rounder) -> bool:
        if isinstance(layer, ActivationQuantizer | QuantizedLayer):
            return not is_ruled(layer)
        # Of the layers with constant scales, only those that the runtime prescribes have others to take.
        source = self.graph.producer.get(self._calls[layer][0].inputs[0])
        is_prescribed = isinstance(layer, Quantizer) and source and self.target.fixed_qparams(op_of(source))
        return bool(is_prescribed) and not is_ruled(layer)

    def _kernels_reading(self, layer: Rounder) -> list[Rounder]:
        calls = self._calls[layer] if isinstance(layer, Quantizer) else []
        readers = (reader.op for call in calls for reader in self._askers(call)[0])
        return [op for op in dict.fromkeys(readers) if isinstance(op, KernelWrapper)]

    def _kernels_that_must_write(self, quantizer: Quantizer) -> Iterator[Rounder]:
        """Those whose integer op cannot give a float result, and has this quantizer for it."""
        imported = self.imported
        for call in self._calls[quantizer]:
            for writer in writers_since_rounding(imported.program, imported.instruction[call].inputs[0]):
                layer, row = imported.node[writer].op, self.target.support(writer)
                if isinstance(layer, KernelWrapper) and row and row.result is Result.ROUNDED:
                    yield layer

    def _share_of_work(self, kernels: Iterable[Rounder]) -> str:
        """Of the multiplications. A free axis counts as 32 long."""

        def work(call: Node) -> float:
            if isinstance(op_of(call), SelfContained):
                return 0
            results = math.prod(size or 32 for size in call.outputs[0].shape[1:])
            kernel = call.op.kernel.shape
            return results * math.prod(kernel) / math.prod(kernel[axis] for axis in call.op.channel_axes)

        own = sum(work(call) for kernel in kernels for call in self._calls[kernel])
        share = own / (sum(work(call) for node in self.kernels for call in self._calls[node.op]) or 1)
        return f"{share:.0%}" if share >= 0.01 else "under 1%"

    def writer(self, quantizer: Quantizer) -> Node | None:
        """The call that has it round its result, whoever reads that. None if it is there for its readers."""
        return self._askers(self._calls[quantizer][0])[1]

    def merged(self, all_changes: Iterable[Changes]) -> Changes:
        """One set of arguments for each layer, since only the first rule that matches it counts."""
        merged: Changes = {}
        for changes in all_changes:
            for name, settings in changes.items():
                merged[name] = _most_precise(merged.get(name, {}), settings)
        # A layer that goes float is not taken apart, so no rule could name its parts. Its rule covers them.
        in_float = tuple(f"{name}." for name, settings in merged.items() if self._is_all_float(name, settings))
        return {name: settings for name, settings in merged.items() if not name.startswith(in_float)}

    def leaves_no_kernel(self, changes: Changes) -> bool:
        """Whether every kernel would be in float, which `quantize` refuses."""
        skipped = [name for name, settings in changes.items() if settings.get("skip")]
        in_float = {node for name in skipped for node in self.kernels_within(name)}
        return in_float.issuperset(self.kernels)

    def kernels_within(self, name: str) -> list[Node]:
        """The kernels that a rule of this name reaches. A recurrent layer's rule also reaches its input kernel."""
        return [node for node in self.kernels if node.name == name or node.name.startswith(f"{name}.")]

    def kernel_before(self, tensor: Tensor) -> Node | None:
        """The last kernel that `tensor` depends on."""
        needed = {tensor}
        for node in reversed(self.graph.nodes):
            if needed.intersection(node.outputs):
                if isinstance(node.op, KernelWrapper):
                    return node
                needed.update(node.inputs)
        return None

    @functools.cached_property
    def imported(self) -> Imported:
        return Imported(self.graph)

    def _askers(self, call: Node) -> tuple[list[Node], Node | None]:
        imported = self.imported
        readers, writer = askers_of(imported.program, imported.instruction[call], call.op.reason, self.target)
        return [imported.node[reader] for reader in readers], imported.node[writer] if writer else None

    def _deciders_of_width(self, call: Node) -> list[Node]:
        """The calls whose `activation_bits` set the width of this call of a quantizer."""
        readers, writer = self._askers(call)
        if writer and call.op.reason == "output":
            return [writer, *readers]
        if writer and not readers:
            # A result that no integer op reads is as wide as its float readers want, or else as its last op does.
            return list(self._float_readers(call.outputs[0])) or [self.graph.producer[call.inputs[0]]]
        return readers

    def _float_readers(self, tensor: Tensor) -> Iterator[Node]:
        for reader in self.graph.consumers[tensor]:
            if keeps_quantization(reader):
                yield from self._float_readers(reader.outputs[0])
            elif not isinstance(reader.op, Quantizer):
                yield reader

    def _changes_that_remove(self, call: Node) -> Iterator[tuple[Node, dict[str, Any]]]:
        """A quantizer stays for as long as any call asks for it, so each of them gets a rule."""
        readers, writer = self._askers(call)
        if writer and call.op.reason == "output":
            yield writer, {"quantize_output": False}
        if not self.target.quantizes_results:
            yield from ((reader, {"activation_bits": None}) for reader in readers)
            return
        # Beside integer weights, ONNX Runtime rounds float inputs as it runs.
        yield from ((reader, {"skip": True}) for reader in readers if isinstance(reader.op, KernelWrapper))
        # All ops after a float kernel are float, up to the next one.
        if writer and (kernel := self.kernel_before(call.inputs[0])):
            yield kernel, {"skip": True}

    def _is_all_float(self, name: str, settings: dict[str, Any]) -> bool:
        has_float_inputs = "activation_bits" in settings and settings["activation_bits"] is None
        return bool(settings.get("skip")) or (has_float_inputs and not self.kernels_within(name))


def _remedy(wanted: list[tuple[Node, dict[str, Any]]], description: str, goes_float: bool = False) -> Remedy:
    changes: Changes = {}
    for node, settings in wanted:
        if _can_be_named(node):
            changes[node.name] = _most_precise(changes.get(node.name, {}), settings)
    is_partial = any(node.name not in changes for node, _ in wanted)
    return Remedy(changes, description, goes_float, is_partial)


def _can_be_named(node: Node) -> bool:
    """Whether a rule can name it. A `keras.ops` call gets a new name on each trace, except in a block kept whole."""
    return isinstance(node.op, keras.Layer) or any(handler_of(parent.op) for parent in node.parents[-1:])


def _most_precise(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Two sets of arguments for one layer, as one. Float wins over any width."""
    if first.get("skip") or second.get("skip"):
        return {"skip": True}
    merged = first | second
    for setting in first.keys() & second.keys() & {"weight_bits", "activation_bits"}:
        widths = first[setting], second[setting]
        merged[setting] = None if None in widths else max(widths)
    return merged
