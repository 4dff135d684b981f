"""The `onnx` format for the target `onnxruntime`: check what the runtime makes of the file, and run that."""

import functools
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from qat_plugin.errors import QATError, QATWarning
from qat_plugin.exporting.integer_kernel import packed, packing_note
from qat_plugin.exporting.job import Artifact, FloatFile, Job
from qat_plugin.exporting.onnx.conversion import convert
from qat_plugin.exporting.onnx.editor import WEIGHTED_OPS
from qat_plugin.exporting.onnx.qdq import Lowered, lower
from qat_plugin.exporting.onnx.runtime import PRECISE_KERNELS, UNROUNDED_INPUTS
from qat_plugin.exporting.onnx.session import artifact_of, open_model, optimized_graph
from qat_plugin.exporting.onnx.transposed import without_transposed
from qat_plugin.exporting.worker import Worker
from qat_plugin.frontend.graph import Node
from qat_plugin.layers.lookup import integer_nodes, without_quantization

_INTEGER_KERNELS = {"QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat"}
_FLOAT_KERNELS = {*WEIGHTED_OPS, "FusedConv", "NhwcFusedConv", "FusedGemm", "FusedMatMul"}
# AVX2 adds two products of an activation code and a weight code in 16 bits.
_LARGEST_SAFE_CODE = (2**15 - 1) // (2 * 255)
_INT4_OPSET, _INT4_IR_VERSION = 21, 10


def write(worker: Worker, job: Job, path: Path) -> Artifact:
    plain = replace(job, graph=without_transposed(job.graph))
    lowered = lower(plain, convert(plain))
    calls = integer_nodes(plain.graph)
    _refuse_stacked_kernels(calls)
    small = [node for node in lowered.weighted if node.op.grid.bits <= 4]
    readers = {name for node in small for name in lowered.weighted[node]}
    is_packed = not job.int8_weights and _pack(worker, lowered, readers)
    counts = _check_fusion(worker, lowered, {node.name: lowered.weighted[node] for node in calls})
    path.write_bytes(lowered.model.SerializeToString())

    details = {
        "Opset": str(lowered.model.opset_import[0].version),
        "Ops once optimized": ", ".join(f"{count} {name}" for name, count in counts.most_common()),
        **packing_note({node.name: is_packed for node in small}),
    }
    if counts["MatMulNBits"]:
        details["Float inputs"] = (
            "ONNX Runtime rounds those of dense layers on the fly, unless the session has "
            f"options.add_session_config_entry{UNROUNDED_INPUTS}, as the check's had"
        )
    if any(np.abs(node.op.codes_and_steps()[0].astype(int)).max() > _LARGEST_SAFE_CODE for node in calls):
        details["Session option"] = advice = f"options.add_session_config_entry{PRECISE_KERNELS}"
        warnings.warn(
            f"On x86 CPUs without VNNI, ONNX Runtime computes this file wrongly unless the session has {advice}.",
            QATWarning,
            stacklevel=5,
        )
    artifact = artifact_of(worker, job, lowered, [node.name for node in calls], optimized=True)
    return replace(artifact, details=details, graph=job.graph, float_file=functools.partial(_float_file, worker, job))


def _refuse_stacked_kernels(calls: list[Node]) -> None:
    """The runtime would fuse these, and then fail on the first run."""
    for node in calls:
        given, own, result = getattr(node.op.layer, "equation", ",->").replace("->", ",").split(",")
        if node.op.per_channel and set(given) & set(own) & set(result):
            raise QATError(
                f"ONNX Runtime has no integer kernel for {node.name!r}, a stack of matrices with a step per column. "
                f"Quantize with Rule({node.name!r}, per_channel=False)."
            )


def _pack(worker: Worker, lowered: Lowered, readers: set[str]) -> bool:
    """Store these ops' codes as INT4 behind a Cast, which the runtime folds on loading. False if it cannot."""
    if not readers:
        return False
    try:
        model = onnx.version_converter.convert_version(lowered.model, _INT4_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError):
        return False
    model.ir_version = max(model.ir_version, _INT4_IR_VERSION)
    graph = model.graph
    kernels = {node.input[1] for node in graph.node if node.name in readers}
    stored = {node.input[0] for node in graph.node if node.output[0] in kernels}
    for tensor in graph.initializer:
        if (name := tensor.name) in stored:
            tensor.raw_data = packed(numpy_helper.to_array(tensor))
            tensor.name, tensor.data_type = f"{name}/int4", onnx.TensorProto.INT4
            graph.node.insert(0, onnx.helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.INT8))
    del graph.value_info[:]
    try:
        optimized_graph(worker, model)
    except QATError:
        return False
    lowered.model.CopyFrom(model)
    return True


def _check_fusion(worker: Worker, lowered: Lowered, expected: dict[str, list[str]]) -> Counter[str]:
    """The ops of the optimized graph, unless it has fewer integer kernels than the model has integer layers."""
    nodes = optimized_graph(worker, lowered.model).node
    counts = Counter(node.op_type for node in nodes)
    if sum(counts[name] for name in _INTEGER_KERNELS) < sum(map(len, expected.values())):
        in_float = [node.name for node in nodes if node.op_type in _FLOAT_KERNELS]
        names = [layer for layer, ops in expected.items() if any(op in name for op in ops for name in in_float)]
        raise QATError(
            f"ONNX Runtime has no integer kernel for {names or 'some quantized layers'}. To accept that, quantize "
            "with Rule(name, activation_bits=None)."
        )
    return counts


def _float_file(worker: Worker, job: Job) -> FloatFile:
    plain = replace(job, graph=without_quantization(job.graph))
    model = lower(plain, convert(plain)).model
    return FloatFile(model.ByteSize(), open_model(worker, plain, model, optimized=True))
