"""Stock layers that hold several kernels: split so that quantizers fit between them, and joined again."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
from keras import layers

from qat_plugin.frontend.call import Call, OwnLayer
from qat_plugin.frontend.copying import Copier
from qat_plugin.frontend.graph import Graph, Node, Part, Tensor, fresh_name, mask_of, stand_ins, substitute, tensors_in
from qat_plugin.frontend.heads import has_own_head, head_parts, logits
from qat_plugin.frontend.history import recorded_graph
from qat_plugin.frontend.keras_private import build_without_projections, direct_sublayers, maker
from qat_plugin.frontend.parts import take_weights
from qat_plugin.frontend.sequences import (
    Parts,
    can_split,
    distribute,
    distributed_parts,
    join_sequences,
    recur,
    recurrent_parts,
)
from qat_plugin.ir.ops import Op, Reshape
from qat_plugin.versioning import Versioned, serializable

_SEPARABLE = {
    layers.SeparableConv1D: (layers.DepthwiseConv1D, layers.Conv1D),
    layers.SeparableConv2D: (layers.DepthwiseConv2D, layers.Conv2D),
}
_SLIDING = ("kernel_size", "strides", "padding", "dilation_rate", "depth_multiplier")
_TRAITS = ("initializer", "regularizer", "constraint")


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
        return Reshape(kept=len(call.shape), is_later=True)


class Splitter:
    """Opens composite layers for the tracer. A layer that is called twice is split once."""

    def __init__(self) -> None:
        self._parts: dict[int, dict[str, keras.Layer]] = {}

    def __call__(self, node: Node) -> Graph | None:
        if (make := head_parts if has_own_head(node) else _maker_of_parts(node.op)) is None:
            return None
        args, kwargs = stand_ins((node.args, node.kwargs))
        if id(node.op) not in self._parts:
            self._parts[id(node.op)] = make(node)
        parts, named = dict(self._parts[id(node.op)]), None
        if make is _attention_parts:
            outputs = _attend(parts, inspect.signature(node.op.call).bind(*args, **kwargs).arguments)
        elif make is _separable_parts:
            outputs = parts["pointwise"](parts["depthwise"](*args, **kwargs))
        elif make is head_parts:
            outputs = logits(node.op, parts, tensors_in((args, kwargs))[0])
        elif make is recurrent_parts:
            outputs = recur(node.op, parts, args, kwargs)
            named = maker(outputs[0])
        else:
            outputs, named = distribute(parts, tensors_in((args, kwargs))[0])
            parts = {"fold": parts["fold"], "unfold": named}
        body, roles = recorded_graph(tensors_in((args, kwargs)), outputs), {id(op): role for role, op in parts.items()}
        return body.with_nodes(
            [
                replace(call, part=Part("", roles[id(call.op)]), name="" if call.op is named else call.name)
                if id(call.op) in roles
                else call
                for call in body.nodes
            ]
        )


def is_split(layer: Any) -> bool:
    """Whether `quantize` takes it apart, unless a rule skips it."""
    return _maker_of_parts(layer) is not None


def _maker_of_parts(layer: Any) -> Callable[[Node], Parts] | None:
    if type(layer) in _SEPARABLE:
        return _separable_parts
    if type(layer) is layers.TimeDistributed:
        return distributed_parts
    return (
        _attention_parts if type(layer) is layers.MultiHeadAttention else recurrent_parts if can_split(layer) else None
    )


def _separable_parts(node: Node) -> dict[str, keras.Layer]:
    whole, config = node.op, node.op.get_config()
    depthwise_class, pointwise_class = _SEPARABLE[type(whole)]
    common = {key: config[key] for key in ("data_format", "dtype", "trainable")}
    depthwise = depthwise_class.from_config(
        {key: config[key] for key in (*_SLIDING, *(f"depthwise_{trait}" for trait in _TRAITS))}
        | {**common, "use_bias": False, "name": "depthwise"}
    )
    pointwise = pointwise_class.from_config(
        {key: config.get(key) for key in ("filters", "activation", "use_bias", "activity_regularizer")}
        | {f"bias_{trait}": config[f"bias_{trait}"] for trait in _TRAITS}
        | {f"kernel_{trait}": config[f"pointwise_{trait}"] for trait in _TRAITS}
        | {**common, "kernel_size": 1, "name": "pointwise"}
    )
    depthwise.build(node.inputs[0].shape)
    pointwise.build(depthwise.compute_output_shape(node.inputs[0].shape))
    take_weights([*depthwise.weights, *pointwise.weights], whole.weights)
    return {"depthwise": depthwise, "pointwise": pointwise}


def _attention_parts(node: Node) -> Parts:
    whole, copier = node.op, Copier(share_weights=True)
    parts = {
        part.name: copier(part, cls=Projection) for part in direct_sublayers(whole) if type(part) is layers.EinsumDense
    }
    for part in parts.values():
        part.supports_masking = True
    config = {**whole.get_config(), "name": "attention"}
    if "gate" in parts:
        config["use_gate"] = False
        parts["gating"] = layers.Multiply(name="gating", dtype=whole.dtype_policy)
    return {**parts, "attention": AttentionCore(**config)}


def _attend(parts: dict[str, keras.Layer], arguments: dict[str, Any]) -> Any:
    sources = {name: arguments.pop(name, None) for name in ("query", "value", "key")}
    sources["key"] = sources["value"] if sources["key"] is None else sources["key"]
    projected = [parts[name](source) for name, source in sources.items()]
    attended, *scores = keras.tree.flatten(parts["attention"](*projected, **arguments))
    if "gate" in parts:
        attended = parts["gating"]([attended, parts["gate"](sources["query"])])
    return [parts["attention_output"](attended), *scores]


def consume_masks(graph: Graph) -> Graph:
    """Keras's attention strips its inputs' masks for all later readers. Do the same, as models are trained so."""
    nodes, taken = [], graph.names()
    unmasked: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        nodes.append(node.reading(unmasked))
        if type(node.op) is AttentionCore:
            for source in (graph.producer[tensor].inputs[0] for tensor in node.args[:3]):
                if mask_of(source) is not None and source not in unmasked:
                    unmasked[source] = Tensor(source.shape, dtype=source.dtype)
                    layer = Unmasked(name=fresh_name(f"{node.name}.unmasked_{len(unmasked)}", taken))
                    nodes.append(Node(layer.name, layer, (source,), {}, [unmasked[source]]))
    return graph.with_nodes(nodes)


def join(graph: Graph) -> Graph:
    """Put back the layers that `Splitter` took apart."""
    graph = graph.with_ops(lambda node: None if type(node.op) is Unmasked else node.op)
    # By the parts' layers, so that a layer with several calls is joined once.
    joined: dict[tuple[int, ...], keras.Layer] = {}
    nodes, taken, absorbed = [], {node.name for node in graph.nodes}, set[Node]()
    for node in graph.nodes:
        source = graph.producer.get(node.inputs[0])
        if source is not None and (name := _separable_name(graph, source, node)) is not None:
            if (key := (id(source.op), id(node.op))) not in joined:
                joined[key] = _join_separable(source, node, fresh_name(name, taken))
            nodes.append(replace(source, name=joined[key].name, op=joined[key], outputs=node.outputs))
        elif type(node.op) is AttentionCore:
            name, parts, outputs = _attention_calls(graph, node)
            sources = {tensor: graph.producer[tensor].inputs[0] for tensor in node.args[:3]}
            if (key := (id(node.op), id(parts["query"].op))) not in joined:
                joined[key] = _join_attention(node, parts, fresh_name(name, taken))
            args = substitute(node.args, sources)
            nodes.append(replace(node, name=joined[key].name, op=joined[key], args=args, outputs=outputs))
            absorbed.update(parts.values())
        elif node not in absorbed:
            nodes.append(node)
    return join_sequences(graph.with_nodes(nodes))


def _separable_name(graph: Graph, first: Node, second: Node) -> str | None:
    """The layer that these were split from, if they can still be one. A part that stayed in float has no record."""
    name = first.whole_if("depthwise") or second.whole_if("pointwise")
    if name is None or (type(first.op), type(second.op)) not in _SEPARABLE.values():
        return None
    bare = not first.op.use_bias and first.op.activation is keras.activations.linear
    plain = {*second.op.kernel_size, *second.op.strides, second.op.groups} == {1}
    return name if bare and plain and graph.sole_consumer(first.outputs[0]) else None


def _join_separable(depthwise: Node, pointwise: Node, name: str) -> keras.Layer:
    first, second = depthwise.op.get_config(), pointwise.op.get_config()
    config = {key.replace("kernel_", "pointwise_"): value for key, value in second.items() if key != "kernel_size"}
    config |= {key: value for key, value in first.items() if key in _SLIDING or key.startswith("depthwise_")}
    cls = next(whole for whole, parts in _SEPARABLE.items() if isinstance(depthwise.op, parts[0]))
    accepted = {*inspect.signature(cls).parameters, "dtype", "trainable"}
    whole = cls.from_config({key: config[key] for key in config.keys() & accepted} | {"name": name})
    whole.build(depthwise.inputs[0].shape)
    whole.set_weights(depthwise.op.get_weights() + pointwise.op.get_weights())
    return whole


def _attention_calls(graph: Graph, core: Node) -> tuple[str, dict[str, Node], list[Tensor]]:
    """The whole layer's name, its other parts by role, and its outputs."""
    name, outputs = core.whole_if("attention") or core.name, list(core.outputs)
    parts = {role: graph.producer[tensor] for role, tensor in zip(("query", "value", "key"), core.args, strict=False)}
    # The last parts are missing where only the attention scores are used.
    for role in "gating", "attention_output":
        if reader := next((node for node in graph.consumers[outputs[0]] if node.whole_if(role) == name), None):
            parts[role], outputs[0] = reader, reader.outputs[0]
    if "gating" in parts:
        parts["gate"] = graph.producer[parts["gating"].inputs[1]]
    return name, parts, outputs


def _join_attention(core: Node, parts: dict[str, Node], name: str) -> keras.Layer:
    config = {**core.op.get_config(), "name": name, **({"use_gate": True} if "gate" in parts else {})}
    del config["format_version"], config["record"]
    whole = layers.MultiHeadAttention.from_config(config)
    whole.build(*(parts[role].inputs[0].shape for role in ("query", "value", "key")))
    for part in direct_sublayers(whole):
        if part.weights and part.name in parts:
            part.trainable = parts[part.name].op.trainable
            part.set_weights(parts[part.name].op.get_weights())
    return whole
