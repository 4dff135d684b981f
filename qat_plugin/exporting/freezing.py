"""`freeze`: constant ranges, batch norm folded, no switches."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from qat_plugin.graph.copying import Copier
from qat_plugin.graph.ir import Graph, Node
from qat_plugin.graph.rebuilding import rebuild
from qat_plugin.layers.activation import ActivationQuantizer, FrozenQuantizer
from qat_plugin.layers.batch_norm import ChannelAffine
from qat_plugin.layers.lookup import trace_quantized
from qat_plugin.layers.wrapper import FrozenLayer, KernelWrapper
from qat_plugin.numerics.channels import spread
from qat_plugin.numerics.grid import MIN_STEP
from qat_plugin.planning.roles import Role, is_stock, kernel_of, role_of
from qat_plugin.training.intake import check_finite

Affine = tuple[np.ndarray, np.ndarray]


def freeze(qmodel: keras.Model) -> keras.Model:
    """The float32 inference model. Its kernels keep their trained codes; batch norm goes into their steps."""
    frozen = rebuild(frozen_graph(qmodel, "freeze"))
    frozen.trainable = False
    return frozen


def frozen_graph(qmodel: keras.Model, caller: str) -> Graph:
    graph = trace_quantized(qmodel, caller)
    check_finite(qmodel)
    return _Freezer(graph).run()


class _Freezer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.copier = Copier(dtype="float32")
        self.folded: set[Node] = set()
        self.made: dict[tuple[str, str | None], Any] = {}
        self.names: set[str] = set()

    def run(self) -> Graph:
        frozen = self.graph.with_ops(self._op_for)
        return frozen.with_nodes([replace(node, name=node.op.name) for node in frozen.nodes])

    def _op_for(self, node: Node) -> Any:
        if node in self.folded or (role_of(node.op) is Role.IDENTITY and is_stock(node.op) and not node.training):
            return None
        norm = self._norm_to_fold(node)
        if norm is not None:
            self.folded.add(norm)
        key = node.name, norm.name if norm else None
        if key not in self.made:
            # A layer that is called before two different batch norms becomes two layers.
            name = node.name
            while name in self.names:
                name += "_"
            self.names.add(name)
            self.made[key] = self._make(node, name, _affine(norm.op) if norm else None)
        return self.made[key]

    def _make(self, node: Node, name: str, affine: Affine | None) -> Any:
        op = node.op
        if isinstance(op, ActivationQuantizer):
            op.require_range()
            return FrozenQuantizer(op.grid, op.reason, float(op.step()), name=name)
        if isinstance(op, KernelWrapper):
            return _frozen_layer(node, name, affine)
        if affine is not None:
            scale = spread(affine[0], op.kernel.shape, kernel_of(op).channel_axes)
            return _with_bias(op, node, name, ops.convert_to_numpy(op.kernel) * scale, affine)
        if role_of(op) is Role.BATCH_NORM and not node.training:
            return ChannelAffine(*_affine(op), op.axis, name=name, dtype="float32")
        return self.copier(op, name)

    def _norm_to_fold(self, node: Node) -> Node | None:
        layer = node.op.layer if isinstance(node.op, KernelWrapper) else node.op
        norm = self.graph.sole_consumer(node.outputs[0])
        if norm is None or role_of(norm.op) is not Role.BATCH_NORM or norm.training:
            return None
        plain = role_of(layer) is Role.WEIGHTED and type(layer).__module__.startswith("keras.")
        if not plain or isinstance(layer, layers.EinsumDense) or layer.activation is not keras.activations.linear:
            return None
        rank = node.outputs[0].ndim
        if norm.op.axis % rank != (1 if getattr(layer, "data_format", "") == "channels_first" else rank - 1):
            return None
        if isinstance(node.op, KernelWrapper):
            # One step cannot take a scale per channel, and the lowest code of a full range has no negative.
            per_tensor = not node.op.per_channel and _affine(norm.op)[0].size > 1
            if per_tensor or (not node.op.grid.narrow and (_affine(norm.op)[0] < 0).any()):
                return None
        return norm


def _affine(norm: keras.Layer) -> Affine:
    def read(variable: Any, default: float) -> Any:
        return default if variable is None else ops.convert_to_numpy(variable).astype(np.float64)

    scale = read(norm.gamma, 1.0) / np.sqrt(read(norm.moving_variance, 1.0) + norm.epsilon)
    return scale, read(norm.beta, 0.0) - read(norm.moving_mean, 0.0) * scale


def _frozen_layer(node: Node, name: str, affine: Affine | None) -> FrozenLayer:
    wrapper = node.op
    codes, steps = wrapper.codes_and_steps()
    if affine is not None:
        scale = spread(affine[0], codes.shape, wrapper.channel_axes)
        codes = codes * np.sign(scale).astype(np.int8)
        steps = (steps * np.abs(scale)).astype(np.float32).reshape(scale.shape if steps.ndim else ())
    # A dead channel is all zeros on any step. An ordinary one is safe in float16 and for an int32 bias.
    dead = steps <= MIN_STEP
    codes = np.where(dead, 0, codes)
    steps = np.where(dead, np.float32(1.0) if dead.all() else steps.max(), steps)
    kernel = codes.astype(np.float32) * steps
    if affine is not None:
        layer = _with_bias(wrapper.layer, node, name, kernel, affine)
    else:
        # A copy of its own: a float layer that is tied to this kernel was trained on the unrounded one.
        layer = Copier(dtype="float32")(wrapper.layer, name)
        getattr(layer, wrapper.kernel_name).assign(kernel)
    flat = steps.ravel() if steps.ndim else steps
    return FrozenLayer(layer, wrapper.kernel_name, wrapper.channel_axes, wrapper.grid, steps=flat)


def _with_bias(layer: keras.Layer, node: Node, name: str, kernel: np.ndarray, affine: Affine) -> keras.Layer:
    """A stock layer like `layer` on `kernel`, whose bias has been through the affine map."""
    config = {key: value for key, value in layer.get_config().items() if not key.endswith("_regularizer")}
    config |= {key: "zeros" for key in config if key.endswith("_initializer")}
    folded = type(layer).from_config(config | {"name": name, "dtype": "float32", "use_bias": True})
    folded.build(node.inputs[0].shape)
    bias = ops.convert_to_numpy(layer.bias) if layer.use_bias else 0.0
    folded.set_weights([kernel.astype(np.float32), (bias * affine[0] + affine[1]).astype(np.float32)])
    return folded
