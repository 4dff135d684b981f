"""From a program to int8 ops. Each quantizer asks for the op that computes its codes.

The target's table has already refused what has no such op.
"""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import Job
from qat_plugin.exporting.litert import kernels, pointwise
from qat_plugin.exporting.litert.emitting import Request
from qat_plugin.exporting.litert.flatbuffer import Builder, Tensor
from qat_plugin.exporting.litert.table import ROWS
from qat_plugin.exporting.worker import Worker
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program, Value
from qat_plugin.lowering.biases import integer_biases
from qat_plugin.lowering.kernels import plain_kernels
from qat_plugin.lowering.layout import channels_last, plain_broadcasts
from qat_plugin.lowering.padding import absorb_padding
from qat_plugin.lowering.quantizers import fuse_quantizers
from qat_plugin.numerics.grid import UINT8, Scale

_FUSED = {(0.0, math.inf): schema.ActivationFunctionType.RELU, (0.0, 6.0): schema.ActivationFunctionType.RELU6}


def lowered(program: Program) -> Program:
    for lower in plain_kernels, absorb_padding, channels_last, plain_broadcasts, integer_biases:
        program = lower(program)
    return fuse_quantizers(program, repeat_shared=True)


class Writer:
    def __init__(self, job: Job, worker: Worker) -> None:
        self.program, self.builder = lowered(job.program), Builder()
        self._job, self._worker = job, worker
        self._tensors: dict[Value, Tensor] = {}
        # Each quantizer's tensor, and how far the runtime's fixed-point arithmetic may take its codes, in steps.
        self.codes: dict[str, Tensor] = {}
        self.errors: dict[str, float] = {}
        self.packed: dict[str, bool] = {}
        self._inputs = {} if job.int8_io else {x: self.builder.tensor(x.shape, "float32") for x in self.program.inputs}
        for node in self.program.nodes:
            if isinstance(node.op, ops.Quantize):
                self._quantize(node)
            elif isinstance(node.op, ops.Move):
                self._tensors[node.result] = self._emit(node, self._tensors[node.inputs[0]].scale)
        if unused := [value.name for value in self.program.inputs if value not in self._inputs]:
            raise QATError(f"No layer reads the inputs {unused}, so they have no int8 grid. Leave out int8_io.")
        self.inputs = {value.name: self._inputs[value] for value in self.program.inputs}
        self.outputs = dict(zip(job.output_names, map(self._output, self.program.outputs), strict=True))

    def _quantize(self, node: Instruction) -> None:
        self.errors.setdefault(node.name, 0.0)
        # Fewer bits take the lowest codes, where int8 saturates by itself.
        codes = pointwise.clip(self.builder, self._rounded(node), 0, node.op.grid.high)
        self._tensors[node.result] = codes
        if node.op.in_model:
            self.codes[node.name] = self.builder.name(codes, node.name)

    def _rounded(self, quantizer: Instruction) -> Tensor:
        value, scale, bounds = quantizer.inputs[0], quantizer.op.scale, quantizer.op.bounds
        origin, chain = self._pointwise_chain(value)
        if origin in self._tensors and (chain or self._tensors[origin].scale != scale):
            x = self._tensors[origin]
            values = pointwise.values_of(x.scale).reshape(-1, *[1] * (origin.rank - 1))
            for node in chain:
                values = np.asarray(node.op.call(values.astype(np.float32))[0], float)
            return pointwise.apply(self._worker, self.builder, x, np.clip(values.ravel(), *bounds), scale)
        source, fused = self.program.producer.get(value), 0
        if value in self._tensors or source is None:
            x = self._tensors.get(value) or self._input(value, scale)
        else:
            fused = _FUSED.get(bounds, 0) if ROWS[type(source.op)].fuses else 0
            x = self._emit(source, scale, fused)
            self.errors[quantizer.name] = max(self.errors[quantizer.name], self._error_of(source, scale))
        return x if fused else pointwise.clip(self.builder, x, *scale.code(bounds, UINT8))

    def _pointwise_chain(self, value: Value) -> tuple[Value, list[Instruction]]:
        """Where the chain that computes `value` starts, and its instructions in order."""
        chain: list[Instruction] = []
        while (node := self.program.producer.get(value)) and isinstance(node.op, ops.Pointwise):
            chain, value = [node, *chain], node.inputs[0]
        return value, chain

    def _emit(self, node: Instruction, scale: Scale, fused: int = 0) -> Tensor:
        packs = kernels.can_pack(node.op) and not self._job.int8_weights
        if isinstance(node.op, ops.Weighted):
            self.packed[node.name] = packs
        inputs = [self._tensors[value] for value in node.inputs]
        return ROWS[type(node.op)].emit(Request(self.builder, self._worker, node, inputs, scale, fused, packs))

    def _error_of(self, node: Instruction, scale: Scale) -> float:
        if not isinstance(node.op, ops.Weighted):
            return float(ROWS[type(node.op)].is_approximate)
        # Outside XNNPACK, a sum is rounded once when it is multiplied and again when it is shifted.
        multiplier = self._tensors[node.inputs[0]].scale.step * node.op.kernel.steps.max() / scale.step  # type: ignore[union-attr]
        return min(0.5 + multiplier, 1.0)

    def _input(self, value: Value, scale: Scale) -> Tensor:
        if not self._job.int8_io:
            return self.builder.op("QUANTIZE", [self._inputs[value]], value.shape, scale)
        if value not in self._inputs:
            self._inputs[value] = self.builder.tensor(value.shape, scale)
        if self._inputs[value].scale != scale:
            raise QATError(f"The input {value.name!r} is read on two grids, so it has no one. Leave out int8_io.")
        return self._inputs[value]

    def _output(self, value: Value) -> Tensor:
        x = self._tensors[value]
        return x if self._job.int8_io else self.builder.op("DEQUANTIZE", [x], x.shape, "float32")
