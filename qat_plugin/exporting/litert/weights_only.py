"""A file of quantized weights alone. Its tensors are float, and only the ops that read a kernel are ours.

XNNPACK rounds the inputs of those ops to 8 bits as it goes, a row at a time.
"""

import math
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qat_plugin.exporting.job import Job
from qat_plugin.exporting.leftovers import Leftover
from qat_plugin.exporting.litert.converter import convert
from qat_plugin.exporting.litert.flatbuffer import Builder, Tensor
from qat_plugin.exporting.litert.repairs import repair_for_gpu
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Value
from qat_plugin.numerics.formats import rearranged
from qat_plugin.planning.refusals import has_weights_only_op

_NO_TENSOR = Tensor(-1, (), "float32")


class WeightsOnlyWriter:
    def __init__(self, job: Job, builder: Builder | None = None) -> None:
        self.builder = builder or Builder()
        program = job.program
        self.written = [node for node in program.nodes if has_weights_only_op(node)]
        self._tensors = {value: self.builder.tensor(value.shape, value.dtype) for value in program.inputs}
        self._leftovers: list[Leftover] = []
        for node in program.nodes:
            self.builder.layer = node.name
            if node not in self.written:
                self._leave_to_converter(node)
            elif isinstance(node.op, ops.Lookup):
                self._lookup(node)
            else:
                self._dense(node)
        self.inputs = {value.name: self._tensors[value] for value in program.inputs}
        self.outputs = dict(zip(job.output_names, map(self._tensors.__getitem__, program.outputs), strict=True))
        tensors = {str(x.index): x for x in self._tensors.values()}
        if self._leftovers:
            convert(job, self.builder, self._leftovers, tensors, self.outputs.values())
        repair_for_gpu(self.builder, self.outputs.values())

    def _leave_to_converter(self, node: Instruction) -> None:
        self._tensors |= {value: self.builder.tensor(value.shape, value.dtype) for value in node.outputs}
        inputs = [(str(self._tensors[value].index), value.shape) for value in node.inputs]
        self._leftovers.append(Leftover(node, inputs, [str(self._tensors[value].index) for value in node.outputs]))

    def _lookup(self, node: Instruction) -> None:
        builder, ids = self.builder, self._tensors[node.inputs[0]]
        flat = builder.flattened(ids if ids.kind == "int32" else builder.each("CAST", ids, kind="int32"))
        table = self._matrix(node, rearranged(node.op.kernel, np.transpose))
        rows = builder.op("EMBEDDING_LOOKUP", [flat, table], (*flat.shape, node.op.layout.shape[1]), "float32")
        self._tensors[node.result] = builder.reshape(rows, node.result.shape, ids)

    def _dense(self, node: Instruction) -> None:
        builder, op, x = self.builder, node.op, self._tensors[node.inputs[0]]
        channels = [axis % len(op.layout.shape) for axis in op.layout.channel_axes]
        summed = [axis for axis in range(len(op.layout.shape)) if axis not in channels]
        sizes = [op.layout.shape[axis] for axis in channels]
        kept = x.shape[: -len(summed)]
        kernel = rearranged(op.kernel, lambda w: w.transpose(summed + channels).reshape(-1, math.prod(sizes)))
        rows = builder.reshape(x, (*kept, len(kernel.qvalues)))  # type: ignore[union-attr]
        options = {"keepNumDims": True, "asymmetricQuantizeInputs": True}
        inputs = [rows, self._matrix(node, kernel), _NO_TENSOR]
        flat = builder.op("FULLY_CONNECTED", inputs, (*kept, math.prod(sizes)), "float32", **options)
        sums = builder.reshape(flat, (*kept, *sizes))

        def finish(x: Any) -> list[Any]:
            x = x if op.bias is None else x + op.bias
            return [x] if op.activation is None else op.activation.call(x)

        if op.bias is None and op.activation is None:
            self._tensors[node.result] = sums
            return
        value = Value(sums.shape)
        self._tensors[value] = sums
        self._leave_to_converter(Instruction(node.name, ops.Opaque(call=finish), [value], [node.result]))

    def _matrix(self, node: Instruction, kernel: Any) -> Tensor:
        """`kernel` has its channels last, and the file has them first."""
        builder = self.builder
        size = kernel.format.block_size
        if not size:
            qvalues = builder.weights(kernel.qvalues.T, kernel.scales.ravel(), 0, pack=kernel.qtype.packs)
            return builder.name(qvalues, f"{node.name}/kernel")
        qvalues = builder.weights(kernel.qvalues.T, np.ones(0), 0, pack=True)
        scales = kernel.scales.T
        builder.graph.tensors[qvalues.index].quantization = schema.QuantizationParametersT(
            detailsType=schema.QuantizationDetails.BlockwiseQuantization,
            details=schema.BlockwiseQuantizationT(builder.constant(scales, "float16").index, _NO_TENSOR.index, size),
        )
        return builder.name(qvalues, f"{node.name}/kernel")
