"""The `onnx` format: write it, check its structure, and run it in ONNX Runtime."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import Artifact, Job
from qat_plugin.exporting.onnx_conversion import convert
from qat_plugin.exporting.onnx_qdq import Lowered, lower
from qat_plugin.layers.lookup import integer_nodes


def write(job: Job, path: Path) -> Artifact:
    lowered, artifact = build(job)
    path.write_bytes(lowered.model.SerializeToString())
    return artifact


def build(job: Job) -> tuple[Lowered, Artifact]:
    lowered = lower(job, convert(job))
    check_structure(job, lowered)
    session = _session(lowered.model)

    def feed(inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        return {spec.name: x.astype(spec.dtype, copy=False) for spec, x in zip(job.inputs, inputs, strict=True)}

    @functools.cache
    def probe() -> Any:
        opened = onnx.ModelProto()
        opened.CopyFrom(lowered.model)
        opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in lowered.codes.values())
        return _session(opened)

    def run_codes(inputs: Sequence[np.ndarray]) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
        results, count = probe().run(None, feed(inputs)), len(job.output_names)
        return dict(zip(lowered.codes, results[count:], strict=True)), results[:count]

    return lowered, Artifact(
        [node.name for node in integer_nodes(job.graph)],
        run=lambda inputs: session.run(None, feed(inputs)),
        runtime=f"ONNX Runtime {onnxruntime.__version__}",
        run_codes=run_codes,
        details={"Opset": str(lowered.model.opset_import[0].version)},
    )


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


def _session(model: onnx.ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    # The file's own arithmetic: optimized, the runtime rounds biases, and on AVX2 its kernels saturate.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:
        raise QATError(f"ONNX Runtime cannot load the converted model: {error}") from error
