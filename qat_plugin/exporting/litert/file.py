"""Write the `.tflite` file, read it back, and say how to run it."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import tensorflow as tf

from qat_plugin.exporting.integer_kernel import packing_note
from qat_plugin.exporting.job import Artifact, FloatFile, Job
from qat_plugin.exporting.litert import runtime
from qat_plugin.exporting.litert.flatbuffer import INT8_OFFSET
from qat_plugin.exporting.litert.lowering import Lowering
from qat_plugin.exporting.open_file import OpenFile
from qat_plugin.exporting.rounded_outputs import with_rounded_outputs
from qat_plugin.exporting.tf_graph import constant_function
from qat_plugin.exporting.worker import Worker
from qat_plugin.frontend.inference import infer
from qat_plugin.layers.lookup import integer_nodes, without_quantization


def write(job: Job, path: Path) -> Artifact:
    job.require_fixed_sizes("A litert file")
    with runtime.start_worker().stopped_on_error() as worker:
        return _write(worker, job, path)


def _write(worker: Worker, job: Job, path: Path) -> Artifact:
    graph, rounded = with_rounded_outputs(job.graph, job.target)
    lowering = Lowering(job, graph, worker)
    content = lowering.builder.finish(lowering.inputs, lowering.outputs)
    run = OpenFile(worker, runtime.Runner, content)
    ops, grids = worker.call(runtime.inspect, run.runner, content)
    path.write_bytes(content)

    def run_codes(inputs: Sequence[np.ndarray]) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
        taps = {f"tap_{value.index}": value for value in lowering.codes.values()}
        probe = lowering.builder.finish(lowering.inputs, taps)
        found = dict(zip(taps, worker.call(runtime.output_codes, probe, inputs), strict=True))
        codes = {name: found[f"tap_{value.index}"].astype(int) - INT8_OFFSET for name, value in lowering.codes.items()}
        return codes, run(inputs)

    weighted = integer_nodes(graph)
    details = {"Ops": ", ".join(f"{count} {name}" for name, count in Counter(ops).most_common())}
    details |= packing_note({node.name: lowering.packed[node.name] for node in weighted if node.op.grid.bits <= 4})
    if job.int8_io:
        details |= {name: "int8, scale {:.9g}, zero point {}".format(*grid) for name, grid in grids.items()}
    return Artifact(
        [node.name for node in weighted],
        run=run,
        runtime=runtime.NAME,
        run_codes=run_codes,
        details=details,
        graph=graph,
        code_errors=lowering.errors,
        added_quantizers=rounded,
        float_file=functools.partial(_float_file, worker, job),
    )


def _float_file(worker: Worker, job: Job) -> FloatFile:
    """From TensorFlow's converter, as a user would get it."""
    plain = replace(job, graph=without_quantization(job.graph))
    function = constant_function(plain, plain.graph, lambda _: infer, keep_erfc=True)
    content = tf.lite.TFLiteConverter.from_concrete_functions([function]).convert()
    return FloatFile(len(content), OpenFile(worker, runtime.Runner, content))
