"""OpenVINO: check that it runs each kernel in int8, and compare its outputs and its speed.

It fuses ops differently once a tensor is an output. So the integer values inside the file are checked in the format's
own runtime, and OpenVINO is compared from end to end.
"""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from qat_plugin.errors import QATError, some
from qat_plugin.exporting.devices import openvino_runtime as runtime
from qat_plugin.exporting.job import FOR_VNNI, Artifact, FloatFile, Job
from qat_plugin.exporting.open_file import OpenFile
from qat_plugin.exporting.staging import data_file, size_of
from qat_plugin.exporting.worker import Worker
from qat_plugin.ir.ops import Product
from qat_plugin.ir.patterns import positions
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.lowering.halving import may_saturate

_IN_FLOAT = "OpenVINO runs its kernel in float"
_EXACT_IN_BFLOAT16 = 256
_HALVED = {"8-bit kernels": "each is in two halves, at twice the work, so that no CPU overflows. See assume_vnni"}


def write(job: Job, path: Path) -> Artifact:
    if job.int8_io:
        raise QATError("OpenVINO takes and gives floats, and rounds them itself. Leave out int8_io.")
    _require_exact_ids(job.program)
    with runtime.start_worker().stopped_on_error() as worker:
        at_risk = [node for node in job.program.nodes if may_saturate(job.program, node)]
        _require_safe_products(job, at_risk)
        write_file = _litert if job.target.integer_only else _onnx
        artifact, program, write_float = write_file(job, path)
        checked = path
        if at_risk and job.assume_vnni and worker.call(runtime.saturates):
            checked = path.with_name(f"portable-{path.name}")
            write_file(replace(job, assume_vnni=False), checked)
        run = OpenFile(worker, runtime.Runner, checked)
        kernels = worker.call(runtime.Runner.kernels, run.runner)
        in_float = _layers_in_float(kernels, program.integer_kernels())
        if in_float and not job.allow_fallback:
            raise QATError(
                f"OpenVINO has no int8 kernel for {some(in_float)}, as happens with 16-bit activations. Change those "
                "layers, or accept that with allow_fallback=True."
            )
    details = {
        "Kernels in int8": f"{sum(kernel.is_integer for kernel in kernels)} of {len(kernels)}, in {runtime.NAME}"
    }
    if at_risk:
        details |= FOR_VNNI if job.assume_vnni else _HALVED
    artifact = replace(
        artifact,
        integer_layers=[name for name in artifact.integer_layers if name not in in_float],
        fallbacks=artifact.fallbacks | dict.fromkeys(in_float, _IN_FLOAT),
        run=run,
        runtime=runtime.NAME,
        details=artifact.details | details,
        float_file=functools.partial(_float_file, worker, write_float, path.with_name(f"float-{path.name}")),
    )
    return artifact if checked == path else artifact.as_a_stand_in()


def _require_exact_ids(program: Program) -> None:
    ids = positions(program, least_rows=_EXACT_IN_BFLOAT16 + 1)
    if names := [value.name for value in program.inputs if value in ids]:
        raise QATError(
            f"On some CPUs OpenVINO rounds float inputs to bfloat16, so the ids in {some(names)} would read other "
            'rows. Give that keras.Input dtype="int32".'
        )


def _require_safe_products(job: Job, at_risk: Sequence[Instruction]) -> None:
    """Raises for what would overflow and cannot be halved."""
    if job.assume_vnni:
        return
    start = "On x86 CPUs without VNNI, OpenVINO would overflow in"
    if unknown := [node.name for node in at_risk if not node.op.exact]:
        raise QATError(f"{start} {some(unknown)}. Quantize with Rule(name, weight_bits=7), or pass assume_vnni=True.")
    products = [node.name for node in job.program.nodes if _multiplies_bytes(job.program, node)]
    if products and job.target.integer_only:
        raise QATError(
            f'{start} {some(products)}. Export quantize(qmodel, target="onnxruntime", calibration_data=...), or pass '
            "assume_vnni=True."
        )


def _multiplies_bytes(program: Program, node: Instruction) -> bool:
    all_qparams = map(program.qparams_of, node.inputs)
    return isinstance(node.op, Product) and all(qparams and not qparams.is_wide for qparams in all_qparams)


def _layers_in_float(kernels: Sequence[runtime.Kernel], quantized: Sequence[Instruction]) -> list[str]:
    """OpenVINO keeps only some names, so a layer is also known by the size of its kernel."""
    integer = [kernel for kernel in kernels if kernel.is_integer]
    if len(integer) >= len(quantized) or len(integer) == len(kernels):
        return []
    names = {part for kernel in integer for part in re.split("[,/]", kernel.sources)}
    unnamed = [node for node in quantized if node.name not in names] or quantized
    sizes = {kernel.weight_count for kernel in kernels if not kernel.is_integer}
    suspects = [node for node in unnamed if node.op.kernel.qvalues.size in sizes] or unnamed
    return list(dict.fromkeys(node.name for node in suspects))


def _onnx(job: Job, path: Path) -> tuple[Artifact, Program, Callable[[Path], object]]:
    from qat_plugin.exporting.onnx.file import build
    from qat_plugin.exporting.onnx.writing import write_model

    written, artifact = build(job, path)
    path.write_bytes(written.model.SerializeToString())
    return (
        artifact,
        written.program,
        lambda to: to.write_bytes(write_model(job.in_float(), to).model.SerializeToString()),
    )


def _litert(job: Job, path: Path) -> tuple[Artifact, Program, Callable[[Path], object]]:
    from qat_plugin.exporting.litert.file import IntegerFile, float_content

    file = IntegerFile(job)
    path.write_bytes(file.content)
    return file.artifact(), file.writer.program, lambda to: to.write_bytes(float_content(job))


def _float_file(worker: Worker, write_float: Callable[[Path], object], path: Path) -> FloatFile:
    write_float(path)
    return FloatFile(size_of(path) + size_of(data_file(path)), OpenFile(worker, runtime.Runner, path))
