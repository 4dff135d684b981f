"""The `onnx` format: write it, check its structure, and run it in ONNX Runtime."""

from pathlib import Path

import onnx

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import Artifact, Job
from qat_plugin.exporting.onnx import runtime_file
from qat_plugin.exporting.onnx.conversion import convert
from qat_plugin.exporting.onnx.qdq import Lowered, lower
from qat_plugin.exporting.onnx.runtime import start_worker
from qat_plugin.exporting.onnx.session import artifact_of
from qat_plugin.layers.lookup import integer_nodes


def write(job: Job, path: Path) -> Artifact:
    if job.target.quantizes_results:
        with start_worker().stopped_on_error() as worker:
            return runtime_file.write(worker, job, path)
    lowered, artifact = build(job)
    path.write_bytes(lowered.model.SerializeToString())
    if artifact.integer_layers:
        artifact.details["Laid out for"] = (
            'TensorRT. For speed in ONNX Runtime, export quantize(qmodel, target="onnxruntime", calibration_data=...)'
        )
    return artifact


def build(job: Job) -> tuple[Lowered, Artifact]:
    with start_worker().stopped_on_error() as worker:
        lowered = lower(job, convert(job))
        check_structure(job, lowered)
        # Optimized, the runtime would round the biases, which TensorRT does not.
        artifact = artifact_of(worker, job, lowered, [node.name for node in integer_nodes(job.graph)], optimized=False)
    artifact.details["Opset"] = str(lowered.model.opset_import[0].version)
    return lowered, artifact


def check_structure(job: Job, lowered: Lowered) -> None:
    """Every quantized layer reads int8 codes through a DQ, and its quantized input through another."""
    graph = lowered.model.graph
    try:
        onnx.checker.check_model(lowered.model)
    except onnx.checker.ValidationError as error:
        raise QATError(f"The converted model is not valid ONNX: {error}") from error
    nodes = {node.name: node for node in graph.node}
    dequantized = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    int8 = {tensor.name for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.INT8}
    integer = {node.outputs[0] for node in integer_nodes(job.graph)}
    for call, names in lowered.weighted.items():
        ops = [nodes[name] for name in names]
        has_codes = ops and all(dequantized.get(op.input[1]) in int8 for op in ops)
        if not has_codes or (call.outputs[0] in integer and any(op.input[0] not in dequantized for op in ops)):
            raise QATError(
                f"Layer {call.name!r} would run in float: in the ONNX graph, its quantized "
                f"{'input' if has_codes else 'kernel'} does not reach a convolution or matrix product directly. "
                f"To accept that, quantize with Rule({call.name!r}, skip=True)."
            )
