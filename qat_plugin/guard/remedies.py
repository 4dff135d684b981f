"""Which settings, on which layers of the float model, give a kernel or a quantizer more precision.

The damage warning, the report's advice and `tune` each choose among these remedies in their own way.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import keras

from qat_plugin.guard.simulation import Rounder, kernel_nodes
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import target_of_quantizers
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.planning.askers import askers_of
from qat_plugin.tracing.graph import Graph, Node, Tensor
from qat_plugin.tracing.handlers import handler_of
from qat_plugin.tracing.importing import Imported, keeps_quantization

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
