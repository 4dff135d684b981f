"""The calls that a block or a model makes, for one that stays as it is and is quantized in place."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any

import keras

from qat_plugin.tracing.blocks import Untraceable, open_block
from qat_plugin.tracing.glue.cutting import Opened, cut_block
from qat_plugin.tracing.glue.layers import Glue, MaskOf, Remasked
from qat_plugin.tracing.graph import Graph, Node, like, tensors_in
from qat_plugin.tracing.handlers import Holder, build_without_trace
from qat_plugin.tracing.history import recorded_graph
from qat_plugin.tracing.keras_private import sublayers
from qat_plugin.tracing.signatures import Signature
from qat_plugin.tracing.tracer import inlined_model

_GLUE = "glue:"


@dataclass
class Body(Holder):
    """The graph's inputs are the signature's tensors. A Functional model has no signature, and takes any."""

    signature: Signature | None
    graph: Graph
    # Whether running the graph can take the place of the block's `call`.
    is_complete: bool = True
    # The keys of the layers that the block calls more or less often in training.
    irregular: frozenset[str] = frozenset()

    @property
    def repeats_a_layer(self) -> bool:
        return any(node.call_number for node in self.graph.nodes)


def is_glue(key: str) -> bool:
    return key.startswith(_GLUE)


def has_no_call(op: Any) -> bool:
    """Whether it is a model without a `call`, which only trains the models inside it.

    Its body then calls each of those on inputs of its own.
    """
    return isinstance(op, keras.Model) and type(op).call is keras.Model.call


def models_in(model: keras.Model) -> list[keras.Model]:
    return [layer for layer in model.layers if isinstance(layer, keras.Model)]


def _calls_of_models(node: Node) -> list[Node]:
    pairs = zip(models_in(node.op), node.args[0], strict=True)
    return [Node(model.name, model, (inputs,), {}) for model, inputs in pairs if inputs is not None]


def build_on(node: Node) -> None:
    for call in _calls_of_models(node) if has_no_call(node.op) else [node]:
        build_without_trace(call.op, call.args, call.kwargs)
    node.op.built = True


class BodyReader:
    """Gives each call in a body a key that is the same in any process, unlike the layer names that Keras numbers.

    Glue gets a key only if a quantizer may be placed on it, which requires that the graph can replace the block's
    `call`.
    """

    def __init__(self) -> None:
        self._bodies: dict[int, list[Body]] = defaultdict(list)
        self._keys: dict[int, dict[int, str]] = defaultdict(dict)

    def __call__(self, node: Node) -> Body:
        for body in self._bodies[id(node.op)]:
            if body.signature is None or body.signature.is_that_of(node):
                return body
        if (model := inlined_model(node)) is not None:
            signature, found = None, Opened(recorded_graph(model.inputs, model.output), True)
        else:
            signature = Signature.of(node)
            found = opened(replace(node, args=signature.args, kwargs=signature.kwargs))
        graph = self._with_keys(node.op, found.graph, found.is_complete)
        irregular = frozenset(call.key for call in graph.nodes if call.op in found.irregular)
        self._bodies[id(node.op)].append(Body(signature, graph, found.is_complete, irregular))
        return self._bodies[id(node.op)][-1]

    def _with_keys(self, block: keras.Layer, graph: Graph, is_complete: bool) -> Graph:
        own, keys, counts = set(map(id, sublayers(block))), self._keys[id(block)], Counter[str]()
        nodes, calls = [], Counter[str]()
        for node in graph.nodes:
            kind = type(node.op).__name__
            if id(node.op) in own:
                number = sum(key.rpartition("_")[0] == kind for key in keys.values())
                key = keys.setdefault(id(node.op), f"{kind}_{number}")
                nodes.append(replace(node, name=node.op.name, key=key, call_number=node.call_number or calls[key]))
                calls[key] += 1
            else:
                name = f"{kind.lower()}_{counts[kind]}"
                counts[kind] += 1
                nodes.append(replace(node, name=name, key=_GLUE + name if is_complete and _is_known(node.op) else ""))
        return graph.with_nodes(nodes)


def _is_known(op: Any) -> bool:
    return type(op) not in (Glue, MaskOf, Remasked)


def opened(node: Node) -> Opened:
    """Keras's own trace is tried first, as it sees a GELU where TensorFlow's sees five ops."""
    if has_no_call(node.op):
        calls = _calls_of_models(node)
        for call in calls:
            call.outputs = list(map(like, tensors_in(call.op.compute_output_spec(*call.args))))
        outputs = [tensor for call in calls for tensor in call.outputs]
        return Opened(Graph("", node.inputs, outputs, None, calls), False)
    try:
        return Opened(open_block(node, with_effects=True), True)
    except Untraceable:
        return cut_block(node)
