"""From a program to LiteRT ops.

Each quantizer asks for the op that computes its integer values. What has to be in float asks for its operands in float,
and goes to the converter. A file for no device is for a phone, where `floats` writes what is around 16-bit values.
"""

import math
from dataclasses import replace

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qat_plugin.errors import QATError
from qat_plugin.exporting.devices.table import Fault, has_fault
from qat_plugin.exporting.job import Job
from qat_plugin.exporting.leftovers import Leftover
from qat_plugin.exporting.litert import floats, kernels, loops, pointwise, reshaping
from qat_plugin.exporting.litert.cmsis import repair_for_cmsis
from qat_plugin.exporting.litert.converter import convert
from qat_plugin.exporting.litert.emitting import Emitter, Request
from qat_plugin.exporting.litert.flatbuffer import NO_QPARAMS, Builder, Tensor
from qat_plugin.exporting.litert.repairs import repair_for_gpu
from qat_plugin.exporting.litert.table import row_of
from qat_plugin.exporting.worker import Worker
from qat_plugin.ir import ops
from qat_plugin.ir.patterns import positions, states
from qat_plugin.ir.program import Instruction, Program, Value, multiplies_input
from qat_plugin.lowering.flattening import absorb_flattening
from qat_plugin.lowering.halving import halved_kernels
from qat_plugin.lowering.integer import lowered, pointwise_chain, results_of
from qat_plugin.lowering.loops import errors_behind_loops
from qat_plugin.numerics.qtype import INT16, QParams
from qat_plugin.planning.flow import IntegerFlow
from qat_plugin.planning.masks import MaskedScores

_FUSED = {(0.0, math.inf): schema.ActivationFunctionType.RELU, (0.0, 6.0): schema.ActivationFunctionType.RELU6}
_BYTES = QParams(1.0, 0)
# The error, in 16-bit integer values, from widening to 16 bits for one op and narrowing again.
_WIDE_SLACK = 3


def _mask_inputs(program: Program) -> set[Value]:
    """The inputs that serve only as masks."""
    masked = MaskedScores(program)
    return {value for value in masked.masks.intersection(program.inputs) if masked.nodes >= {*program.consumers[value]}}


class Writer:
    def __init__(self, job: Job, worker: Worker) -> None:
        self.floats = IntegerFlow(job.program, job.target).floats
        self.builder = Builder()
        self._is_for_a_phone = job.device is None
        # The emitters of the ops that lowering leaves as they are, by their results.
        self._whole_ops: dict[Value, Emitter] = {}
        for node in job.program.nodes:
            if node in self.floats:
                emit = floats.at_an_end(node)
            else:
                emit = floats.whole_op(job.program, node) if self._is_for_a_phone else None
            if emit:
                self._whole_ops[node.result] = emit
        set_aside = {*self.floats, *(job.program.producer[value] for value in self._whole_ops)}
        # With a free size, TRANSPOSE_CONV runs outside XNNPACK, and keeps a GPU from loading the file.
        is_fixed = all(None not in spec.shape for spec in job.inputs)
        keeps_transposed = is_fixed and not has_fault(job.device, Fault.TRANSPOSED)
        program = lowered(job.program, set_aside, keeps_transposed=keeps_transposed)
        if job.device and job.device.is_embedded:
            program = absorb_flattening(program)
        self.program = halved_kernels(program) if job.halves_kernels else program
        self._job, self._worker = job, worker
        # A value may be in the file quantized, unquantized, or both.
        self._qvalues: dict[Value, Tensor] = {}
        self._plain: dict[Value, Tensor] = {}
        self._wide: dict[Tensor, Tensor] = {}
        self._leftovers: list[Leftover] = []
        self._shared: dict[str, Tensor] = {}
        # Each quantizer's tensor, and how far the runtime's fixed-point arithmetic may move its integer values.
        self.qvalues: dict[str, Tensor] = {}
        # The scale of each of those tensors that holds its values as floats.
        self.float_scales: dict[str, float] = {}
        self.errors = errors_behind_loops(job.program)
        self.packed: set[str] = set()
        self._never_qvalues = positions(job.program) | states(job.program) | _mask_inputs(job.program)
        self._inputs = {x: self.builder.tensor(x.shape, x.dtype) for x in self.program.inputs if not self._is_int8(x)}
        self._plain.update(self._inputs)
        for node in self.program.nodes:
            self._write(node)
        if unused := [value.name for value in self.program.inputs if value not in self._inputs]:
            raise QATError(f"No layer reads the inputs {unused}, so they have no int8 range. Leave out int8_io.")
        self.inputs = {value.name: self._inputs[value] for value in self.program.inputs}
        self.outputs: dict[str, Tensor] = {}
        for name, x in zip(job.output_names, map(self._output, self.program.outputs), strict=True):
            # A tensor has only one name, so a second output gets a copy.
            self.outputs[name] = self.builder.tensor(x.shape, x.kind) if x in self.outputs.values() else x
            if self.outputs[name] != x:
                self.builder.copy(x, self.outputs[name])
        if self._leftovers:
            convert(job, self.builder, self._leftovers, self._shared, [*self.outputs.values(), *self.qvalues.values()])
        if self._is_for_a_phone:
            repair_for_gpu(self.builder, self.outputs.values())
        if has_fault(job.device, Fault.SHAPES):
            repair_for_cmsis(self.builder)

    def _is_int8(self, end: Value) -> bool:
        if not end.is_float or end in self._never_qvalues:
            return False
        if not self._job.prefers_int8_io:
            return self._job.int8_io
        if end not in self.program.inputs:
            return end in self._job.program.quantizer_of
        readers = [node.op for node in self.program.consumers[end]]
        all_qparams = {op.qparams if isinstance(op, ops.Quantize) else None for op in readers}
        return len(all_qparams) == 1 and None not in all_qparams

    def _layer_of(self, node: Instruction) -> str:
        """The layer that `node`'s ops belong to. For a quantizer, that is the layer before it."""
        source = self.program.producer.get(node.inputs[0]) if isinstance(node.op, ops.Quantize) else None
        return (source or node).name

    def _write(self, node: Instruction) -> None:
        op = node.op
        self.builder.layer = self._layer_of(node)
        if isinstance(op, ops.Quantize):
            self._quantize(node)
        elif not node.inputs:
            self._plain[node.result] = self.builder.constant(op.op.call()[0], node.result.dtype)
        elif isinstance(op, ops.InFloat) and node.result in self._whole_ops:
            self._emit_on_floats(replace(node, op=op.op), self._whole_ops[node.result])
        elif isinstance(op, ops.InFloat):
            self._leave_to_converter(replace(node, op=op.op), list(map(self._unquantized, node.inputs)), None)
        elif isinstance(op, ops.Recurrent):
            results = loops.recurrent(self.builder, node, list(map(self._unquantized, node.inputs)), self._job.device)
            self._plain.update(zip(node.outputs, results, strict=True))
        elif isinstance(op, ops.Rearrange | ops.Position) or reshaping.needs_converter(node):
            self._move_by_converter(node)
        elif self._is_on_floats(node):
            row = row_of(op)
            self._emit_on_floats(node, row.on_floats or row.emit)
        elif isinstance(op, ops.Move):
            self._qvalues[node.result] = self._emit(node, self._as_qvalues(node.inputs[0]).qparams)[0]

    def _is_on_floats(self, node: Instruction) -> bool:
        """Chains of pointwise ops are left to the quantizers at their ends."""
        if not self._is_for_a_phone or multiplies_input(node.op) or isinstance(node.op, ops.Pointwise):
            return False
        return floats.touches_wide(self.program, node) or self._shares_kernel(node)

    def _emit_on_floats(self, node: Instruction, emit: Emitter) -> None:
        inputs = list(map(self._unquantized, node.inputs))
        self._plain[node.result] = emit(Request(self.builder, self._worker, node, inputs, NO_QPARAMS))

    def _move_by_converter(self, node: Instruction) -> None:
        others = list(map(self._unquantized, node.inputs[1:]))
        if self._is_for_a_phone and floats.is_wide(self.program, node.inputs[0]):
            self._leave_to_converter(node, [self._unquantized(node.inputs[0]), *others], None)
            return
        x = self._as_qvalues(node.inputs[0])
        given = x
        if x.qparams.is_wide:
            given = self.builder.standing_for(self.builder.each("CAST", x, kind="int32"), 1.0)
        self._leave_to_converter(node, [given, *others], x.qparams)

    def _leave_to_converter(self, node: Instruction, inputs: list[Tensor], qparams: QParams | None) -> None:
        """Leave `node` to the converter. With `qparams`, its float results are quantized, in its first input's type."""
        results = [
            self.builder.tensor(x.shape, inputs[0].kind if qparams and x.is_float else x.dtype) for x in node.outputs
        ]
        for value, x in zip(node.outputs, results, strict=True):
            if not (qparams and value.is_float):
                self._plain[value] = x
            elif qparams.is_wide:
                self._qvalues[value] = self.builder.each("CAST", self.builder.standing_for(x, 1.0), kind=qparams)
            else:
                self._qvalues[value] = x
        self._shared |= {str(tensor.index): tensor for tensor in (*inputs, *results)}
        named = [(str(tensor.index), tensor.shape) for tensor in inputs]
        self._leftovers.append(Leftover(node, named, [str(tensor.index) for tensor in results]))

    def _unquantized(self, value: Value) -> Tensor:
        if value not in self._plain and value not in self.program.producer:
            raise QATError(f"A float layer reads the input {value.name!r}, so it cannot be int8. Leave out int8_io.")
        if value not in self._plain:
            self._plain[value] = self.builder.op("DEQUANTIZE", [self._qvalues[value]], value.shape, "float32")
        return self._plain[value]

    def _as_qvalues(self, value: Value) -> Tensor:
        """The value as integers. After a float op that only moved values, quantizing as before it is exact."""
        if value not in self._qvalues:
            self._qvalues[value] = self._quantized(value, self._qparams_of(value))
        return self._qvalues[value]

    def _qparams_of(self, value: Value) -> QParams:
        return self.program.qparams_of(value) or self._job.program.qparams_of(value) or _BYTES

    def _quantized(self, value: Value, qparams: QParams) -> Tensor:
        """QUANTIZE takes floats and quantized values. Of plain integers it would make zeros."""
        x = self._plain[value]
        if value.dtype == "uint8" and qparams == _BYTES:
            self.builder.standing_for(x, _BYTES.scale)
        elif not value.is_float:
            x = self.builder.each("CAST", x, kind="float32")
        return self.builder.op("QUANTIZE", [x], value.shape, qparams)

    def _quantize(self, node: Instruction) -> None:
        self.errors.setdefault(node.name, 0.0)
        if self._rounds_floats(node):
            self._round_floats(node)
            return
        # A format of fewer bits uses the lowest integer values, so int8's own saturation clips its lower end.
        qvalues = pointwise.clip(self.builder, self._rounded(node), node.op.qtype.low, node.op.qtype.high)
        self._qvalues[node.result] = qvalues
        if node.op.in_model:
            self.qvalues[node.name] = self.builder.name(qvalues, node.name)

    def _rounds_floats(self, quantizer: Instruction) -> bool:
        """Whether its 16-bit values are held as floats. Those of a kernel and of an integer input are not."""
        value, qparams = quantizer.inputs[0], quantizer.op.qparams
        is_integer_input = value in self.program.inputs and value not in self._plain
        is_int16 = value in self._qvalues and self._qvalues[value].qparams == qparams
        arrives_in_integers = is_integer_input or is_int16 or floats.is_from_a_kernel(self.program, value)
        return self._is_for_a_phone and qparams.is_wide and not arrives_in_integers

    def _round_floats(self, quantizer: Instruction) -> None:
        op = quantizer.op
        x = self._float_input_of(quantizer)
        lowest, highest = op.qparams.qvalue(op.bounds, op.qtype)
        is_unclipped = (lowest, highest) == (INT16.low, INT16.high)
        if not (is_unclipped and self.program.qparams_of(quantizer.inputs[0]) == op.qparams):
            x = floats.rounded(self.builder, x, op.qparams.scale, lowest, highest)
        self._plain[quantizer.result] = x
        if op.in_model:
            self.qvalues[quantizer.name] = self.builder.name(x, quantizer.name)
            self.float_scales[quantizer.name] = op.qparams.scale

    def _float_input_of(self, quantizer: Instruction) -> Tensor:
        origin, chain = pointwise_chain(self.program, quantizer.inputs[0])
        x = self._unquantized(origin)
        if not origin.is_float:
            x = self.builder.each("CAST", x, kind="float32")
        if not chain:
            return x
        source = self._qparams_of(origin)
        results = results_of(chain, pointwise.values_of(source), quantizer)
        return floats.function_of(self.builder, x, source, results, quantizer.op.qparams)

    def _rounded(self, quantizer: Instruction) -> Tensor:
        value = quantizer.inputs[0]
        qparams, bounds = quantizer.op.qparams, quantizer.op.bounds
        origin, chain = pointwise_chain(self.program, value)
        source = self.program.producer.get(value)
        fused = 0
        is_requantized = bool(chain) or (value in self._qvalues and self._qvalues[value].qparams != qparams)
        if is_requantized and not (self._is_for_a_phone and floats.is_wide(self.program, origin)):
            return self._function_of(self._as_qvalues(origin), chain, quantizer)
        if is_requantized:
            x = self.builder.each("QUANTIZE", self._float_input_of(quantizer), kind=qparams)
        elif value in self._qvalues:
            x = self._qvalues[value]
        elif value in self._plain:
            x = self._quantized(value, qparams)
        elif source is None:
            x = self._int8_input(value, qparams)
        else:
            # A GPU has no TRANSPOSE_CONV with an activation.
            is_apart = self._is_for_a_phone and isinstance(source.op, ops.ConvTranspose)
            fused = _FUSED.get(bounds, 0) if row_of(source.op).fuses and not is_apart else 0
            x, error = self._emit(source, qparams, fused)
            self._allow_error(quantizer, error)
        return x if fused else pointwise.clip(self.builder, x, *qparams.qvalue(bounds))

    def _function_of(self, x: Tensor, chain: list[Instruction], quantizer: Instruction) -> Tensor:
        values = results_of(chain, pointwise.values_of(x.qparams), quantizer)
        qparams = quantizer.op.qparams
        if len(chain) == 1 and isinstance(chain[0].op, ops.LeakyRelu):
            own = pointwise.leaky_relu(self._worker, self.builder, x, values, qparams, chain[0].op.slope)
            if own:
                self._allow_error(quantizer, 1.0)
                return own
        qvalues, error = pointwise.apply(self._worker, self.builder, x, values, qparams, self._job.device)
        self._allow_error(quantizer, error)
        return qvalues

    def _allow_error(self, quantizer: Instruction, error: float) -> None:
        self.errors[quantizer.name] = max(self.errors[quantizer.name], error)

    def _emit(self, node: Instruction, qparams: QParams, fused: int = 0) -> tuple[Tensor, float]:
        """The result, and how far its integers may be off. An op has one width, so a wide tensor widens the rest."""
        builder, op = self.builder, node.op
        reads_qvalues = not isinstance(op, ops.SelfContained)
        inputs = [self._as_qvalues(x) if x.is_float and reads_qvalues else self._unquantized(x) for x in node.inputs]
        is_wide = qparams.is_wide or any(x.qparams.is_wide for x in inputs)
        inputs = [self._widened(x) if is_wide and x.qparams.scale else x for x in inputs]
        packs = kernels.can_pack(op) and not (self._job.int8_weights or is_wide)
        if packs:
            self.packed.add(node.name)
        own = qparams.widened() if is_wide else qparams
        shares = self._shares_kernel(node)
        request = Request(builder, self._worker, node, inputs, own, fused, packs, shares, self._job.device)
        row = row_of(op)
        result = row.emit(request)
        error = row.error(request)
        if own == qparams:
            return result, error
        narrowed_error = 0.5 + (error + _WIDE_SLACK) * own.scale / qparams.scale
        return builder.each("QUANTIZE", result, kind=qparams), narrowed_error

    def _widened(self, x: Tensor) -> Tensor:
        if x not in self._wide:
            self._wide[x] = pointwise.widened(self.builder, x)
        return self._wide[x]

    def _shares_kernel(self, node: Instruction) -> bool:
        """Whether `node` is a lookup that shares its table with another lookup or with a tied head."""
        tables = [other.op.kernel.qvalues for other in self.program.self_contained_kernels() if other is not node]
        tables += [other.op.kernel.qvalues.T for other in self.program.integer_kernels()]
        return isinstance(node.op, ops.Lookup) and any(np.array_equal(x, node.op.kernel.qvalues) for x in tables)  # type: ignore[union-attr]

    def _int8_input(self, value: Value, qparams: QParams) -> Tensor:
        if value not in self._inputs:
            self._inputs[value] = self.builder.tensor(value.shape, qparams)
        if self._inputs[value].qparams != qparams:
            raise QATError(
                f"The input {value.name!r} is read with two ranges, but can have only one. Leave out int8_io."
            )
        return self._inputs[value]

    def _output(self, value: Value) -> Tensor:
        self.builder.layer = self._layer_of(self.program.producer[value])
        if not self._is_int8(value):
            return self._unquantized(value)
        if value not in self._job.program.quantizer_of:
            name = self.program.producer[value].name
            raise QATError(f"{name!r} computes an output in float, so that cannot be int8. Leave out int8_io.")
        return self._as_qvalues(value)
