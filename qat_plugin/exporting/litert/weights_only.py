"""A file of quantized weights alone. Its tensors are float, and only the ops that read a kernel are ours.

XNNPACK rounds the inputs of those ops to 8 bits as it goes, a row at a time.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from qat_plugin.exporting.job import Job
from qat_plugin.exporting.leftovers import Leftover
from qat_plugin.exporting.litert.converter import convert
from qat_plugin.exporting.litert.flatbuffer import Builder, Tensor
from qat_plugin.exporting.litert.repairs import repair_for_gpu
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Shape, Value
from qat_plugin.numerics.formats import rearranged
from qat_plugin.planning.refusals import has_weights_only_op

_NO_TENSOR = Tensor(-1, (), "float32")


class WeightsOnlyWriter:
    def __init__(self, job: Job) -> None:
        self.builder = Builder()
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

    def _converted(self, node: Instruction, call: Callable[..., Any], inputs: list[Value], result: Value) -> Tensor:
        self._leave_to_converter(Instruction(node.name, ops.Opaque(call=lambda *x: [call(*x)]), inputs, [result]))
        return self._tensors[result]

    def _float_op(self, name: str, inputs: Sequence[Tensor], shape: Shape, **options: Any) -> Value:
        result = Value(shape)
        self._tensors[result] = self.builder.op(name, inputs, shape, "float32", **options)
        return result

    def _lookup(self, node: Instruction) -> None:
        ids = node.inputs[0]
        width = node.op.layout.shape[1]
        count = None if None in ids.shape else math.prod(size or 0 for size in ids.shape)
        flat = self._converted(node, lambda x: tf.cast(tf.reshape(x, [-1]), "int32"), [ids], Value((count,), "int32"))
        table = self._matrix(node, rearranged(node.op.kernel, np.transpose))
        rows = self._float_op("EMBEDDING_LOOKUP", [flat, table], (count, width))
        self._converted(node, lambda x, like: _reshaped(x, like, ids.rank, [width]), [rows, ids], node.result)

    def _dense(self, node: Instruction) -> None:
        op, x = node.op, node.inputs[0]
        channels = [axis % len(op.layout.shape) for axis in op.layout.channel_axes]
        summed = [axis for axis in range(len(op.layout.shape)) if axis not in channels]
        sizes = [op.layout.shape[axis] for axis in channels]
        kept = x.rank - len(summed)
        kernel = rearranged(op.kernel, lambda w: w.transpose(summed + channels).reshape(-1, math.prod(sizes)))
        rows = Value((*x.shape[:kept], len(kernel.qvalues)))  # type: ignore[union-attr]
        flat = (
            self._converted(node, lambda x: _reshaped(x, x, kept, rows.shape[-1:]), [x], rows)
            if len(summed) > 1
            else self._tensors[x]
        )
        options = {"keepNumDims": True, "asymmetricQuantizeInputs": True}
        inputs = [flat, self._matrix(node, kernel), _NO_TENSOR]
        sums = self._float_op("FULLY_CONNECTED", inputs, (*x.shape[:kept], math.prod(sizes)), **options)

        def finish(x: Any) -> Any:
            x = _reshaped(x, x, kept, sizes) if len(sizes) > 1 else x
            x = x if op.bias is None else x + op.bias
            return x if op.activation is None else op.activation.call(x)[0]

        if len(sizes) == 1 and op.bias is None and op.activation is None:
            self._tensors[node.result] = self._tensors[sums]
        else:
            self._converted(node, finish, [sums], node.result)

    def _matrix(self, node: Instruction, kernel: Any) -> Tensor:
        """`kernel` has its channels last, and the file has them first."""
        builder = self.builder
        size = kernel.format.block_size
        if not size:
            qvalues = builder.weights(kernel.qvalues.T, kernel.scales.ravel(), 0, pack=kernel.qtype.packs)
            return builder.name(qvalues, f"{node.name}/kernel")
        qvalues = builder.weights(kernel.qvalues.T, np.ones(0), 0, pack=True)
        scales = kernel.scales[::size].T
        builder.graph.tensors[qvalues.index].quantization = schema.QuantizationParametersT(
            detailsType=schema.QuantizationDetails.BlockwiseQuantization,
            details=schema.BlockwiseQuantizationT(builder.constant(scales, "float16").index, _NO_TENSOR.index, size),
        )
        return builder.name(qvalues, f"{node.name}/kernel")


def _reshaped(x: Any, like: Any, kept: int, sizes: Sequence[int | None]) -> Any:
    """To the first axes of `like`, and then `sizes`. XNNPACK takes a reshape only if its sizes are constants."""
    first = like.shape[:kept].as_list()
    free = [-1] * kept if first.count(None) <= 1 else tf.unstack(tf.shape(like))
    return tf.reshape(x, [*(free[axis] if size is None else size for axis, size in enumerate(first)), *sizes])
