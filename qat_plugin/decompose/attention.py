"""`MultiHeadAttention` is its projections, and the attention between them, which has no weights."""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

import keras
from keras import layers

from qat_plugin.decompose.builders import PartBuilder, WholeBuilder
from qat_plugin.ir.ops import Op, Reshape
from qat_plugin.tracing.call import Call, OwnLayer
from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.graph import Graph, Node, Tensor, fresh_name, mask_of, substitute
from qat_plugin.tracing.keras_private import build_without_projections, direct_sublayers
from qat_plugin.versioning import Versioned, serializable

# In the order of the layer's arguments. A projection's role is the name that Keras gives it.
_INPUTS = "query", "value", "key"


@serializable
class Projection(Versioned, layers.EinsumDense):
    """A projection of an attention layer, through which the mask has to pass."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_masking = True


@serializable
class AttentionCore(Versioned, layers.MultiHeadAttention):
    """Attention over queries, keys and values that are already projected."""

    def build(self, query_shape: Any, value_shape: Any, key_shape: Any = None) -> None:
        build_without_projections(self, len(query_shape))

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        return keras.Operation.compute_output_spec(self, *args, **kwargs)


@serializable
class Unmasked(OwnLayer, Versioned, keras.Layer):
    """The tensor without its mask."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.supports_masking = True

    def call(self, inputs: Any) -> Any:
        return keras.ops.copy(inputs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None

    def as_op(self, call: Call) -> Op:
        """A reshape that changes nothing, because `freeze` would drop an `Identity`."""
        return Reshape(kept=len(call.shape))


def applies_to(node: Node) -> bool:
    return type(node.op) is layers.MultiHeadAttention


def split(parts: PartBuilder) -> list[Tensor]:
    whole = parts.whole.op
    arguments = inspect.signature(whole.call).bind(*parts.whole.args, **parts.whole.kwargs).arguments
    query, value, key = (arguments.pop(role, None) for role in _INPUTS)
    dense_layers = _projections_of(whole)

    def project(role: str, x: Tensor) -> Tensor:
        return parts.layer(role, partial(_projection, dense_layers[role]))(x)

    projected = project("query", query), project("value", value), project("key", value if key is None else key)
    core = parts.layer("attention", partial(_core, whole))
    attended, *scores = keras.tree.flatten(core(*projected, **arguments))
    if "gate" in dense_layers:
        gating = parts.layer("gating", lambda name: layers.Multiply(name=name, dtype=whole.dtype_policy))
        attended = gating([attended, project("gate", query)])
    return [project("attention_output", attended), *scores]


def _projections_of(whole: keras.Layer) -> dict[str, keras.Layer]:
    return {layer.name: layer for layer in direct_sublayers(whole) if type(layer) is layers.EinsumDense}


def _projection(dense: keras.Layer, name: str) -> keras.Layer:
    projection = Copier(share_weights=True)(dense, name, Projection)
    projection.supports_masking = True
    return projection


def _core(whole: keras.Layer, name: str) -> keras.Layer:
    config = {**whole.get_config(), "name": name}
    if config.get("use_gate"):
        config["use_gate"] = False
    return AttentionCore(**config)


def consume_masks(graph: Graph) -> Graph:
    """Keras's attention strips its inputs' masks for all later readers. Do the same, as models are trained so."""
    nodes, taken = [], graph.names()
    unmasked: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        nodes.append(node.reading(unmasked))
        if type(node.op) is not AttentionCore:
            continue
        for projected in node.args[: len(_INPUTS)]:
            source = graph.producer[projected].inputs[0]
            if mask_of(source) is not None and source not in unmasked:
                unmasked[source] = Tensor(source.shape, dtype=source.dtype)
                layer = Unmasked(name=fresh_name(f"{node.name}.unmasked_{len(unmasked)}", taken))
                nodes.append(Node(layer.name, layer, (source,), {}, [unmasked[source]]))
    return graph.with_nodes(nodes)


def join(wholes: WholeBuilder, core: Node) -> Node | None:
    if type(core.op) is not AttentionCore:
        return None
    name = core.whole_if("attention") or core.name
    projected = dict(zip(_INPUTS, core.args, strict=False))
    parts = {role: wholes.graph.producer[tensor] for role, tensor in projected.items()}
    result, *scores = core.outputs
    # The last parts are missing where only the attention scores are used.
    if gating := wholes.reader(result, "gating", name):
        parts["gate"] = wholes.graph.producer[gating.inputs[1]]
        result = gating.outputs[0]
    if output := wholes.reader(result, "attention_output", name):
        parts["attention_output"] = output
        result = output.outputs[0]
    layer = wholes.layer(core, lambda: _whole(core, parts, wholes.unused_name(name)))
    # Another call of the layer may have the parts that this one lacks.
    _take_projections(layer, parts)
    args = substitute(core.args, {tensor: wholes.source(tensor) for tensor in projected.values()})
    return replace(core, name=layer.name, op=layer, args=args, outputs=[result, *scores], part=None)


def _whole(core: Node, parts: dict[str, Node], name: str) -> keras.Layer:
    config = {**core.op.get_config(), "name": name}
    del config["format_version"], config["record"]
    if "gate" in parts:
        config["use_gate"] = True
    whole = layers.MultiHeadAttention.from_config(config)
    whole.build(*(parts[role].inputs[0].shape for role in _INPUTS))
    return whole


def _take_projections(whole: keras.Layer, parts: dict[str, Node]) -> None:
    for role, dense in _projections_of(whole).items():
        if role in parts:
            dense.trainable = parts[role].op.trainable
            dense.set_weights(parts[role].op.get_weights())
