"""The `onnx` format for the target `onnxruntime`: check what the runtime makes of the file, and run that."""

import functools
from collections import Counter
from dataclasses import replace
from pathlib import Path

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import FOR_VNNI, Artifact, FloatFile, Job, loops_note, op_counts, packing_note
from qat_plugin.exporting.onnx.protos import WEIGHTED_OPS
from qat_plugin.exporting.onnx.runtime import UPGRADE_IF_OLD, saturates
from qat_plugin.exporting.onnx.session import artifact_of, open_model, optimized_graph
from qat_plugin.exporting.onnx.writing import Written, write_model
from qat_plugin.exporting.staging import data_file, size_of
from qat_plugin.exporting.worker import Worker
from qat_plugin.ir.ops import Op, Recurrent, Weighted
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.lowering.halving import has_large_qvalues, may_saturate
from qat_plugin.lowering.loops import errors_behind_loops

_INTEGER_KERNELS = {"QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat"}
_FLOAT_KERNELS = {*WEIGHTED_OPS, "FusedConv", "NhwcFusedConv", "FusedGemm", "FusedMatMul"}


def write(worker: Worker, job: Job, path: Path) -> Artifact:
    wants_packing = not job.int8_weights and any(
        _packs(node.op) and not node.op.format.block_size for node in job.program.nodes
    )
    written = write_model(job, path, packs=wants_packing)
    is_packed = wants_packing and _loads(worker, written)
    if wants_packing and not is_packed:
        written = write_model(job, path)
    program = written.program
    wide = [node for node in program.integer_kernels() if _has_wide_qvalues(program, node)]
    calls = [node for node in program.integer_kernels() if node not in wide] + written.rounding
    small = [node for node in program.nodes if _packs(node.op)]
    in_blocks = [node for node in small if node.op.format.block_size]
    counts = _check_fusion(worker, written, calls, list(filter(program.is_quantized_product, in_blocks)))
    path.write_bytes(written.model.SerializeToString())

    details = {
        "Opset": str(written.model.opset_import[0].version),
        "Ops once optimized": op_counts(counts.elements()),
        **packing_note(
            {node.name: node in in_blocks or (is_packed and not isinstance(node.op, Recurrent)) for node in small}
        ),
        **loops_note(program.self_contained_kernels()),
    }
    rounds_inputs = bool(counts["MatMulNBits"] or written.rounding)
    if rounds_inputs:
        details["Float inputs"] = "those of dense layers are rounded on the fly"
    is_for_vnni = job.assume_vnni and any(_needs_vnni(written, node) for node in calls)
    if is_for_vnni:
        details |= FOR_VNNI
    is_wrong_here = is_for_vnni and worker.call(saturates)
    if is_wrong_here:
        portable = replace(job, assume_vnni=False)
        checked = write_model(portable, path.with_name(f"portable-{path.name}"), packs=is_packed)
    else:
        checked = written
    artifact = artifact_of(worker, job, checked, optimized=True)
    integer = {*calls, *in_blocks, *program.self_contained_kernels()}
    artifact = replace(
        artifact,
        integer_layers=[node.name for node in program.nodes if node in integer],
        float_ops={node.name: "ONNX Runtime computes in float between 16-bit integers" for node in wide},
        qvalue_errors=errors_behind_loops(job.program),
        details=details,
        rounds_inputs=rounds_inputs,
        run_qvalues=None if written.rounding else artifact.run_qvalues,
        float_file=functools.partial(_float_file, worker, job, path.with_name(f"float-{path.name}")),
    )
    return artifact.as_a_stand_in() if is_wrong_here else artifact


def _needs_vnni(written: Written, node: Instruction) -> bool:
    return has_large_qvalues(node.op.kernel) if node in written.rounding else may_saturate(written.program, node)


def _has_wide_qvalues(program: Program, node: Instruction) -> bool:
    all_qparams = [
        program.qparams_of(node.inputs[0]),
        *(program.qparams_of(x.result) for x in program.consumers[node.result]),
    ]
    return any(qparams and qparams.is_wide for qparams in all_qparams)


def _packs(op: Op) -> bool:
    return isinstance(op, Weighted) and op.format is not None and op.format.type.packs


def _loads(worker: Worker, written: Written) -> bool:
    """Older releases of the runtime cannot cast INT4."""
    try:
        optimized_graph(worker, written)
    except QATError:
        return False
    return True


def _check_fusion(
    worker: Worker, written: Written, calls: list[Instruction], in_blocks: list[Instruction]
) -> Counter[str]:
    """The ops of the optimized graph, unless it has fewer quantized kernels than the model has such layers."""
    nodes = optimized_graph(worker, written).node
    counts = Counter(node.op_type for node in nodes)
    in_float = [node.name for node in nodes if node.op_type in _FLOAT_KERNELS]
    checks = (
        (calls, _INTEGER_KERNELS, "integer", "activation_bits=None"),
        (in_blocks, {"MatMulNBits"}, "4-bit", "skip=True"),
    )
    for layers, kernels, kind, remedy in checks:
        expected = {node.name: written.products[node.name] for node in layers}
        if sum(counts[name] for name in kernels) < sum(map(len, expected.values())):
            names = [layer for layer, ops in expected.items() if any(op in name for op in ops for name in in_float)]
            raise QATError(
                f"ONNX Runtime has no {kind} kernel for {names or 'some quantized layers'}. To accept that, quantize "
                f"with Rule(name, {remedy}).{UPGRADE_IF_OLD}"
            )
    return counts


def _float_file(worker: Worker, job: Job, path: Path) -> FloatFile:
    plain = job.in_float()
    model = write_model(plain, path).model
    size = model.ByteSize() + size_of(data_file(path))
    return FloatFile(size, open_model(worker, plain, model, path, optimized=True))
