"""Put the integer values of a registered layer's kernel into what tf2onnx made of that layer.

Left to itself, tf2onnx would fold them into a float constant. So the kernel goes in as an input, and is followed here.
"""

from collections import defaultdict

import numpy as np
import onnx
from onnx import NodeProto

from qat_plugin.errors import QATError
from qat_plugin.exporting.leftovers import Leftover
from qat_plugin.exporting.onnx.builder import Builder
from qat_plugin.exporting.onnx.protos import RESHAPES, WEIGHTED_OPS, attribute, dequantizer_above
from qat_plugin.exporting.onnx.weights import weights
from qat_plugin.ir.program import Instruction
from qat_plugin.numerics.formats import QuantizedArray


def insert_qvalues(builder: Builder, converted: onnx.GraphProto, leftovers: list[Leftover]) -> None:
    """Rearrange the integer values as the graph rearranges the kernel, and feed them straight to the op."""
    producers = {name: node for node in builder.nodes for name in node.output}
    shapes = {v.name: [size.dim_value for size in v.type.tensor_type.shape.dim] for v in converted.value_info}
    readers = defaultdict(list)
    for reader in converted.node:
        for index, name in enumerate(reader.input):
            readers[name].append((reader, index))
    for node, placeholder in ((each.node, each.kernel) for each in leftovers if each.kernel):
        kernel = node.op.kernel
        builder.products.setdefault(node.name, [])
        pending = [(placeholder, kernel.qvalues, np.broadcast_to(kernel.broadcasting_scales(), kernel.qvalues.shape))]
        while pending:
            name, qvalues, scales = pending.pop()
            for reader, index in readers[name]:
                shape = shapes.get(reader.output[0], [0])
                if reader.op_type == "Transpose":
                    order = attribute(reader, "perm")
                    pending.append((reader.output[0], qvalues.transpose(order), scales.transpose(order)))
                elif reader.op_type in RESHAPES and all(shape):
                    pending.append((reader.output[0], qvalues.reshape(shape), scales.reshape(shape)))
                elif reader.op_type in WEIGHTED_OPS and index == 1:
                    reader.input[1] = _kernel(builder, node, reader, qvalues, scales)
                    reader.name = builder.product_name(node.name)
                    if dequantizer_above(producers, reader.input[0]):
                        reader.input[0] = builder.requantized(node.inputs[0], reader.input[0])
                else:
                    raise _no_integer_form(node, f"its kernel passes through {reader.op_type}")


def _kernel(builder: Builder, node: Instruction, reader: NodeProto, qvalues: np.ndarray, scales: np.ndarray) -> str:
    axis = _output_axis(reader, qvalues.ndim)
    scales = np.moveaxis(scales, axis, -1).reshape(-1, qvalues.shape[axis])
    qvalues = np.moveaxis(qvalues, axis, -1)
    if (scales != scales[0]).any():
        raise _no_integer_form(node, f"its channel axis is not the output axis of its {reader.op_type}")
    own = scales[0] if node.op.format.block else np.asarray(scales[0, 0])
    order = (*range(axis), qvalues.ndim - 1, *range(axis, qvalues.ndim - 1))
    return weights(builder, node, QuantizedArray.along_last_axis(qvalues, own, node.op.format.type), order)


def _output_axis(op: NodeProto, rank: int) -> int:
    if op.op_type == "Gemm":
        return 1 - attribute(op, "transB", 0)
    if op.op_type == "Einsum":
        given, own, _ = attribute(op, "equation").replace("->", ",").split(",")
        return next((i for i, axis in enumerate(own) if axis not in given), rank - 1)
    return {"Conv": 0, "ConvTranspose": 1, "MatMul": rank - 1}[op.op_type]


def _no_integer_form(node: Instruction, reason: str) -> QATError:
    return QATError(
        f"Layer {node.name!r} has no integer form in ONNX, because {reason}. Check its register_layer call, "
        f"or keep it in float with Rule({node.name!r}, skip=True)."
    )
