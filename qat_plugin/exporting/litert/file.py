"""Write the `.tflite` file, read it back, and say how to run it."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from qat_plugin.errors import QATError, some
from qat_plugin.exporting.job import Artifact, FloatFile, Job, loops_note, packing_note
from qat_plugin.exporting.litert import runtime
from qat_plugin.exporting.litert.flatbuffer import unstored
from qat_plugin.exporting.litert.weights_only import WeightsOnlyWriter, has_an_op
from qat_plugin.exporting.litert.writing import Writer
from qat_plugin.exporting.open_file import OpenFile
from qat_plugin.exporting.tf_graph import program_function
from qat_plugin.exporting.worker import Worker
from qat_plugin.ir.ops import Recurrent
from qat_plugin.planning.refusals import floats_in_the_middle


def write(job: Job, path: Path) -> Artifact:
    is_all_integer = bool(job.program.quantizer_of)
    if is_all_integer:
        job.require_fixed_sizes("A litert file")
    with runtime.start_worker().stopped_on_error() as worker:
        return (_write if is_all_integer else _write_weights_only)(worker, job, path)


def _write_weights_only(worker: Worker, job: Job, path: Path) -> Artifact:
    if job.int8_io or job.int8_weights:
        raise QATError("A file of weights alone has float inputs, and is packed. Leave out int8_io and int8_weights.")
    kernels = [node for node in job.program.nodes if getattr(node.op, "format", None)]
    left = [node.name for node in kernels if not has_an_op(node)]
    if left and not (job.allow_fallback or any(node.op.format.block_size for node in kernels)):
        raise QATError(
            f"This model quantizes only weights, and a litert file would store those of {some(left)} in float. "
            'Quantize strip(qmodel) with a scheme such as "w8a8", or accept that with allow_fallback=True.'
        )
    writer = WeightsOnlyWriter(job)
    content = writer.builder.finish(writer.inputs, writer.outputs)
    run = OpenFile(worker, runtime.Runner, content)
    ops, _ = worker.call(runtime.inspect, run.runner, content)
    path.write_bytes(content)
    details = {"Ops": _counted(ops), "Float inputs": "LiteRT rounds those of dense layers to 8 bits on the fly"}
    details |= packing_note({node.name: node in writer.written for node in kernels if node.op.format.type.packs})
    return Artifact(
        [node.name for node in writer.written],
        run=run,
        runtime=runtime.NAME,
        details=details,
        fallbacks=dict.fromkeys(left, "its rounded weights are stored in float"),
        rounds_inputs=True,
        float_file=functools.partial(_float_file, worker, job),
    )


def _counted(ops: list[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(ops).most_common())


def _write(worker: Worker, job: Job, path: Path) -> Artifact:
    writer = Writer(job, worker)
    content = writer.builder.finish(writer.inputs, writer.outputs)
    run = OpenFile(worker, runtime.Runner, content)
    ops, grids = worker.call(runtime.inspect, run.runner, content)
    path.write_bytes(content)

    def run_codes(inputs: Sequence[np.ndarray]) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
        taps = {f"tap_{value.index}": value for value in writer.codes.values()}
        probe = writer.builder.finish(writer.inputs, taps)
        found = dict(zip(taps, worker.call(runtime.output_codes, probe, inputs), strict=True))
        codes = {name: unstored(found[f"tap_{value.index}"]) for name, value in writer.codes.items()}
        return codes, run(inputs)

    quantized = {*job.program.integer_kernels(), *job.program.self_contained_kernels()}
    weighted = [node for node in job.program.nodes if node in quantized and node not in writer.floats]
    details = {"Ops": _counted(ops)}
    details |= packing_note({node.name: node.name in writer.packed for node in weighted if node.op.format.type.packs})
    details |= loops_note(weighted)
    if wide := [name for name, tensor in writer.codes.items() if tensor.scale.is_wide]:
        details["16-bit activations"] = f"{len(wide)} of {len(writer.codes)}. Their ops run outside XNNPACK, and slowly"
    if job.int8_io:
        ends = {name: tensor.scale for name, tensor in (writer.inputs | writer.outputs).items()}
        details |= {
            name: "{}, scale {:.9g}, zero point {}".format("int16" if ends[name].is_wide else "int8", *grid)
            for name, grid in grids.items()
            if name in ends and ends[name].step
        }
    return Artifact(
        [node.name for node in weighted],
        run=run,
        runtime=runtime.NAME,
        run_codes=run_codes,
        details=details,
        fallbacks={node.name: reason for node, reason in floats_in_the_middle(job.program, job.target).items()},
        float_steps={node.name: reason for node, reason in writer.floats.items() if node.touches_floats},
        integer_steps=[node.name for node in job.program.nodes if node not in writer.floats],
        code_errors=writer.errors,
        float_file=functools.partial(_float_file, worker, job),
    )


def _float_file(worker: Worker, job: Job) -> FloatFile:
    """From TensorFlow's converter, as a user would get it."""
    plain = job.in_float()
    if any(isinstance(node.op, Recurrent) for node in job.program.nodes):
        # The converter writes a loop only for a fixed batch.
        inputs = [dataclasses.replace(spec, shape=(spec.shape[0] or 1, *spec.shape[1:])) for spec in plain.inputs]
        plain = dataclasses.replace(plain, inputs=inputs)
    function = program_function(plain, plain.program, any_op=True)
    content = tf.lite.TFLiteConverter.from_concrete_functions([function]).convert()
    return FloatFile(len(content), OpenFile(worker, runtime.Runner, content))
