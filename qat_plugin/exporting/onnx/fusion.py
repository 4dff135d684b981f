"""Steer which ops ONNX Runtime fuses into integer kernels."""

from collections.abc import Container
from dataclasses import replace

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from qat_plugin.exporting.onnx.builder import Builder
from qat_plugin.exporting.onnx.protos import WEIGHTED_OPS, dequantizer_above, walk
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.lowering.pieces import Pieces

_FUSED_INTO_GEMM = {"Relu", "LeakyRelu", "Elu", "Selu", "Sigmoid", "HardSigmoid", "Tanh", "Softplus", "Softsign"}


def spelled_out(program: Program) -> Program:
    """A hard sigmoid as the three ops that `gates_into_ops` shortens."""

    def pieces_of(node: Instruction) -> list[Instruction] | None:
        if not (isinstance(node.op, ops.Pointwise) and node.op.function == "hard_sigmoid" and node.op.exact):
            return None
        pieces = Pieces(node)
        for op in ops.Line(offset=3.0), ops.Clip(bounds=(0.0, 6.0)), ops.Line(factor=1 / 6):
            pieces.add(op, node.result.shape)
        return pieces.finish() if node.is_float else None

    return program.rewritten(pieces_of)


def gates_into_ops(program: Program) -> Program:
    """The factor and the clip of a hard sigmoid go into the quantizer behind it, which leaves one integer Add."""

    def only_source(node: Instruction | None, kind: type) -> Instruction | None:
        source = program.producer.get(node.inputs[0]) if node else None
        fits = source and source.op.exact and isinstance(source.op, kind) and program.sole_consumer(source.result)
        return source if fits else None

    def shortened(node: Instruction) -> list[Instruction] | None:
        scaling = only_source(node, ops.Line) if isinstance(node.op, ops.Quantize) else None
        clip = only_source(scaling, ops.Clip)
        shift = only_source(clip, ops.Line)
        if not (scaling and clip and shift) or scaling.op.offset or scaling.op.factor <= 0 or shift.op.factor != 1:
            return None
        bounds = np.clip(clip.op.bounds, *np.divide(node.op.bounds, scaling.op.factor)).tolist()
        return [replace(node, op=replace(node.op, bounds=tuple(bounds), factor=scaling.op.factor), inputs=clip.inputs)]

    return program.rewritten(shortened)


def hidden(builder: Builder, name: str, dtype: type = np.float32) -> str:
    """The tensor behind an op that changes nothing, but hides a DQ from the runtime's fusions."""
    return builder.node("Min", name, builder.constant(np.finfo(dtype).max, dtype))


def keep_in_float(builder: Builder) -> None:
    """Hide the DQs before ops that the runtime must not run in integers, whether ours or tf2onnx's."""
    producers = {name: node for node in builder.nodes for name in node.output}
    products = {name for names in builder.products.values() for name in names}
    for node in list(builder.nodes):
        # The runtime aborts when it moves a DQ up to a loop that reads the tensor by name.
        reads = [(inner, index) for inner in list(walk([node]))[1:] for index in range(len(inner.input))]
        # It would quantize a float kernel. Its integer softmax is off by one, and no faster.
        is_float_kernel = node.op_type in WEIGHTED_OPS and node.input[1] in builder.initializers
        is_made_float = node.name in products and not dequantizer_above(producers, node.input[1])
        if is_float_kernel or is_made_float or (node.op_type == "Softmax" and builder.in_integers):
            reads.append((node, 0))
        for reader, index in reads:
            if dequantizer_above(producers, reader.input[index]):
                is_half = is_float_kernel and builder.initializers[node.input[1]].data_type == TensorProto.FLOAT16
                reader.input[index] = hidden(builder, reader.input[index], np.float16 if is_half else np.float32)


def keep_quantizers_apart(graph: GraphProto) -> None:
    """Have the runtime compute a file for TensorRT as it is written.

    Its optimizer would round biases, drop a ReLU before an FP8 Q, and use kernels that overflow. It does none of that
    across a tensor with a second reader. So each side of a Q gets a Size, which costs nothing and which TensorRT drops.
    """
    in_int8 = {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.INT8}
    quantizers = [node for node in graph.node if node.op_type == "QuantizeLinear"]
    inputs = [node.input[0] for node in quantizers]
    results = [node.output[0] for node in quantizers if node.input[-1] in in_int8]
    for index, name in enumerate(dict.fromkeys(inputs + results)):
        graph.node.append(_unused("Size", [name], index))
    _keep_fp8_products_apart(graph)


def _keep_fp8_products_apart(graph: GraphProto) -> None:
    """Older runtimes take them for integer ones and fail, unless a Q is one of their result's readers."""
    in_fp8 = {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT8E4M3FN}
    dequantizers = [node for node in graph.node if node.op_type == "DequantizeLinear" and node.input[-1] in in_fp8]
    parameters = {node.output[0]: node.input[1:] for node in dequantizers}
    products = [node for node in graph.node if node.op_type == "MatMul" and node.input[0] in parameters]
    for index, node in enumerate(products):
        graph.node.append(_unused("QuantizeLinear", [node.output[0], *parameters[node.input[0]]], index))


def _unused(op_type: str, inputs: list[str], index: int) -> NodeProto:
    name = f"qat/unused_{op_type}_{index}"
    return helper.make_node(op_type, inputs, [name], name)


def keep_attention_in_float(builder: Builder) -> None:
    """OpenVINO's product of two tensors of bytes saturates on x86 CPUs without VNNI."""
    producers = {name: node for node in builder.nodes for name in node.output}
    kernels = {name for names in builder.products.values() for name in names}
    for node in [node for node in builder.nodes if node.op_type == "MatMul" and node.name not in kernels]:
        if all(dequantizer_above(producers, name) for name in node.input):
            node.input[:] = [hidden(builder, name) for name in node.input]


def keep_activations_apart(builder: Builder) -> None:
    """Otherwise the runtime fuses an activation with a float Gemm instead of running the Gemm in integers."""
    _hide_products_from(builder, _FUSED_INTO_GEMM)


def keep_reshapes_apart(builder: Builder) -> None:
    """OpenVINO moves a kernel's scales past a reshape, and may then apply them along another axis."""
    _hide_products_from(builder, ["Reshape"])


def resize_sequences_as_images(builder: Builder) -> None:
    """Where OpenVINO computes in bfloat16, it fails to resize a tensor of three axes."""
    for node in [node for node in builder.nodes if node.op_type == "Resize" and len(node.input) == 3]:
        if node.input[2] not in builder.initializers:
            continue
        factors = numpy_helper.to_array(builder.initializers[node.input[2]])
        if len(factors) == 3:
            height = builder.integers([2])
            node.input[0] = builder.node("Unsqueeze", node.input[0], height)
            node.input[2] = builder.constant(np.insert(factors, 2, 1))
            result, node.output[0] = node.output[0], builder.name("resized")
            builder.nodes.append(helper.make_node("Squeeze", [node.output[0], height], [result]))


def _hide_products_from(builder: Builder, readers: Container[str]) -> None:
    products = {name for names in builder.products.values() for name in names}
    results = {node.output[0] for node in builder.nodes if node.op_type == "Gemm" and node.name in products}
    for node in list(builder.nodes):
        if node.op_type in readers and node.input[0] in results:
            node.input[0] = hidden(builder, node.input[0])
