"""Have a worker open an ONNX model, and read the quantized values inside it."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from qat_plugin.exporting.job import Artifact, Job, QValues
from qat_plugin.exporting.onnx import runtime
from qat_plugin.exporting.onnx.large import source_of
from qat_plugin.exporting.onnx.writing import Written
from qat_plugin.exporting.open_file import OpenFile
from qat_plugin.exporting.worker import Worker
from qat_plugin.ir.program import Program
from qat_plugin.numerics.qtype import FP4


def open_model(worker: Worker, job: Job, model: onnx.ModelProto, path: Path, *, optimized: bool) -> OpenFile:
    dtypes = {spec.name: spec.dtype for spec in job.inputs}
    if has_fp4(job.program):
        return OpenFile(worker, runtime.ReferenceRunner, source_of(model, path), dtypes)
    return OpenFile(worker, runtime.Runner, source_of(model, path), dtypes, optimized)


def has_fp4(program: Program) -> bool:
    """ONNX Runtime has no kernel for it."""
    return any(getattr(node.op, "format", None) and node.op.format.type == FP4 for node in program.nodes)


def rounding_in_float32(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that means the same: each Q reads its value and its scale through a Cast to float32, which is exact."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.node[:]
    for node in model.graph.node:
        inputs = list(node.input)
        if node.op_type == "QuantizeLinear":
            inputs[:2] = f"{node.output[0]}/value", f"{node.output[0]}/scale"
            for narrow, wide in zip(node.input[:2], inputs[:2], strict=True):
                copy.graph.node.append(onnx.helper.make_node("Cast", [narrow], [wide], to=onnx.TensorProto.FLOAT))
        copy.graph.node.append(node)
        copy.graph.node[-1].input[:] = inputs
    return copy


def optimized_graph(worker: Worker, written: Written) -> onnx.GraphProto:
    """The graph as ONNX Runtime optimizes it, without its weights."""
    with tempfile.TemporaryDirectory(dir=written.path.parent) as folder:
        worker.call(runtime.save_optimized, source_of(written.model, written.path), Path(folder, "optimized.onnx"))
        return onnx.load(Path(folder, "optimized.onnx"), load_external_data=False).graph


def artifact_of(worker: Worker, job: Job, written: Written, *, optimized: bool) -> Artifact:
    model = written.model
    details = {}
    has_quantizers = any(node.op_type == "QuantizeLinear" for node in model.graph.node)
    if job.float16 and has_quantizers and not has_fp4(job.program) and worker.call(runtime.truncates_float16):
        model = rounding_in_float32(model)
        details["Rounding"] = (
            f"{runtime.NAME} truncates float16 where ONNX says to round, so the check gave its QuantizeLinear the "
            "same values in float32. To run a float16 file in ONNX Runtime yourself, use 1.30 or later"
        )

    @functools.cache
    def probe() -> OpenFile:
        opened = onnx.ModelProto()
        opened.CopyFrom(model)
        opened.graph.output.extend(onnx.ValueInfoProto(name=tensor.name) for tensor in written.qvalues.values())
        # Only integer kernels are meant to change the arithmetic. The optimizer also rounds some float inputs.
        has_integer_kernels = job.target.quantizes_results and bool(written.program.quantizer_of)
        return open_model(worker, job, opened, written.path, optimized=optimized and has_integer_kernels)

    def run_qvalues(inputs: Sequence[np.ndarray]) -> QValues:
        results = probe()(inputs)
        count = len(job.output_names)
        found = zip(written.qvalues.items(), results[count:], strict=True)
        by_name = {name: qvalues.transpose(np.argsort(tensor.order)) for (name, tensor), qvalues in found}
        return by_name, results[:count]

    run = open_model(worker, job, model, written.path, optimized=optimized)
    name = runtime.REFERENCE if has_fp4(job.program) else runtime.NAME
    integer_layers = [node.name for node in written.program.nodes if written.program.is_quantized_product(node)]
    return Artifact(integer_layers, run=run, runtime=name, run_qvalues=run_qvalues, details=details)
