"""From a Keras model to a flat graph, without touching the model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import keras
from keras import ops, tree

from qat_plugin.errors import QATError
from qat_plugin.tracing.graph import Graph, Node, Tensor, like, mask_of, tensors_in, with_results
from qat_plugin.tracing.history import recorded_graph
from qat_plugin.tracing.keras_private import functional_inside
from qat_plugin.tracing.modes import FixedMode
from qat_plugin.tracing.parts import read_part, without_name_carriers
from qat_plugin.tracing.penalties import with_activity_penalty
from qat_plugin.tracing.registry import DECLARED, is_from
from qat_plugin.versioning import Versioned

# Gives the calls inside a layer, on stand-ins for the node's inputs. It sets `node.kept` if the layer is to stay.
Opener = Callable[[Node], Graph | None]


def trace(model: keras.Model, opener: Opener | None = None) -> Graph:
    """Nested models are always inlined; `opener` may open other layers too."""
    body = functional_of(model)
    if body is None:
        raise QATError(f"Expected a built Functional or Sequential Keras model, but got {model!r}.")
    top = with_activity_penalty(recorded_graph(body.inputs, body.outputs), Node("", model, (), {}))
    tracer = _Tracer(opener, top)
    outputs = tracer.inline(top, body.inputs, None)
    structure = tree.pack_sequence_as(body.output, outputs)
    return tracer.finish(model.name, body.input, structure, body.output_names)


def trace_call(model: keras.Layer, inputs: Any, body: Graph, opener: Opener) -> Graph:
    """The graph of a subclassed model, given the `body` of its call on `inputs`."""
    tracer = _Tracer(opener, body)
    outputs = tracer.inline(body, tree.flatten(inputs), None)
    return tracer.finish(model.name, inputs, tree.pack_sequence_as(body.output_structure, outputs), None)


def trace_whole(node: Node, opener: Opener) -> Graph:
    """The graph of one call on tensors of its own. If the call has no name, those inside it keep theirs."""
    inputs = node.args[0] if len(tensors_in(node.args[:1])) == len(node.inputs) else node.inputs
    tracer = _Tracer(opener, Graph("", inputs, [], None, []))
    model = functional_of(node.op)
    whole = replace(node, outputs=[])
    outputs = tracer.add(whole, node)
    structure = with_results(whole.kept.body.output_structure, outputs) if whole.kept else outputs
    output_names = None if model is None else model.output_names
    return tracer.finish(node.op.name, inputs, structure, output_names)


def inlined_model(node: Node) -> keras.Model | None:
    """The Functional model whose calls take the node's place. A mask that is passed by hand would not reach them."""
    return functional_of(node.op) if _has_masks(node) or "mask" not in node.kwargs else None


def _has_masks(node: Node) -> bool:
    return any(mask_of(tensor) is not None for tensor in node.inputs)


def functional_of(layer: Any) -> keras.Model | None:
    """The Functional model that computes `layer`, if one does."""
    if not isinstance(layer, keras.Model) or not is_from("keras", type(layer).call):
        return None
    body = functional_inside(layer) if isinstance(layer, keras.Sequential) else layer
    return body if isinstance(body, keras.Function) else None


class _Tracer:
    def __init__(self, opener: Opener | None, top: Graph) -> None:
        self._opener = opener
        self._nodes: list[Node] = []
        self._names: dict[int, tuple[Any, str]] = {}
        self._taken: set[str] = set()
        # A generated name such as "block.conv" must not take the name of a top-level layer or input.
        self._reserved = top.names()

    def inline(self, body: Graph, inputs: Sequence[Tensor], parent: Node | None) -> list[Tensor]:
        def visit(call: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
            op, training, number = call.op, call.training, call.call_number
            if type(op) is FixedMode:
                op, training, number = op.layer, op.mode, op.call_number
            name = self._name(op, call.name, parent)
            node = Node(name, op, args, kwargs, training=training, key=call.key, call_number=number, known=call.known)
            node.part = call.part or read_part(op)
            if parent is not None:
                if node.part is not None:
                    # A part that was split off just now does not know its whole's name.
                    names = filter(None, (parent.name, node.part.whole))
                    node.part = node.part._replace(whole=".".join(names))
                node.parents = (*parent.parents, parent)
                node.training = parent.training if training is None else training
            return self.add(node, call)

        return body.run(inputs, visit)

    def finish(self, name: str, inputs: Any, outputs: Any, output_names: Sequence[str] | None) -> Graph:
        graph = Graph(name, inputs, outputs, output_names, self._nodes)
        records = (node.op.record.get(DECLARED, {}) for node in graph.nodes if isinstance(node.op, Versioned))
        declared = {name: entry for record in records for name, entry in record.items()}
        return without_name_carriers(graph.with_nodes([replace(node, declared=declared) for node in graph.nodes]))

    def _name(self, op: Any, own: str, parent: Node | None) -> str:
        if parent and not own:
            # The part that takes the place of the whole.
            self._names[id(op)] = op, parent.name
        if id(op) not in self._names:
            name = stem = f"{parent.name}.{own}" if parent and parent.name else own
            suffix = 0
            while name in self._taken or (parent and name in self._reserved):
                suffix += 1
                name = f"{stem}_{suffix}"
            self._taken.add(name)
            self._names[id(op)] = op, name
        return self._names[id(op)][1]

    def add(self, node: Node, recorded: Node) -> list[Tensor]:
        body = self._opener(node) if self._opener else None
        model = inlined_model(node)
        if node.kept:
            node.kept.before = self._nodes
        if model is not None:
            body = with_activity_penalty(body or recorded_graph(model.inputs, model.outputs), node)
        if body is not None:
            inputs = node.inputs if model is None else self._fit_inputs(node, model)
            node.outputs = self.inline(body, inputs, node)
            return node.outputs
        # A nested model may have been defined without the masks that it is called with.
        masked = _has_masks(node) and not _has_masks(recorded)
        outputs = recorded.outputs
        # A nested model may have been defined on vaguer shapes than it is called with.
        if [t.shape for t in node.inputs] != [t.shape for t in recorded.inputs]:
            outputs = tensors_in(node.op.compute_output_spec(*node.args, **node.kwargs))
        node.outputs = [like(tensor, masked and getattr(node.op, "supports_masking", False)) for tensor in outputs]
        self._nodes.append(node)
        return node.outputs

    def _fit_inputs(self, node: Node, model: keras.Model) -> list[Tensor]:
        """Do what a model does to its inputs: match them by name, convert them, mend a trailing unit axis."""
        given = node.args[0] if node.args else node.kwargs["inputs"]
        if isinstance(given, dict) and not isinstance(model.input, dict):
            given = [given[expected.name] for expected in model.inputs]
        elif isinstance(given, dict):
            given = {key: given[key] for key in model.input}
        fitted = []
        for tensor, expected in zip(tree.flatten(given), model.inputs, strict=True):
            source = result = like(tensor)
            if tensor.dtype != expected.dtype and not ("float" in tensor.dtype and "float" in expected.dtype):
                result = ops.cast(result, expected.dtype)
            if tensor.ndim != expected.ndim:
                mend = ops.expand_dims if tensor.ndim < expected.ndim else ops.squeeze
                result = mend(result, -1)
            fitted += self.inline(recorded_graph([source], [result]), [tensor], node)
        return fitted
