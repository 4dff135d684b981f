"""Carry out a plan, on copies of the layers."""

import functools
import math
from collections import Counter
from dataclasses import replace
from typing import Any

import keras

from qat_plugin.ir.patterns import before_any_kernel, positions, readers_through_moves
from qat_plugin.layers.activation import ActivationQuantizer, FrozenQuantizer, Quantizer, SkipQuantizer
from qat_plugin.layers.batch_norm import training_class
from qat_plugin.layers.block_layer import BlockLayer
from qat_plugin.layers.integer_bias import IntegerBiasLayer
from qat_plugin.layers.mends import RULED
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.layers.wiring import introduce_neighbours
from qat_plugin.numerics.blocks import block_shape
from qat_plugin.planning.plan import KernelPlan, Plan, Site
from qat_plugin.planning.schemes import NormScale, TrainedRule
from qat_plugin.planning.settings import Settings
from qat_plugin.planning.support import Target
from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.graph import Graph, Node, Tensor, fresh_name, like
from qat_plugin.tracing.importing import Imported
from qat_plugin.tracing.keras_private import maker
from qat_plugin.tracing.parts import note_sources

_SETTINGS_OF_A_KERNEL = "weight_bits", "per_channel", "block_size", "narrow_range"


def rewrite(graph: Graph, imported: Imported, decisions: Plan, dtype_policy: str | None, settings: Settings) -> Graph:
    ops = _copied_layers(graph, imported, decisions, dtype_policy)
    nodes: list[Node] = []
    replaced: dict[Tensor, Tensor] = {}
    placed: dict[Site, Node] = {}
    taken = graph.names()

    def place(site: Site) -> Tensor:
        if site not in placed:
            tensor = imported.tensor[site.value]
            source = graph.producer.get(tensor) or maker(tensor)
            name = fresh_name(f"{source.name}.quant", taken)
            quantizer = placed[site.shared_with].op if site.shared_with else _quantizer(site, name, decisions.target)
            options = {"observe": False} if site.shared_with and not site.shared_with.fixed else {}
            given = replaced.get(tensor, tensor)
            placed[site] = Node(quantizer.name, quantizer, (given,), options, [like(tensor)])
            nodes.append(placed[site])
        return placed[site].outputs[0]

    for node in graph.nodes:
        edges = {t: (imported.instruction[node], imported.value[t]) for t in node.inputs}
        own = {t: place(decisions.inputs[edge]) for t, edge in edges.items() if edge in decisions.inputs}
        inputs = {t: replaced[t] for t in node.inputs if t in replaced} | own
        nodes.append(replace(node.reading(inputs), op=ops[node.name]))
        replaced.update({t: place(site) for t in node.outputs if (site := decisions.outputs.get(imported.value[t]))})
    _mark_ruled(imported, decisions, settings, ops, placed)
    graph = graph.with_nodes(nodes, replaced)
    # Kept blocks get new wrappers later, and all scales are initialized then.
    introduce_neighbours(graph, starts_scales=not any(block.kept for node in nodes for block in node.parents))
    return graph


def _mark_ruled(
    imported: Imported, decisions: Plan, settings: Settings, ops: dict[str, Any], placed: dict[Site, Node]
) -> None:
    """Mark the layers whose format the user has set, which calibration must leave as it is."""
    choices = settings.choices(imported).items()
    own = {node: choice for node, choice in choices if not isinstance(choice.rule, TrainedRule)}
    for node, choice in own.items():
        if node.name in decisions.kernels and any(map(choice.sets, _SETTINGS_OF_A_KERNEL)):
            ops[node.name].note(**{RULED: True})
    with_widths = {
        node for node, choice in own.items() if choice.sets("activation_bits") and choice.scheme.activation_bits
    }
    for site, call in placed.items():
        is_read = not with_widths.isdisjoint(readers_through_moves(imported.program, site.value))
        if site.reason == "output" or is_read:
            call.op.note(**{RULED: True})


def _copied_layers(graph: Graph, imported: Imported, decisions: Plan, dtype_policy: str | None) -> dict[str, Any]:
    """Copies of the layers by name, wrapped where their kernels are quantized."""
    copier, copies = Copier(), {}
    # A softmax in 16 bits underflows, and a Lambda may hold float32 constants.
    last = [graph.producer[tensor] for tensor in graph.outputs if tensor in graph.producer]
    wide = {call.name for node in last for call in (node, *node.parents)} | before_any_kernel(imported.program)
    wide |= {node.name for node in graph.nodes if isinstance(node.op, keras.layers.Lambda)}
    # Ids need float32 even where the layer's own policy has 16 bits.
    ids = positions(imported.program)
    on_ids = {node.name for node in imported.program.nodes if ids.intersection(node.outputs)}
    calls = Counter(node.name for node in graph.nodes)
    for name, node in {node.name: node for node in graph.nodes}.items():
        copier.dtype = "float32" if name in on_ids or (dtype_policy and name in wide) else dtype_policy
        copies[name] = copier(node.op, name, training_class(node.op))
        note_sources(*(getattr(op, "variables", ()) for op in (copies[name], node.op)))
        if kernel := decisions.kernels.get(name):
            # Each call has a bias scale of its own, so a layer with several has its bias rounded only by `freeze`.
            has_one_bias = imported.instruction[node].op.has_channel_bias and calls[name] == 1
            copies[name] = _wrapper(copies[name], kernel, decisions.target, has_one_bias)
    return copies


def _wrapper(layer: keras.Layer, kernel: KernelPlan, target: Target, has_one_bias: bool) -> QuantizedLayer:
    layout, qtype = kernel.layout, kernel.format.type
    cls: Any = IntegerBiasLayer if has_one_bias and target.quantizes_results else QuantizedLayer
    scales = math.prod(kernel.format.scale_shape(layout.shape)) if kernel.format.block else None
    if size := kernel.format.block_size:
        cls = functools.partial(BlockLayer, blocked_shape=block_shape(layout.shape, layout.channel_axes, size))
        scales = math.prod(layout.shape) // size
    wrapper = cls(
        layer,
        layout.attribute,
        layout.channel_axes,
        qtype,
        channels=scales,
        learned=(kernel.widened_from or qtype).has_few_bits,
        widened_from=kernel.widened_from,
        offset_shape=layout.shape if kernel.adaptive else None,
    )
    norm_scale = None if kernel.norm_scale is NormScale.APART else kernel.norm_scale.value
    wrapper.note(target=target.name, norm_scale=norm_scale)
    return wrapper


def _quantizer(site: Site, name: str, target: Target) -> Quantizer:
    if site.fixed:
        return FrozenQuantizer(
            site.qtype, site.reason, site.fixed.scale, site.fixed.zero_point, name=name, target=target.name
        )
    if site.beside:
        return SkipQuantizer(site.qtype, site.reason, False, site.widened_from, name=name, target=target.name)
    learned = (site.widened_from or site.qtype).is_coarse
    return ActivationQuantizer(site.qtype, site.reason, learned, site.widened_from, name=name, target=target.name)
