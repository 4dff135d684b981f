"""Have tf2onnx convert a frozen graph, with markers where the integers will go.

Left to itself, tf2onnx folds quantized kernels into float constants. So each kernel goes in as a graph input,
and each activation quantizer as a LeakyRelu whose impossible slope is its number: an op that tf2onnx moves
transposes through, but never merges or removes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import onnx
import tensorflow as tf
from tf2onnx import tf_loader, tfonnx

from qat_plugin.errors import QATError
from qat_plugin.exporting.einsum import einsum_as_matmul
from qat_plugin.exporting.integer_kernel import IntegerKernel
from qat_plugin.exporting.job import Job
from qat_plugin.exporting.onnx.passes import optimize
from qat_plugin.exporting.onnx.repairs import prepare, repair
from qat_plugin.exporting.tf_graph import constant_function
from qat_plugin.frontend.copying import Copier
from qat_plugin.frontend.graph import Graph, Node, Visit
from qat_plugin.frontend.inference import in_precision, infer
from qat_plugin.frontend.recursion import deep_recursion
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import input_quantizer
from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.planning.floats import before_any_kernel
from qat_plugin.planning.forms import has_channel_bias
from qat_plugin.planning.roles import Role, known_class, role_of

# From 18 on, tf2onnx leaves transposes around global pooling. Float16 needs 18, to be raised to 19.
_OPSET, _FLOAT16_OPSET = 17, 18


@dataclass(frozen=True)
class Marked:
    model: onnx.ModelProto
    # The graph's inputs after the model's own stand for these nodes' kernels.
    kernels: list[Node]
    # By the slope of their markers.
    quantizers: dict[float, Node]
    # The calls that were converted without their bias, which is to be an int32 input of the op.
    biases: dict[Node, IntegerKernel]


def convert(job: Job) -> Marked:
    graph = _in_float16(job.graph) if job.float16 else job.graph
    kernels = [node for node in graph.nodes if isinstance(node.op, KernelWrapper)]
    slopes = {node: -1024.0 - i for i, node in enumerate(graph.nodes) if isinstance(node.op, Quantizer)}
    dtype = "float16" if job.float16 else "float32"
    biases = {
        node: IntegerKernel.of(node.op, float(source.step()))
        for node in kernels
        if job.target.quantizes_results and has_channel_bias(node.op.layer) and (source := input_quantizer(graph, node))
    }

    def visit_with(placeholders: Sequence[Any]) -> Visit:
        kernel_for = dict(zip(kernels, placeholders, strict=True))

        def visit(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if node in slopes:
                marker = keras.layers.Lambda(
                    lambda x: tf.raw_ops.LeakyRelu(features=x, alpha=slopes[node]), dtype=dtype
                )
                marker.supports_masking, marker.compute_mask = True, node.op.compute_mask
                return marker(args[0])
            if type(node.op).__name__ in ("Argmax", "Argmin") and not isinstance(node.op, keras.Layer):
                return _position_of_extreme(node.op, args[0])
            if node not in kernel_for:
                return infer(node, args, kwargs)
            if node in biases:
                return _without_bias(node.op, kernel_for[node], args[0])
            if known_class(node.op.layer) is keras.layers.EinsumDense:
                return _einsum_dense(node.op.layer, kernel_for[node], args[0])
            return node.op.call_with_kernel(tf.cast(kernel_for[node], tf.float32), *args, **kwargs)

        return visit

    specs = [tf.TensorSpec(node.op.kernel.shape, dtype, f"kernel_{i}") for i, node in enumerate(kernels)]
    function = constant_function(job, graph, visit_with, specs)
    model = _to_onnx(function, graph.name, _FLOAT16_OPSET if job.float16 else _OPSET)
    return Marked(model, kernels, {slope: node for node, slope in slopes.items()}, biases)


def _in_float16(graph: Graph) -> Graph:
    """Layers without a role stay in float32: many, such as a bilinear resize, do not convert otherwise."""
    others = (node for node in graph.nodes if not isinstance(node.op, KernelWrapper) and role_of(node.op) is Role.OTHER)
    return in_precision(graph, "mixed_float16", before_any_kernel(graph) | {node.name for node in others})


def _position_of_extreme(op: Any, x: Any) -> Any:
    """Keras's argmax and argmin mend negative zeros with bit casts, which ONNX lacks."""
    find = tf.argmax if type(op).__name__ == "Argmax" else tf.argmin
    if op.axis is None:
        return tf.reshape(find(tf.reshape(x, [-1]), 0, tf.int32), [1] * x.shape.rank * op.keepdims)
    positions = find(x, op.axis, tf.int32)
    return tf.expand_dims(positions, op.axis) if op.keepdims else positions


def _without_bias(wrapper: KernelWrapper, kernel: Any, inputs: Any) -> Any:
    if isinstance(wrapper.layer, keras.layers.Dense):
        # As one matrix product, which can become a Gemm.
        matmul = _lone_matmul if inputs.shape.rank == 2 else partial(einsum_as_matmul, "...a,ab->...b")
        product = keras.layers.Lambda(lambda x: matmul(x, kernel), dtype="float32")
        product.supports_masking, product.compute_mask = True, wrapper.compute_mask
        return product(inputs)
    twin = Copier(share_weights=True)(wrapper)
    twin.layer.use_bias = False
    return twin.call_with_kernel(kernel, inputs)


def _lone_matmul(x: Any, kernel: Any) -> Any:
    """tf2onnx would merge a plain MatMul with an Add behind it, which then takes the place of the bias."""
    return tf.raw_ops.BatchMatMulV2(x=x, y=kernel)


def _einsum_dense(layer: keras.Layer, kernel: Any, inputs: Any) -> Any:
    class Lowered(keras.Layer):
        def call(self, x: Any) -> Any:
            y = einsum_as_matmul(layer.equation, x, kernel)
            return layer.activation(y if layer.bias is None else y + tf.cast(layer.bias, y.dtype))

    lowered = Lowered(dtype=layer.dtype_policy)
    lowered.supports_masking = layer.supports_masking
    return lowered(inputs)


def _to_onnx(function: Any, name: str, opset: int) -> onnx.ModelProto:
    inputs, outputs = ([tensor.name for tensor in side] for side in (function.inputs, function.outputs))
    try:
        with deep_recursion():
            with tf.Graph().as_default():
                graph_def = tf_loader.tf_optimize(inputs, outputs, function.graph.as_graph_def(add_shapes=True))
            prepare(graph_def)
            with tf.Graph().as_default() as graph:
                tf.import_graph_def(graph_def, name="")
                converted = tfonnx.process_tf_graph(graph, opset=opset, input_names=inputs, output_names=outputs)
                repair(converted)
                model = optimize(converted).make_model(name)
    except Exception as error:
        raise QATError(
            f'tf2onnx cannot convert this model: {error}. format="saved_model" needs no conversion.'
        ) from error
    foreign = {node.op_type: node.name for node in model.graph.node if not onnx.defs.has(node.op_type, node.domain)}
    if foreign:
        raise QATError(
            f"ONNX has no form for these TensorFlow ops: {foreign}. Take their layers out of the model, "
            'or use format="saved_model".'
        )
    return model
