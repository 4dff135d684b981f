"""Which weights stay in float, and why."""

import keras

from qat_plugin.frontend.graph import Graph, Tensor
from qat_plugin.planning.roles import Role, role_of


def holds_kernels(layer: keras.Layer) -> bool:
    """Whether `layer` is, or has inside it, a layer that could be quantized."""
    separable = keras.layers.SeparableConv1D | keras.layers.SeparableConv2D
    return any(role_of(part) is Role.WEIGHTED or isinstance(part, separable) for part in layer._flatten_layers())


def before_any_kernel(graph: Graph) -> set[str]:
    """The layers that work on raw inputs, which 16 bits would spoil: token numbers, or features before scaling."""
    names, past_a_kernel = set(), set[Tensor]()
    for node in graph.nodes:
        if past_a_kernel.intersection(node.inputs) or (isinstance(node.op, keras.Layer) and holds_kernels(node.op)):
            past_a_kernel.update(node.outputs)
        else:
            names.add(node.name)
    return names


def is_users_block(layer: keras.Layer) -> bool:
    """A layer of the user's own that arranges other layers."""
    own_code = not type(layer).call.__module__.startswith("keras.") or isinstance(layer, keras.Model)
    return own_code and role_of(layer) is Role.OTHER and holds_kernels(layer)


def float_by_nature(layer: keras.Layer) -> bool:
    return role_of(layer) in (Role.BATCH_NORM, Role.NORMALIZATION)


def why_float(layer: keras.Layer) -> str:
    """For a layer with weights that has no wrapper. The model alone tells, so this survives saving."""
    split = keras.layers.SeparableConv1D, keras.layers.SeparableConv2D, keras.layers.MultiHeadAttention
    if float_by_nature(layer):
        return "normalization runs in float"
    if role_of(layer) is Role.WEIGHTED or type(layer) in split or is_users_block(layer):
        return "skipped by a rule"
    if type(layer).__module__.startswith("keras."):
        lack = "keeps the layers inside it out of reach" if holds_kernels(layer) else "has no integer form"
        return f"{type(layer).__name__} {lack}"
    return f"{type(layer).__name__} is unknown; see register_layer"
