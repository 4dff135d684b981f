"""Stock layers that hold several kernels: split so that quantizers fit between them, and joined again."""

import inspect
from dataclasses import replace
from typing import Any

import keras
from keras import layers

from qat_plugin.graph.copying import Copier
from qat_plugin.graph.history import recorded_graph
from qat_plugin.graph.ir import Graph, Node, Tensor, like, mask_of, substitute, tensors_in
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
        self._query_dense = self._key_dense = self._value_dense = self._output_dense = _unchanged
        self._build_attention(len(query_shape))

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        return keras.Operation.compute_output_spec(self, *args, **kwargs)


@serializable
class Unmasked(Versioned, keras.Layer):
    """The tensor without its mask."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.supports_masking = True

    def call(self, inputs: Any) -> Any:
        return keras.ops.copy(inputs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None


def _unchanged(x: Any) -> Any:
    return x


class Splitter:
    """Opens composite layers for the tracer. A layer that is called twice is split once."""

    def __init__(self) -> None:
        self._parts: dict[int, dict[str, keras.Layer]] = {}

    def __call__(self, node: Node) -> Graph | None:
        attention = type(node.op) is layers.MultiHeadAttention
        if not attention and type(node.op) not in _SEPARABLE:
            return None
        args, kwargs = keras.tree.map_structure(
            lambda x: like(x) if isinstance(x, Tensor) else x, (node.args, node.kwargs)
        )
        if id(node.op) not in self._parts:
            self._parts[id(node.op)] = _attention_parts(node.op) if attention else _separable_parts(node)
        parts = self._parts[id(node.op)]
        if attention:
            outputs = _attend(parts, inspect.signature(node.op.call).bind(*args, **kwargs).arguments)
        else:
            outputs = parts["pointwise"](parts["depthwise"](*args, **kwargs))
        return recorded_graph(tensors_in((args, kwargs)), outputs)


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
    depthwise.set_weights(whole.get_weights()[:1])
    pointwise.set_weights(whole.get_weights()[1:])
    return {"depthwise": depthwise, "pointwise": pointwise}


def _attention_parts(whole: keras.Layer) -> dict[str, keras.Layer]:
    copier = Copier(share_weights=True)
    parts = {part.name: copier(part, cls=Projection) for part in whole._layers if type(part) is layers.EinsumDense}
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
    """Keras's attention takes the masks off its inputs for all later readers, and models are trained that way."""
    nodes = []
    unmasked: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        nodes.append(node.reading(unmasked))
        if type(node.op) is AttentionCore:
            for source in (graph.producer[tensor].inputs[0] for tensor in node.args[:3]):
                if mask_of(source) is not None and source not in unmasked:
                    unmasked[source] = Tensor(source.shape, dtype=source.dtype)
                    layer = Unmasked(name=f"{node.name}.unmasked_{len(unmasked)}")
                    nodes.append(Node(layer.name, layer, (source,), {}, [unmasked[source]]))
    return graph.with_nodes(nodes)


def join(graph: Graph) -> Graph:
    """Put back the layers that `Splitter` took apart."""
    graph = graph.with_ops(lambda node: None if type(node.op) is Unmasked else node.op)
    joined: dict[str, keras.Layer] = {}
    nodes = []
    for node in graph.nodes:
        stem, _, part = node.name.rpartition(".")
        source = graph.producer.get(node.inputs[0])
        if part == "pointwise" and source is not None and source.name == f"{stem}.depthwise":
            whole = joined.get(stem) or _join_separable(source, node, stem)
            joined[stem] = whole
            nodes.append(replace(source, name=stem, op=whole, outputs=node.outputs))
        elif type(node.op) is AttentionCore:
            nodes.append(_join_attention(graph, node, stem, joined))
        elif not (type(node.op) is Projection and part == "attention_output"):
            nodes.append(node)
    return graph.with_nodes(nodes)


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


def _join_attention(graph: Graph, core: Node, name: str, joined: dict[str, keras.Layer]) -> Node:
    parts = [graph.producer[tensor] for tensor in core.args[:3]]
    sources = {tensor: part.inputs[0] for tensor, part in zip(core.args[:3], parts, strict=True)}
    outputs = list(core.outputs)
    # The last parts are missing where only the attention scores are used.
    while readers := [n for n in graph.consumers[outputs[0]] if n.name.rpartition(".")[0] == name]:
        parts += [readers[0], *(graph.producer[tensor] for tensor in readers[0].inputs[1:])]
        outputs[0] = readers[0].outputs[0]
    by_name = {part.name.rpartition(".")[2]: part.op for part in parts}
    if name not in joined:
        config = {**core.op.get_config(), "name": name, **({"use_gate": True} if "gate" in by_name else {})}
        del config["format_version"]
        joined[name] = whole = layers.MultiHeadAttention.from_config(config)
        whole.build(*(sources[tensor].shape for tensor in core.args[:3]))
        for part in whole._layers:
            if part.weights and part.name in by_name:
                part.trainable = by_name[part.name].trainable
                part.set_weights(by_name[part.name].get_weights())
    return replace(core, name=name, op=joined[name], args=substitute(core.args, sources), outputs=outputs)
