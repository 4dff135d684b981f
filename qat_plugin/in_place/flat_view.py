"""The flat graph of a model with layers that are quantized in place, as though their blocks were inlined."""

from dataclasses import replace
from typing import Any

import keras
from keras import tree

from qat_plugin.decompose.attention import consume_masks
from qat_plugin.decompose.old_formats import with_parts_of_old_formats
from qat_plugin.errors import QATError
from qat_plugin.in_place.handler import InPlace
from qat_plugin.in_place.slots import widest_quantizer_call
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import is_quantized, require_quantized, without_dormant
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.tracing.call_paths import path_of
from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.graph import Graph, Kept, Node, Tensor, fresh_name, like, mask_of, results_in, substitute
from qat_plugin.tracing.handlers import handler_of, has_handlers
from qat_plugin.tracing.importing import keeps_quantization
from qat_plugin.tracing.keras_private import with_mask
from qat_plugin.tracing.signatures import Signature
from qat_plugin.tracing.tasks import gives_logits, preprocessing_of
from qat_plugin.tracing.tracer import functional_of, trace, trace_whole

# A key in the settings. It marks a subclassed model that is the only layer of a Functional one, so that the names of
# its layers get no prefix.
IS_THE_MODEL = "is_the_model"


def flat_view(model: keras.Layer) -> Graph:
    """The graph holds the model's own wrappers and quantizers. Its other layers share the model's variables."""
    if handler_of(model) is None and functional_of(model) is None:
        raise QATError(
            f"{model.name!r} holds quantized layers, but was not quantized itself. Pass the quantized model, or "
            "quantize this one with keep_class=True."
        )
    viewer = _Viewer()
    graph = trace(model, viewer) if handler_of(model) is None else trace_whole(first_call(model), viewer)
    graph = graph.with_ops(lambda node: viewer.in_float(node.op) if has_handlers(node.op) else node.op)
    return consume_masks(_each_rounding_once(graph))


def kept_model(qmodel: keras.Model) -> keras.Model | None:
    """The user's own model, if that is quantized in place as a whole."""
    only = [
        layer
        for layer in qmodel.layers
        if (handler := handler_of(layer)) and handler.contents.settings.get(IS_THE_MODEL)
    ]
    return qmodel if handler_of(qmodel) else only[0] if only and len(trace(qmodel).nodes) == 1 else None


def first_call(layer: keras.Layer) -> Node:
    """The first recorded call of a layer that is quantized in place, on new symbolic inputs."""
    if (signature := handler_of(layer).contents.bodies[0].signature) is None:
        return Node("", layer, (functional_of(layer).input,), {})  # type: ignore[union-attr]
    inputs: dict[Tensor, Tensor] = {}
    for path, leaf in tree.flatten_with_path((signature.args, signature.kwargs)):
        if isinstance(leaf, Tensor):
            name = path[-1] if isinstance(path[-1], str) else f"inputs_{len(inputs)}" if inputs else "inputs"
            taken = {tensor.name for tensor in inputs.values()}
            inputs[leaf] = keras.Input(batch_shape=leaf.shape, dtype=leaf.dtype, name=fresh_name(name, taken))
            with_mask(inputs[leaf], mask_of(leaf))
    return Node("", layer, *substitute((signature.args, signature.kwargs), inputs))


class _Viewer:
    def __init__(self) -> None:
        self.in_float = Copier(share_weights=True, in_float=True)

    def __call__(self, node: Node) -> Graph | None:
        handler: InPlace | None = node.known.handler if node.known else handler_of(node.op)
        if handler is None and node.key:
            handler = handler_of(node.parents[-1].op).contents.glue.get(node.key)
        if handler is None:
            return None
        handler.follow_attributes(node.op)
        call, contents = Signature.of(node), handler.contents
        calls = [*(parent for parent in node.parents if parent.kept), node]
        path = path_of(calls, lambda block: handler_of(block.op).contents.name)
        if not (contents.is_block or contents.parts):
            outputs = node.op.compute_output_spec(*call.args, **call.kwargs)
            own = Node("", self.in_float(node.op), call.args, call.kwargs, list(map(like, results_in(outputs))))
            graph = Graph("", call.tensors, own.outputs, None, [own])
            return contents.slots.inserted(path, graph, widest_quantizer_call)
        graph = contents.bodies[0].graph
        if contents.bodies[0].signature is not None:
            body, inputs = handler.body_for(call.args, call.kwargs, any_size=True)
            if body is None:
                raise QATError(
                    f"{node.name!r} gets other arguments here than when it was quantized. Quantize the whole model."
                )
            known = dict(zip(inputs, body.graph.inputs, strict=True))
            graph = Graph("", substitute(call.tensors, known), body.graph.output_structure, None, body.graph.nodes)
        if not contents.is_block:
            return contents.slots.inserted(path, graph, widest_quantizer_call)
        node.kept = Kept(graph)
        if contents.settings.get(IS_THE_MODEL) and not node.parents:
            node.name = ""
        elif node.name == f"{contents.name}.inner":
            # It gave up its name to an output, but the layers inside it have not.
            node.name = contents.name
        return graph


def _each_rounding_once(graph: Graph) -> Graph:
    """Drop repeated roundings. Layers that share a quantizer each call it, since each may also be called alone."""
    nodes: list[Node] = []
    same: dict[Tensor, Tensor] = {}
    results: dict[tuple[Quantizer, Tensor], Tensor] = {}
    quantizer_of: dict[Tensor, Quantizer] = {}
    names: dict[Quantizer, str] = {}
    taken = {node.name for node in graph.nodes if not (isinstance(node.op, Quantizer) and _is_in_place(node))}
    for node in graph.nodes:
        node = node.reading(same)
        source, result = node.inputs[0], node.outputs[0]
        if isinstance(node.op, Quantizer) and _is_in_place(node):
            if quantizer_of.get(source) is node.op or (node.op, source) in results:
                same[result] = results.get((node.op, source), source)
                continue
            if node.op not in names:
                names[node.op] = fresh_name(node.op.name, taken)
            node, results[node.op, source] = replace(node, name=names[node.op], training=None), result
        if isinstance(node.op, Quantizer):
            quantizer_of[result] = node.op
        elif source in quantizer_of and keeps_quantization(node):
            quantizer_of.update(dict.fromkeys(node.outputs, quantizer_of[source]))
        nodes.append(node)
    return graph.with_nodes(nodes, same)


def _is_in_place(node: Node) -> bool:
    return any(parent.kept for parent in node.parents)


def trace_quantized(model: Any, caller: str) -> Graph:
    return without_dormant(trace_with_dormant(model, caller))


def trace_with_dormant(model: Any, caller: str) -> Graph:
    require_quantized(model, caller)
    graph = with_parts_of_old_formats(flat_view(model) if has_handlers(model) else trace(model))
    graph.preprocess, graph.gives_logits = preprocessing_of(model), gives_logits(model)
    for node in graph.layers():
        if not isinstance(node.op, KernelWrapper | Quantizer) and is_quantized(node.op):
            raise QATError(
                f"{caller} cannot see the quantized layers inside {node.name!r}. Pass the quantized model "
                "itself, or nest it in Functional and Sequential models only."
            )
    return graph
