"""Emitters of embeddings and of recurrent loops. Both have quantized weights, and give floats."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from qat_plugin.exporting.onnx.builder import Builder, plain_order
from qat_plugin.exporting.onnx.weights import MIDDLE, stored_qvalues, unsigned_qvalues, weights
from qat_plugin.ir.cells import next_carried, state_count
from qat_plugin.ir.program import Instruction
from qat_plugin.lowering.loops import LoopArithmetic
from qat_plugin.numerics.formats import QuantizedArray, rearranged
from qat_plugin.numerics.qtype import INT8

_TINY = 1e-20


def embedding(builder: Builder, node: Instruction) -> list[str]:
    value, kernel = node.inputs[0], node.op.kernel
    # Whole numbers above 2,048 do not survive float16.
    table_dtype, builder.dtype = builder.dtype, np.float32
    ids = builder.read(value, plain_order(value))
    builder.dtype = table_dtype
    ids = ids if value.dtype in ("int32", "int64") else builder.node("Cast", ids, to=TensorProto.INT32)
    if isinstance(kernel, np.ndarray) or not builder.in_integers:
        # TensorRT takes integer constants only through a DQ.
        table = weights(builder, node, rearranged(kernel, np.transpose), (1, 0))
        builder.tables[builder.dtype].append((getattr(kernel, "qvalues", kernel), table))
        return [builder.node("Gather", table, ids)]
    table = stored_qvalues(builder, kernel, (0, 1))
    size = kernel.format.block_size
    builder.tables[builder.dtype].append((kernel.qvalues, table))
    table = builder.node("Cast", table, to=TensorProto.INT8) if size else table
    rows = builder.node("Cast", builder.node("Gather", table, ids), to=TensorProto.FLOAT)
    scales = builder.constant(kernel.scales)
    scales = builder.node("Gather", scales, ids) if kernel.scales.ndim else scales
    if size:
        scales = builder.node("Gather", scales, builder.integers(np.arange(kernel.qvalues.shape[1]) // size), axis=-1)
    return [builder.node("Mul", rows, scales)]


class _Arithmetic(LoopArithmetic):
    def __init__(self, builder: Builder, node: Instruction) -> None:
        super().__init__(node.op)
        self._builder = builder
        self._node = node
        self._outside = builder.nodes

    def apply(self, name: str, *inputs: str) -> str:
        return self._builder.node(name, *inputs)

    def constant(self, values: Any) -> str:
        return self._builder.constant(values)

    def split(self, x: str, count: int) -> list[str]:
        sizes = self._builder.integers([self.op.layout.shape[0]] * count)
        return self._builder.node_with_outputs("Split", [x, sizes], count, axis=1)

    def multiplied(self, state: str, kernel: QuantizedArray) -> str:
        """In integers, the state is scaled by its peak and split into two bytes, which are multiplied one by one."""
        builder = self._builder
        if not builder.in_integers:
            with builder.writing_into(self._outside):
                matrix = weights(builder, self._node, kernel, (0, 1))
            return builder.node("MatMul", state, matrix)
        matrix = unsigned_qvalues(builder, kernel, (0, 1))
        middle = builder.constant(MIDDLE, np.uint8)

        def product(values: str) -> str:
            qvalues = builder.node("QuantizeLinear", values, self.constant(1), middle)
            sums = builder.node("MatMulInteger", qvalues, matrix, middle, middle)
            return builder.node("Cast", sums, to=TensorProto.FLOAT)

        peak = builder.reduction("ReduceMax", self.apply("Abs", state), [1], keepdims=True)
        scale = self.add(self.multiply(peak, self.constant(1 / INT8.high)), self.constant(_TINY))
        exact = self.apply("Div", state, scale)
        high = self.apply("Round", exact)
        low = self.multiply(self.subtract(exact, high), self.constant(2 * INT8.high))
        total = self.add(product(high), self.multiply(product(low), self.constant(0.5 / INT8.high)))
        return self.multiply(self.multiply(total, scale), self.constant(kernel.channel_scales()))


def recurrent(builder: Builder, node: Instruction) -> list[str]:
    op = node.op
    math = _Arithmetic(builder, node)
    units = op.layout.shape[0]
    returns_sequence = node.result.rank == 3
    x, *others = (builder.read(value, plain_order(value)) for value in node.inputs)
    sequences = [x]
    if op.masked:
        sequences.append(builder.node("Unsqueeze", others.pop(), builder.integers([2])))
    batch = builder.node("Shape", x, end=1)
    zeros = builder.node("Expand", math.constant(0), builder.node("Concat", batch, builder.integers([units]), axis=0))
    carried = others or [zeros] * state_count(op)
    if op.masked:
        carried = [zeros, *carried]

    old = [builder.name("step") for _ in carried]
    now = [builder.name("step") for _ in sequences]
    types = [TensorProto.FLOAT] * (len(old) + 1)
    if op.masked:
        types.append(TensorProto.BOOL)
    with builder.writing_into([]) as nodes:
        new = next_carried(op, math, now[0], now[-1], old)
        if returns_sequence:
            new.append(builder.node("Identity", new[0]))
    body = helper.make_graph(
        nodes,
        builder.name("body"),
        [helper.make_tensor_value_info(name, kind, None) for name, kind in zip([*old, *now], types, strict=True)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in new],
    )
    options = {"scan_input_axes": [1] * len(now), "scan_input_directions": [int(op.backwards)] * len(now)}
    if returns_sequence:
        options |= {"scan_output_axes": [1], "scan_output_directions": [int(op.backwards and op.keeps_order)]}
    ends = builder.node_with_outputs(
        "Scan", [*carried, *sequences], len(new), body=body, num_scan_inputs=len(now), **options
    )
    result = ends[-1] if returns_sequence else ends[0]
    states = ends[1 if op.masked else 0 : len(carried)]
    return [result, *states][: len(node.outputs)]
