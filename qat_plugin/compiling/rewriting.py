"""Carry out a plan, on copies of the layers."""

from collections import Counter
from dataclasses import replace
from typing import Any

import keras

from qat_plugin.frontend.copying import Copier
from qat_plugin.frontend.graph import Graph, Node, Tensor, fresh_name, like
from qat_plugin.frontend.history import maker
from qat_plugin.frontend.rebuilding import computes_in_float16, rebuild
from qat_plugin.layers.activation import ActivationQuantizer, FrozenQuantizer, Quantizer
from qat_plugin.layers.batch_norm import ScheduledBatchNorm
from qat_plugin.layers.former_plan import Former
from qat_plugin.layers.integer_bias import IntegerBiasLayer
from qat_plugin.layers.lookup import input_quantizer
from qat_plugin.layers.model import equip
from qat_plugin.layers.skip import SkipQuantizer, link_skips
from qat_plugin.layers.wrapper import QuantizedLayer
from qat_plugin.numerics.grid import Grid
from qat_plugin.planning.floats import before_any_kernel
from qat_plugin.planning.forms import has_channel_bias, keeps_grid, norm_after
from qat_plugin.planning.placement import Plan, Site
from qat_plugin.planning.schemes import NormScale
from qat_plugin.planning.targets import Target
from qat_plugin.training.loss_scaling import Float16Model

# Says what a layer of the quantized model is for: the name of a float layer, or a tensor and its grid.
Purpose = str | tuple[Tensor, Grid]


def quantized_model(graph: Graph, decisions: Plan, dtype_policy: str | None) -> tuple[keras.Model, Graph]:
    """The model, and its graph: on copies of the layers, with the plan's wrappers and quantizers."""
    rewritten, purposes = _rewrite(graph, decisions, dtype_policy)
    needs_loss_scaling = any(computes_in_float16(node.op) for node in rewritten.nodes)
    qmodel = rebuild(rewritten, cls=Float16Model if needs_loss_scaling else keras.Model)
    former = decisions.former and replace(decisions.former, kernels=decisions.kernels)
    equip(qmodel, (lambda: _former(graph, former, purposes)) if former else None)
    return qmodel, rewritten


def _former(graph: Graph, decisions: Plan, purposes: dict[Purpose, Any]) -> Former:
    rewritten, layers = _rewrite(graph, decisions, None)

    def counterpart(purpose: Purpose) -> Any:
        """A quantizer may have stood further up, on codes that were only moved since."""
        while purpose not in layers and not isinstance(purpose, str):
            source = graph.producer.get(purpose[0])
            if source is None or not keeps_grid(source):
                break
            purpose = source.inputs[0], purpose[1]
        return layers.get(purpose)

    pairs = {op: counterpart(purpose) for purpose, op in purposes.items()}
    for ours, theirs in pairs.items():
        # An optimizer has variables only for the layers that train.
        if isinstance(theirs, keras.Layer) and theirs.trainable != ours.trainable:
            theirs.trainable = ours.trainable
    return Former(rebuild(rewritten), {ours: theirs for ours, theirs in pairs.items() if type(ours) is type(theirs)})


def _rewrite(graph: Graph, decisions: Plan, dtype_policy: str | None) -> tuple[Graph, dict[Purpose, Any]]:
    copier = Copier()
    # A softmax in 16 bits underflows, and a Lambda may hold float32 constants.
    last = [graph.producer[tensor] for tensor in graph.outputs if tensor in graph.producer]
    wide = {call.name for node in last for call in (node, *node.parents)}
    wide |= before_any_kernel(graph) | {node.name for node in graph.nodes if isinstance(node.op, keras.layers.Lambda)}
    ops, calls = {node.name: node for node in graph.nodes}, Counter(node.name for node in graph.nodes)
    for name, node in ops.items():
        copier.dtype = "float32" if dtype_policy and name in wide else dtype_policy
        ops[name] = op = copier(node.op, name, _training_class(node.op))
        if (kernel := decisions.kernels.get(name)) is not None:
            # Each call has a bias grid of its own, so a layer with several has its bias rounded only by `freeze`.
            rounds_bias = decisions.target.quantizes_results and has_channel_bias(op) and calls[name] == 1
            ops[name] = op = (IntegerBiasLayer if rounds_bias else QuantizedLayer)(
                op,
                kernel.kernel.name,
                kernel.kernel.channel_axes,
                kernel.grid,
                channels=kernel.channels,
                learned=(kernel.widened_from or kernel.grid).bits < 8,
                widened_from=kernel.widened_from,
                offset_shape=getattr(op, kernel.kernel.name).shape if kernel.adaptive else None,
            )
            if kernel.norm_scale is not NormScale.APART:
                op.note(norm_scale=kernel.norm_scale.value)

    nodes: list[Node] = []
    replaced: dict[Tensor, Tensor] = {}
    placed: dict[Site, Node] = {}
    taken = graph.names()

    def place(site: Site) -> Tensor:
        if site not in placed:
            source = graph.producer.get(site.tensor) or maker(site.tensor)
            name = fresh_name(f"{source.name}.quant", taken)
            quantizer = placed[site.shares].op if site.shares else _quantizer(site, name, decisions.target)
            options = {"observe": False} if site.shares and not site.shares.fixed else {}
            given = replaced.get(site.tensor, site.tensor)
            placed[site] = Node(quantizer.name, quantizer, (given,), options, [like(site.tensor)])
            nodes.append(placed[site])
        return placed[site].outputs[0]

    for node in graph.nodes:
        own = {t: place(decisions.inputs[node, t]) for t in node.inputs if (node, t) in decisions.inputs}
        inputs = {t: replaced[t] for t in node.inputs if t in replaced} | own
        nodes.append(replace(node.reading(inputs), op=ops[node.name]))
        replaced.update({t: place(decisions.outputs[t]) for t in node.outputs if t in decisions.outputs})
    graph = graph.with_nodes(nodes, replaced)
    link_skips(graph, {node.op: placed[site.beside].op for site, node in placed.items() if site.beside})
    for node in graph.layers():
        if isinstance(node.op, QuantizedLayer):
            _introduce_neighbours(graph, node)
            node.op.fit_steps()
    purposes: dict[Purpose, Any] = {
        (site.tensor, site.grid): node.op for site, node in placed.items() if not site.shares
    }
    return graph, purposes | dict[Purpose, Any](ops.items())


def _introduce_neighbours(graph: Graph, node: Node) -> None:
    rounds_bias = isinstance(node.op, IntegerBiasLayer)
    if rounds_bias or node.op.norm_scale is NormScale.IN_KERNEL:
        norm = norm_after(graph, node, node.op.layer)
        node.op.sit_between(input_quantizer(graph, node) if rounds_bias else None, norm.op if norm else None)


def _quantizer(site: Site, name: str, target: Target) -> Quantizer:
    if site.fixed:
        return FrozenQuantizer(site.grid, site.reason, *site.fixed, name=name, target=target.name)
    if site.beside:
        return SkipQuantizer(site.grid, site.reason, False, site.widened_from, name=name, target=target.name)
    learned = (site.widened_from or site.grid).bits < 8
    return ActivationQuantizer(site.grid, site.reason, learned, site.widened_from, name=name, target=target.name)


def _training_class(op: Any) -> type | None:
    return ScheduledBatchNorm if type(op) is keras.layers.BatchNormalization else None
