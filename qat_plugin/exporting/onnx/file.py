"""The `onnx` format: write it, check its structure, and run it in ONNX Runtime."""

from pathlib import Path

import onnx

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import Artifact, Job
from qat_plugin.exporting.onnx import runtime_file
from qat_plugin.exporting.onnx.large import source_of
from qat_plugin.exporting.onnx.runtime import start_worker
from qat_plugin.exporting.onnx.session import artifact_of
from qat_plugin.exporting.onnx.writing import Written, write_model
from qat_plugin.exporting.tensorrt.toolkit import only_for_rtx


def write(job: Job, path: Path) -> Artifact:
    if job.target.quantizes_results:
        with start_worker().stopped_on_error() as worker:
            return runtime_file.write(worker, job, path)
    written, artifact = build(job, path, is_the_file=True)
    path.write_bytes(written.model.SerializeToString())
    if artifact.integer_layers and not any(node.op.qtype.is_float for node in job.program.quantizer_of.values()):
        artifact.details["Laid out for"] = (
            'TensorRT. For speed in ONNX Runtime, export quantize(qmodel, target="onnxruntime", calibration_data=...)'
        )
    if reason := only_for_rtx(int4_block_sizes(job)):
        artifact.details["For TensorRT-RTX only"] = reason
    return artifact


def int4_block_sizes(job: Job) -> dict[str, int]:
    formats = {node.name: node.op.format for node in job.program.nodes if getattr(node.op, "format", None)}
    return {name: each.block_size for name, each in formats.items() if each.block_size and not each.type.is_float}


def build(job: Job, path: Path, *, is_the_file: bool = False) -> tuple[Written, Artifact]:
    """Unless `is_the_file`, the model goes to another runtime, and ONNX Runtime only computes what it means."""
    with start_worker().stopped_on_error() as worker:
        written = write_model(job, path, for_an_engine=not is_the_file)
        if not job.target.quantizes_results:
            check_structure(written)
        artifact = artifact_of(worker, job, written, optimized=is_the_file)
    artifact.details["Opset"] = str(written.model.opset_import[0].version)
    return written, artifact


def check_structure(written: Written) -> None:
    """Every quantized layer reads its quantized kernel through a DQ, and its quantized input through another."""
    graph = written.model.graph
    try:
        onnx.checker.check_model(source_of(written.model, written.path))
    except onnx.checker.ValidationError as error:
        raise QATError(f"The converted model is not valid ONNX: {error}") from error
    nodes = {node.name: node for node in graph.node}
    dequantized = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    stored = {tensor.name for tensor in graph.initializer}
    # A tied head reads its table so.
    transposed = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Transpose"}
    integer = {node.name for node in written.program.integer_kernels()}
    for layer, names in written.products.items():
        ops = [nodes[name] for name in names]
        has_qvalues = ops and all(dequantized.get(transposed.get(op.input[1], op.input[1])) in stored for op in ops)
        if not has_qvalues or (layer in integer and any(op.input[0] not in dequantized for op in ops)):
            raise QATError(
                f"Layer {layer!r} would run in float: in the ONNX graph, its quantized "
                f"{'input' if has_qvalues else 'kernel'} does not reach a convolution or matrix product directly. "
                f"To accept that, quantize with Rule({layer!r}, skip=True)."
            )
