"""`freeze`: constant ranges, batch norm folded, no switches."""

import warnings
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.compiling.intake import check_finite
from qat_plugin.errors import QATWarning, some
from qat_plugin.frontend.copying import Copier
from qat_plugin.frontend.graph import Graph, Node, fresh_name
from qat_plugin.frontend.rebuilding import rebuild
from qat_plugin.layers.activation import ActivationQuantizer, FrozenQuantizer, Quantizer
from qat_plugin.layers.batch_norm import ChannelAffine
from qat_plugin.layers.lookup import input_quantizer, target_of, trace_quantized
from qat_plugin.layers.wrapper import FrozenLayer, KernelWrapper, unwrapped
from qat_plugin.numerics.bias import bias_codes, steps_that_hold
from qat_plugin.numerics.channels import as_columns, spread
from qat_plugin.numerics.grid import MIN_STEP
from qat_plugin.planning.forms import has_channel_bias, norm_after
from qat_plugin.planning.roles import Role, is_stock, kernel_of, role_of
from qat_plugin.planning.schemes import NormScale
from qat_plugin.planning.targets import Target

Affine = tuple[np.ndarray, np.ndarray]


def freeze(qmodel: keras.Model) -> keras.Model:
    """The float32 inference model. Its kernels keep their trained codes; batch norm goes into their steps.

    For `litert` and `onnxruntime`, biases are rounded to their int32 grids.
    """
    frozen = rebuild(frozen_graph(qmodel, trace_quantized(qmodel, "freeze")))
    frozen.trainable = False
    return frozen


def frozen_graph(qmodel: keras.Model, graph: Graph) -> Graph:
    """`graph` is the trace of `qmodel`, and stays as it is."""
    check_finite(qmodel)
    return _Freezer(graph, target_of(qmodel)).run()


class _Freezer:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        self.copier = Copier(dtype="float32")
        self.folded: set[Node] = set()
        self.made: dict[tuple[Any, ...], Any] = {}
        self.names: set[str] = set()
        self.with_many_scales: list[str] = []

    def run(self) -> Graph:
        frozen = self.graph.with_ops(self._op_for)
        if self.with_many_scales:
            warnings.warn(
                f"{some(self.with_many_scales)} trained with per_channel=False but without the scale of the batch norm "
                "that follows, which now gives each channel a scale. For one in all, quantize strip(qmodel) again.",
                QATWarning,
                stacklevel=4,
            )
        return frozen.with_nodes(
            [
                replace(node, name=node.op.name, kwargs={} if isinstance(node.op, Quantizer) else node.kwargs)
                for node in frozen.nodes
            ]
        )

    def _op_for(self, node: Node) -> Any:
        if node in self.folded or (role_of(node.op) is Role.IDENTITY and is_stock(node.op) and not node.training):
            return None
        norm = self._norm_to_fold(node)
        if norm is not None:
            self.folded.add(norm)
        # Each call has a bias grid, or codes, of its own.
        per_call = self.target.quantizes_results and isinstance(node.op, KernelWrapper | Quantizer)
        key = node.name, norm.name if norm else None, node if per_call else None
        if key not in self.made:
            # A layer that is called before two different batch norms becomes two layers.
            name = fresh_name(node.name, self.names)
            self.made[key] = self._make(node, name, _affine(norm.op) if norm else None)
        return self.made[key]

    def _make(self, node: Node, name: str, affine: Affine | None) -> Any:
        op = node.op
        if isinstance(op, ActivationQuantizer):
            op.require_range()
        if isinstance(op, Quantizer):
            step, zero_point = float(op.step()), int(op.zero_point())
            return FrozenQuantizer(op.grid, op.reason, step, zero_point, name=name, target=op.target)
        if isinstance(op, KernelWrapper):
            frozen, source = _frozen_layer(node, name, affine), input_quantizer(self.graph, node)
            if self.target.quantizes_results and source and has_channel_bias(op.layer) and frozen.layer.use_bias:
                return _with_integer_bias(frozen, float(source.step()))
            return frozen
        if affine is not None:
            scale = spread(affine[0], op.kernel.shape, kernel_of(op).channel_axes)
            return _with_bias(op, node, name, ops.convert_to_numpy(op.kernel) * scale, affine)
        if role_of(op) is Role.BATCH_NORM and not node.training:
            return ChannelAffine(*_affine(op), op.axis, name=name, dtype="float32")
        return self.copier(op, name)

    def _norm_to_fold(self, node: Node) -> Node | None:
        layer = unwrapped(node.op)
        norm = norm_after(self.graph, node, layer)
        if norm is None or not isinstance(node.op, KernelWrapper):
            return norm
        wrapper, scale = node.op, _affine(norm.op)[0]
        # The lowest code of a full range has no negative.
        if not wrapper.grid.narrow and (scale < 0).any():
            return None
        if wrapper.per_channel or scale.size == 1 or wrapper.norm_scale is NormScale.IN_KERNEL:
            return norm
        if wrapper.norm_scale is NormScale.APART or not self.target.quantizes_results:
            return None
        if "wants_one_scale" in wrapper.record:
            self.with_many_scales.append(node.name)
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
        steps = (steps * np.abs(scale)).astype(np.float32).reshape(scale.shape if steps.ndim or scale.size > 1 else ())
        if wrapper.norm_scale is NormScale.IN_KERNEL:
            # The products are all the same but for rounding, or else belong to codes of zero.
            steps = np.asarray(steps.max())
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


def _with_integer_bias(frozen: FrozenLayer, input_step: float) -> FrozenLayer:
    layer, axes = frozen.layer, frozen.channel_axes
    codes, old = frozen.codes_and_steps()
    bias, all_zero = ops.convert_to_numpy(layer.bias), ~np.any(as_columns(codes, axes), axis=0)
    if frozen.per_channel:
        steps = steps_that_hold(bias, old.ravel(), input_step, all_zero)
    else:
        steps = np.asarray(steps_that_hold(np.abs(bias).max(), old, input_step, all_zero.all()))
    new = spread(steps, codes.shape, axes)
    frozen.kernel.assign(np.round(codes * (old / new.astype(np.float64))) * new)
    layer.bias.assign(np.multiply(*bias_codes(bias, steps.ravel(), input_step)))
    return FrozenLayer(layer, frozen.kernel_name, axes, frozen.grid, steps=steps)


def _with_bias(layer: keras.Layer, node: Node, name: str, kernel: np.ndarray, affine: Affine) -> keras.Layer:
    """A stock layer like `layer` on `kernel`, whose bias has been through the affine map."""
    config = {key: value for key, value in layer.get_config().items() if not key.endswith("_regularizer")}
    config |= {key: "zeros" for key in config if key.endswith("_initializer")}
    folded = type(layer).from_config(config | {"name": name, "dtype": "float32", "use_bias": True})
    folded.build(node.inputs[0].shape)
    bias = ops.convert_to_numpy(layer.bias) if layer.use_bias else 0.0
    folded.set_weights([kernel.astype(np.float32), (bias * affine[0] + affine[1]).astype(np.float32)])
    return folded
