"""Quantizers and kernels in the forms that TF-TRT converts correctly."""

import re
from typing import Any

import tensorflow as tf

from qat_plugin.exporting.job import Job
from qat_plugin.exporting.tf_emitter import Emitter
from qat_plugin.exporting.tftrt import convolutions
from qat_plugin.exporting.tftrt.kernels import IntegerKernel
from qat_plugin.exporting.tftrt.quantizers import quantize_activation, reshaped
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction


class QdqEmitter(Emitter):
    def __init__(self, job: Job) -> None:
        super().__init__(job.program, floats_too=False)
        # The name of the tensor that each activation quantizer gives.
        self.rounded: dict[Instruction, str] = {}
        # What the names of an emitted instruction's ops begin with.
        self.scopes: dict[Instruction, str] = {}

    def emit(self, node: Instruction, x: Any, like: Any = None) -> Any:
        name = re.sub(r"[^A-Za-z0-9.]+", "_", node.name).strip("_")
        with tf.name_scope(name) as scope:
            self.scopes[node] = scope
            if isinstance(node.op, ops.Conv) and node.op.channels_first and len(node.op.strides) == 2:
                # Ahead of the transpose to channels last, which then cancels against that of the engine's layout.
                x = self._kernel(node).requantized(tf.cast(x, tf.float32))
            return super().emit(node, x, like)

    def quantize(self, node: Instruction, x: Any) -> Any:
        y = quantize_activation(x, node.op.qparams.scale, node.op.qtype)
        self.rounded[node] = y.name
        return y

    def convolve(self, node: Instruction, x: Any) -> Any:
        op = node.op
        return convolutions.convolve(x, self._kernel(node), op.strides, op.dilations, op.padding)

    def matmul(self, node: Instruction, x: Any, index: Any) -> Any:
        kernel = self._kernel(node)
        return convolutions.dense(x, kernel.on(kernel.qvalues[index]))

    def reshape_examples(self, x: Any, batch: Any, sizes: list[Any]) -> Any:
        return reshaped(x, *sizes)

    def _kernel(self, node: Instruction) -> IntegerKernel:
        kernel = node.op.kernel
        input_qparams = self.program.qparams_of(node.inputs[0])
        input_scale = input_qparams.scale if input_qparams else None
        return IntegerKernel(kernel.qvalues, kernel.channel_scales(), node.op.bias, input_scale)
