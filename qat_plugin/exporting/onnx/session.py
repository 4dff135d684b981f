"""Have a worker open an ONNX model, and read the codes inside it."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from qat_plugin.exporting.job import Artifact, Job
from qat_plugin.exporting.onnx import runtime
from qat_plugin.exporting.onnx.writing import Written
from qat_plugin.exporting.open_file import OpenFile
from qat_plugin.exporting.worker import Worker


def open_model(worker: Worker, job: Job, model: onnx.ModelProto, *, optimized: bool) -> OpenFile:
    dtypes = {spec.name: spec.dtype for spec in job.inputs}
    return OpenFile(worker, runtime.Runner, model.SerializeToString(), dtypes, optimized)


def optimized_graph(worker: Worker, model: onnx.ModelProto) -> onnx.GraphProto:
    with tempfile.TemporaryDirectory() as folder:
        worker.call(runtime.save_optimized, model.SerializeToString(), Path(folder, "optimized.onnx"))
        return onnx.load(Path(folder, "optimized.onnx")).graph


def artifact_of(worker: Worker, job: Job, written: Written, *, optimized: bool) -> Artifact:
    @functools.cache
    def probe() -> OpenFile:
        opened = onnx.ModelProto()
        opened.CopyFrom(written.model)
        opened.graph.output.extend(onnx.ValueInfoProto(name=tensor.name) for tensor in written.codes.values())
        return open_model(worker, job, opened, optimized=optimized)

    def run_codes(inputs: Sequence[np.ndarray]) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
        results, count = probe()(inputs), len(job.output_names)
        found = zip(written.codes.items(), results[count:], strict=True)
        return {name: codes.transpose(np.argsort(tensor.order)) for (name, tensor), codes in found}, results[:count]

    run = open_model(worker, job, written.model, optimized=optimized)
    integer_layers = [node.name for node in written.program.integer_kernels()]
    return Artifact(integer_layers, run=run, runtime=runtime.NAME, run_codes=run_codes)
