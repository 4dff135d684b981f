"""Have a worker open an ONNX model, and read the codes inside it."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from qat_plugin.exporting.job import Artifact, Codes, Job
from qat_plugin.exporting.onnx import runtime
from qat_plugin.exporting.onnx.large import source_of
from qat_plugin.exporting.onnx.writing import Written
from qat_plugin.exporting.open_file import OpenFile
from qat_plugin.exporting.worker import Worker
from qat_plugin.ir.program import Program
from qat_plugin.numerics.grid import FP4


def open_model(worker: Worker, job: Job, model: onnx.ModelProto, path: Path, *, optimized: bool) -> OpenFile:
    dtypes = {spec.name: spec.dtype for spec in job.inputs}
    if has_fp4(job.program):
        return OpenFile(worker, runtime.ReferenceRunner, source_of(model, path), dtypes)
    return OpenFile(worker, runtime.Runner, source_of(model, path), dtypes, optimized)


def has_fp4(program: Program) -> bool:
    """ONNX Runtime has no kernel for it."""
    return any(getattr(node.op, "format", None) and node.op.format.type == FP4 for node in program.nodes)


def optimized_graph(worker: Worker, written: Written) -> onnx.GraphProto:
    """The graph as ONNX Runtime optimizes it, without its weights."""
    with tempfile.TemporaryDirectory(dir=written.path.parent) as folder:
        worker.call(runtime.save_optimized, source_of(written.model, written.path), Path(folder, "optimized.onnx"))
        return onnx.load(Path(folder, "optimized.onnx"), load_external_data=False).graph


def artifact_of(worker: Worker, job: Job, written: Written, *, optimized: bool) -> Artifact:
    @functools.cache
    def probe() -> OpenFile:
        opened = onnx.ModelProto()
        opened.CopyFrom(written.model)
        opened.graph.output.extend(onnx.ValueInfoProto(name=tensor.name) for tensor in written.codes.values())
        return open_model(worker, job, opened, written.path, optimized=optimized)

    def run_codes(inputs: Sequence[np.ndarray]) -> Codes:
        results, count = probe()(inputs), len(job.output_names)
        found = zip(written.codes.items(), results[count:], strict=True)
        return {name: codes.transpose(np.argsort(tensor.order)) for (name, tensor), codes in found}, results[:count]

    run = open_model(worker, job, written.model, written.path, optimized=optimized)
    name = runtime.REFERENCE if has_fp4(job.program) else runtime.NAME
    integer_layers = [node.name for node in written.program.nodes if written.program.is_quantized_product(node)]
    return Artifact(integer_layers, run=run, runtime=name, run_codes=run_codes)
