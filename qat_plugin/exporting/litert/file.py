"""Write the `.tflite` file, read it back, and say how to run it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from qat_plugin.errors import QATError, some
from qat_plugin.exporting.job import Artifact, FloatFile, Job, QValues, loops_note, op_counts, packing_note
from qat_plugin.exporting.litert import gpu, runtime
from qat_plugin.exporting.litert.converter import convert_function
from qat_plugin.exporting.litert.decoding import write_signatures
from qat_plugin.exporting.litert.sizes import choose_sizes
from qat_plugin.exporting.litert.weights_only import WeightsOnlyWriter
from qat_plugin.exporting.litert.writing import Writer
from qat_plugin.exporting.metadata.tflite import finished
from qat_plugin.exporting.open_file import OpenFile
from qat_plugin.exporting.signature import Run
from qat_plugin.exporting.storage import unstored
from qat_plugin.exporting.tf_graph import program_function
from qat_plugin.exporting.verify.timing import median_milliseconds
from qat_plugin.exporting.worker import Hosted, Worker
from qat_plugin.ir.decoder import Decoder
from qat_plugin.ir.ops import Recurrent
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.planning.refusals import floats_in_the_middle, has_weights_only_op

_NEEDS = (
    "They need LiteRT 2.4 or later. For TensorFlow 2.17 or tflite-runtime 2.14, pass int8_weights=True, and for LiteRT "
    "Micro or an Ethos-U, pass device"
)


def write(job: Job, path: Path) -> Artifact:
    if not job.program.quantizer_of:
        with runtime.start_worker().stopped_on_error() as worker:
            return _write_weights_only(worker, job, path)
    file = IntegerFile(job)
    path.write_bytes(file.content)
    return file.artifact()


def _write_weights_only(worker: Worker, job: Job, path: Path) -> Artifact:
    if job.int8_io or job.int8_weights:
        raise QATError("A file of weights alone has float inputs, and is packed. Leave out int8_io and int8_weights.")
    if job.decoder:
        return _write_decoder(worker, job, job.decoder, path)
    writer = WeightsOnlyWriter(job)
    choose_sizes(worker, job, writer)
    content = finished(writer.builder, writer.inputs, writer.outputs, job)
    run = OpenFile(worker, runtime.Runner, content)
    ops, _ = worker.call(runtime.inspect, run.runner, content)
    path.write_bytes(content)
    artifact = _of_weights_only(job.program, writer, ops)
    return dataclasses.replace(artifact, run=run, float_file=functools.partial(_float_file, worker, job))


def _write_decoder(worker: Worker, job: Job, decoder: Decoder, path: Path) -> Artifact:
    writer, content = write_signatures(job, decoder)
    generator = Hosted(runtime.Generator, content)
    worker.host(generator)
    path.write_bytes(content)
    ops = [op.name for op in writer.builder.ops()]
    artifact = _of_weights_only(decoder.program, writer, ops)
    artifact.details["Signatures"] = "prefill and decode"
    return dataclasses.replace(artifact, generate=functools.partial(worker.call, runtime.Generator.generate, generator))


def _of_weights_only(program: Program, writer: WeightsOnlyWriter, ops: list[str]) -> Artifact:
    kernels = [node for node in program.nodes if getattr(node.op, "format", None)]
    left = [node.name for node in kernels if not has_weights_only_op(node)]
    details = {"Ops": op_counts(ops), "Float inputs": "LiteRT rounds those of dense layers to 8 bits on the fly"}
    details |= packing_note({node.name: has_weights_only_op(node) for node in kernels if node.op.format.type.packs})
    details |= gpu.note(writer.builder)
    return Artifact(
        [node.name for node in writer.written],
        runtime=runtime.NAME,
        details=details,
        fallbacks=dict.fromkeys(left, "its rounded weights are stored in float"),
        rounds_inputs=True,
    )


class IntegerFile:
    """A file whose ops pass integer values to each other. It is run once in LiteRT when it is made."""

    def __init__(self, job: Job) -> None:
        if job.device:
            job.require_fixed_sizes(f"A file for {job.device.name}")
        with runtime.start_worker().stopped_on_error() as worker:
            self._job = job
            self._worker = worker
            self.writer = Writer(job, worker)
            choose_sizes(worker, job, self.writer)
            self.content = finished(self.writer.builder, self.writer.inputs, self.writer.outputs, job)
            self._run = OpenFile(worker, runtime.Runner, self.content)
            self._ops, self._end_qparams = worker.call(runtime.inspect, self._run.runner, self.content)

    def qvalue_reader(
        self, output_qvalues: Callable[[bytes, Sequence[np.ndarray]], list[np.ndarray]], run: Run
    ) -> Callable[[Sequence[np.ndarray]], QValues]:
        """`output_qvalues` runs a file's bytes on inputs, and gives the outputs as they are stored."""
        writer = self.writer
        taps = {f"tap_{value.index}": value for value in writer.qvalues.values()}

        def run_qvalues(inputs: Sequence[np.ndarray]) -> QValues:
            content = writer.builder.finish(writer.inputs, taps)
            found = dict(zip(taps, output_qvalues(content, inputs), strict=True))
            qvalues = {name: found[f"tap_{value.index}"] for name, value in writer.qvalues.items()}
            for name, values in qvalues.items():
                scale = writer.float_scales.get(name)
                qvalues[name] = values / np.float32(scale) if scale else unstored(values)
            return qvalues, run(inputs)

        return run_qvalues

    def artifact(self) -> Artifact:
        job, writer = self._job, self.writer
        quantized = {*job.program.integer_kernels(), *job.program.self_contained_kernels()}
        weighted = [node for node in job.program.nodes if node in quantized and node not in writer.floats]
        return Artifact(
            [node.name for node in weighted],
            run=self._run,
            runtime=runtime.NAME,
            run_qvalues=self.qvalue_reader(functools.partial(self._worker.call, runtime.output_qvalues), self._run),
            details=self._details(weighted),
            fallbacks={node.name: reason for node, reason in floats_in_the_middle(job.program, job.target).items()},
            float_ops={node.name: reason for node, reason in writer.floats.items() if node.touches_floats},
            integer_ops=[node.name for node in job.program.nodes if node not in writer.floats],
            qvalue_errors=writer.errors,
            float_file=functools.partial(_float_file, self._worker, job),
        )

    def _details(self, weighted: list[Instruction]) -> dict[str, str]:
        writer = self.writer
        details = {"Ops": op_counts(self._ops)}
        small = [node.name for node in weighted if node.op.format.type.packs]
        details |= packing_note({name: name in writer.packed for name in small})
        if writer.packed and self._job.device is None:
            details["Packed kernels"] = _NEEDS + self._cost_of_packing()
        details |= loops_note(weighted)
        details |= self._note_on_16_bits()
        if self._job.device is None:
            ranges = (node.op.qparams for node in self._job.program.quantizer_of.values())
            details |= gpu.note(writer.builder, max(each.scale * each.storage.high for each in ranges))
        divided = [op.layer for op in writer.builder.ops() if op.name == "FLOOR_MOD"]
        if divided and self._job.device and self._job.device.is_embedded:
            details["Tables in float"] = f"{some(divided)}: LiteRT Micro divides only floats. The results are the same"
        ends = {name: tensor.qparams for name, tensor in (writer.inputs | writer.outputs).items()}
        for name, (scale, zero_point) in self._end_qparams.items():
            if name in ends and ends[name].scale:
                dtype = "int16" if ends[name].is_wide else "int8"
                details[name] = f"{dtype}, scale {scale:.9g}, zero point {zero_point}"
        return details

    def _note_on_16_bits(self) -> dict[str, str]:
        writer = self.writer
        in_int16 = sum(tensor.qparams.is_wide for tensor in writer.qvalues.values())
        in_float = len(writer.float_scales)
        notes = [f"{in_int16 + in_float} of {len(writer.qvalues)}"]
        if in_int16:
            notes.append("Ops on int16 need LiteRT, and run outside XNNPACK, slowly")
        if in_float:
            notes.append(f'{in_float} are rounded in float ops, which a GPU has. For integer ops, pass device="npu"')
        return {"16-bit activations": ". ".join(notes)} if in_int16 or in_float else {}

    def _cost_of_packing(self) -> str:
        """A measured note on the slowdown from packed convolutions, which XNNPACK lacks."""
        if not any(op.name == "CONV_2D" and op.layer in self.writer.packed for op in self.writer.builder.ops()):
            return ""
        loose = Writer(dataclasses.replace(self._job, int8_weights=True), self._worker)
        twin = OpenFile(self._worker, runtime.Runner, loose.builder.finish(loose.inputs, loose.outputs))
        sources = zip(self.writer.inputs.values(), self._job.inputs, strict=True)
        zeros = [np.zeros(self.writer.builder.graph.tensors[x.index].shape, spec.dtype) for x, spec in sources]
        packed, unpacked = median_milliseconds([self._run, twin], zeros)
        return (
            f". Packed convolutions run outside XNNPACK, which is slower: this file takes "
            f"{packed / unpacked:.1f} times as long as with int8_weights=True"
        )


def _float_file(worker: Worker, job: Job) -> FloatFile:
    content = float_content(job)
    return FloatFile(len(content), OpenFile(worker, runtime.Runner, content))


def float_content(job: Job) -> bytes:
    """From TensorFlow's converter, as a user would get it."""
    plain = job.in_float()
    if any(isinstance(node.op, Recurrent) for node in job.program.nodes):
        # The converter writes a loop only for a fixed batch.
        inputs = [dataclasses.replace(spec, shape=(spec.shape[0] or 1, *spec.shape[1:])) for spec in plain.inputs]
        plain = dataclasses.replace(plain, inputs=inputs)
    function = program_function(plain, plain.program, any_op=True)
    return convert_function(function)
