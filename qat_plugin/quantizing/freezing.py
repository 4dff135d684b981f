"""`freeze`: constant ranges, batch norm folded, no switches."""

import math
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import ops

from qat_plugin.errors import some, warn
from qat_plugin.guard.verdict import record_verdict, recorded_damage
from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.ir.ops import BatchNorm, Einsum, Identity, Lookup, MatMul, Weighted
from qat_plugin.ir.patterns import norm_after
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.batch_norm import ChannelAffine
from qat_plugin.layers.block_layer import BlockLayer
from qat_plugin.layers.compact_layer import CompactLayer
from qat_plugin.layers.lookup import input_quantizer, target_of_quantizers
from qat_plugin.layers.wrapper import FrozenLayer, KernelWrapper
from qat_plugin.lowering.biases import integer_bias, with_room_for
from qat_plugin.lowering.folding import folded, with_usable_scales
from qat_plugin.numerics.formats import QuantizedArray, spread
from qat_plugin.planning.schemes import NormScale
from qat_plugin.planning.support import Target
from qat_plugin.quantizing.intake import check_finite
from qat_plugin.tracing.adapters import merged_kernel, set_kernel
from qat_plugin.tracing.call import LARGE_KERNEL
from qat_plugin.tracing.copying import Copier
from qat_plugin.tracing.graph import Graph, Node, fresh_name
from qat_plugin.tracing.importing import Imported
from qat_plugin.tracing.keras_private import paths_for_torch
from qat_plugin.tracing.rebuilding import rebuild

Affine = tuple[np.ndarray, np.ndarray]


@paths_for_torch()
def freeze(qmodel: keras.Model) -> keras.Model:
    """The float32 inference model. Kernels keep their trained integer values; batch norm goes into their scales.

    For `litert` and `onnxruntime`, biases are rounded to int32 values.
    """
    graph = trace_quantized(qmodel, "freeze")
    frozen = rebuild(frozen_graph(qmodel, graph))
    if damage := recorded_damage(graph):
        record_verdict(trace_quantized(frozen, "freeze"), damage)
    frozen.trainable = False
    return frozen


def frozen_graph(qmodel: keras.Model, graph: Graph, *, compact: bool = False) -> Graph:
    """`graph` is the trace of `qmodel`, and stays as it is. With `compact`, large kernels get no float copy."""
    check_finite(qmodel)
    return _Freezer(graph, target_of_quantizers(qmodel), compact).run()


class _Freezer:
    def __init__(self, graph: Graph, target: Target, compact: bool) -> None:
        self.graph, self.target = graph, target
        self.compact = compact
        self.compacted: dict[str, CompactLayer] = {}
        self.imported = Imported(graph)
        self.copier = Copier(dtype="float32")
        self.folded: set[Node] = set()
        self.made: dict[tuple[Any, ...], Any] = {}
        self.names: set[str] = set()
        self.with_many_scales: list[str] = []

    def run(self) -> Graph:
        frozen = self.graph.with_ops(self._op_for)
        if self.with_many_scales:
            warn(
                f"{some(self.with_many_scales)} trained with per_channel=False but without the scale of the batch norm "
                "that follows, which now gives each channel a scale. For one in all, quantize strip(qmodel) again."
            )
        return frozen.with_nodes(
            [
                replace(node, name=node.op.name, kwargs={} if isinstance(node.op, Quantizer) else node.kwargs)
                for node in frozen.nodes
            ]
        )

    def _op_for(self, node: Node) -> Any:
        described = self.imported.instruction[node].op
        vanishes = isinstance(described, Identity) and not (node.training or isinstance(node.op, Quantizer))
        if vanishes and "float" not in node.inputs[0].dtype and "float" in node.outputs[0].dtype:
            # An augmentation layer is dropped, but its cast of integer pixels to float must stay.
            return keras.layers.Rescaling(1.0, name=fresh_name(node.name, self.names), dtype="float32")
        if vanishes or node in self.folded:
            return None
        norm = self._norm_to_fold(node)
        if norm is not None:
            self.folded.add(norm)
        # A quantizer is frozen once per call. So is a wrapper with an int32 bias, whose scale depends on the input's.
        per_call = isinstance(node.op, KernelWrapper | Quantizer if self.target.quantizes_results else Quantizer)
        key = node.name, norm.name if norm else None, node if per_call else None
        if key not in self.made:
            # A layer that is called before two different batch norms becomes two layers.
            name = fresh_name(node.name, self.names)
            self.made[key] = self._make(node, name, _affine(norm.op) if norm else None)
        return self.made[key]

    def _make(self, node: Node, name: str, affine: Affine | None) -> Any:
        op, described = node.op, self.imported.instruction[node].op
        if isinstance(op, Quantizer):
            return op.frozen(name)
        if isinstance(op, KernelWrapper):
            return self._kernel(node, name, affine)
        if affine is not None:
            factor = spread(affine[0], op.kernel.shape, described.layout.channel_axes)
            return _rebuilt(op, node, name, ops.convert_to_numpy(merged_kernel(op)) * factor, _bias(op, affine))
        if isinstance(described, BatchNorm) and not node.training:
            return ChannelAffine(*_affine(op), op.axis, name=name, dtype="float32")
        return self.copier(op, name)

    def _kernel(self, node: Node, name: str, affine: Affine | None) -> KernelWrapper:
        wrapper, described = node.op, self.imported.instruction[node].op
        rounds_bias = self.target.quantizes_results and described.has_channel_bias and not wrapper.block_size
        source = input_quantizer(self.graph, node) if rounds_bias else None
        if self.compact and affine is None and _is_large_and_plain(described):
            if source is not None:
                return _compact(wrapper, name, source)
            # The calls of a tied table share its integers.
            if node.name not in self.compacted:
                self.compacted[node.name] = _compact(wrapper, name, None)
            return Copier(share_weights=True)(self.compacted[node.name], name)
        if wrapper.block_size:
            return _frozen_in_blocks(wrapper, name) if isinstance(wrapper, BlockLayer) else self.copier(wrapper, name)
        return _frozen_layer(node, name, affine, source)

    def _norm_to_fold(self, node: Node) -> Node | None:
        found = norm_after(self.imported.program, self.imported.instruction[node])
        norm = self.imported.node[found] if found else None
        if norm is None or not isinstance(node.op, KernelWrapper):
            return norm
        wrapper, factor = node.op, _affine(norm.op)[0]
        # A block's scale times the norm's factor would not fit the format that it is stored in. And a negative factor
        # negates the integers, which a full range cannot hold: -128 would become 128.
        if wrapper.block_size or (wrapper.qtype.low < -wrapper.qtype.high and (factor < 0).any()):
            return None
        if wrapper.per_channel or factor.size == 1 or wrapper.norm_scale is NormScale.IN_KERNEL:
            return norm
        if wrapper.norm_scale is NormScale.APART or not self.target.quantizes_results:
            return None
        if "wants_one_scale" in wrapper.record:
            self.with_many_scales.append(node.name)
        return norm


def _affine(norm: keras.Layer) -> Affine:
    def read(variable: Any, default: float) -> Any:
        return default if variable is None else ops.convert_to_numpy(variable).astype(np.float64)

    factor = read(norm.gamma, 1.0) / np.sqrt(read(norm.moving_variance, 1.0) + norm.epsilon)
    return factor, read(norm.beta, 0.0) - read(norm.moving_mean, 0.0) * factor


def _bias(layer: keras.Layer, affine: Affine | None) -> np.ndarray:
    bias = ops.convert_to_numpy(layer.bias) if layer.use_bias else np.zeros(())
    return (bias if affine is None else bias * affine[0] + affine[1]).astype(np.float32)


def _is_large_and_plain(op: Weighted) -> bool:
    is_plain = isinstance(op, MatMul | Einsum | Lookup) and op.format is not None and not op.format.type.is_float
    return is_plain and math.prod(op.layout.shape) >= LARGE_KERNEL


def _kernel_and_bias(
    wrapper: KernelWrapper, affine: Affine | None, source: Quantizer | None
) -> tuple[QuantizedArray, np.ndarray | None]:
    """If `source`, the quantizer of its input, is given, the bias is rounded to int32. One that stays is None."""
    axes = wrapper.channel_axes
    kernel = wrapper.quantized_kernel()
    if affine is not None:
        kernel = folded(kernel, affine[0], axes, keeps_one_scale=wrapper.norm_scale is NormScale.IN_KERNEL)
    kernel = with_usable_scales(kernel)
    bias = _bias(wrapper.layer, affine) if affine or (source and wrapper.layer.use_bias) else None
    if source and bias is not None:
        kernel = with_room_for(bias, kernel, float(source.scale()), axes)
        bias = integer_bias(bias, kernel.scales.ravel(), float(source.scale())).values(np.float64)
    return kernel, bias


def _frozen_layer(node: Node, name: str, affine: Affine | None, source: Quantizer | None) -> FrozenLayer:
    wrapper, axes = node.op, node.op.channel_axes
    kernel, bias = _kernel_and_bias(wrapper, affine, source)
    if affine is not None and bias is not None:
        layer = _rebuilt(wrapper.layer, node, name, kernel.values(), bias)
    else:
        # A copy of its own: a float layer that is tied to this kernel was trained on the unrounded one.
        layer = Copier(dtype="float32")(wrapper.layer, name)
        set_kernel(layer, wrapper.kernel_name, kernel.values())
        if bias is not None:
            layer.bias.assign(bias)
    scales = kernel.scales.ravel() if kernel.format.block else kernel.scales
    frozen = FrozenLayer(layer, wrapper.kernel_name, axes, wrapper.qtype, scales=scales)
    frozen.note(target=wrapper.record.get("target"))
    return frozen


def _compact(wrapper: KernelWrapper, name: str, source: Quantizer | None) -> CompactLayer:
    copier = Copier(dtype="float32")
    for variable in wrapper.layer.weights:
        if variable is not getattr(wrapper.layer, "bias", None):
            copier.knows(variable, variable)
    layer = copier(wrapper.layer, name)
    kernel, bias = (wrapper.quantized_kernel(), None) if wrapper.block_size else _kernel_and_bias(wrapper, None, source)
    if bias is not None:
        layer.bias.assign(bias)
    frozen = CompactLayer(layer, wrapper.kernel_name, wrapper.channel_axes, kernel)
    frozen.note(target=wrapper.record.get("target"))
    return frozen


def _frozen_in_blocks(wrapper: BlockLayer, name: str) -> KernelWrapper:
    layer = Copier(dtype="float32")(wrapper.layer, name)
    set_kernel(layer, wrapper.kernel_name, wrapper.quantized_kernel().values())
    frozen = wrapper.frozen(layer)
    frozen.note(target=wrapper.record.get("target"))
    return frozen


def _rebuilt(layer: keras.Layer, node: Node, name: str, kernel: np.ndarray, bias: np.ndarray) -> keras.Layer:
    """A stock layer like `layer`, with these weights, even if `layer` has no bias."""
    config = {key: value for key, value in layer.get_config().items() if not key.endswith("_regularizer")}
    config = {key: value for key, value in config.items() if not key.startswith("lora_")}
    config |= {key: "zeros" for key in config if key.endswith("_initializer")}
    twin = type(layer).from_config(config | {"name": name, "dtype": "float32", "use_bias": True})
    twin.build(node.inputs[0].shape)
    twin.set_weights([kernel.astype(np.float32), bias.astype(np.float32)])
    return twin
