"""Steer which ops ONNX Runtime fuses into integer kernels."""

from collections.abc import Container
from dataclasses import replace

import numpy as np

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


def hidden(builder: Builder, name: str) -> str:
    """The tensor behind an op that changes nothing, but hides a DQ from the runtime's fusions."""
    return builder.node("Min", name, builder.constant(np.finfo(np.float32).max))


def keep_in_float(builder: Builder) -> None:
    """Hide the DQs before ops that the runtime must not run in integers, whether ours or tf2onnx's."""
    producers = {name: node for node in builder.nodes for name in node.output}
    for node in list(builder.nodes):
        # The runtime aborts when it moves a DQ up to a loop that reads the tensor by name.
        reads = [(inner, index) for inner in list(walk([node]))[1:] for index in range(len(inner.input))]
        # It would quantize a float kernel. Its integer softmax is off by one, and no faster.
        if node.op_type == "Softmax" or (node.op_type in WEIGHTED_OPS and node.input[1] in builder.initializers):
            reads.append((node, 0))
        for reader, index in reads:
            if dequantizer_above(producers, reader.input[index]):
                reader.input[index] = hidden(builder, reader.input[index])


def keep_activations_apart(builder: Builder) -> None:
    """Otherwise the runtime fuses an activation with a float Gemm instead of running the Gemm in integers."""
    _hide_products_from(builder, _FUSED_INTO_GEMM)


def keep_reshapes_apart(builder: Builder) -> None:
    """OpenVINO moves a kernel's scales past a reshape, and may then apply them along another axis."""
    _hide_products_from(builder, ["Reshape"])


def _hide_products_from(builder: Builder, readers: Container[str]) -> None:
    products = {name for names in builder.products.values() for name in names}
    results = {node.output[0] for node in builder.nodes if node.op_type == "Gemm" and node.name in products}
    for node in list(builder.nodes):
        if node.op_type in readers and node.input[0] in results:
            node.input[0] = hidden(builder, node.input[0])
