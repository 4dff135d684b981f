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
from qat_plugin.exporting.job import Artifact, FloatFile, Job
from qat_plugin.exporting.open_file import OpenFile
from qat_plugin.exporting.report import SATURATION
from qat_plugin.exporting.staging import data_file, size_of
from qat_plugin.exporting.worker import Worker
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.lowering.halving import can_be_halved

_IN_FLOAT = "OpenVINO runs its kernel in float"
_HALVED = "OpenVINO's 8-bit kernels saturate on this CPU, so the file has each in two halves, at twice the work."
_WHOLE = "On x86 CPUs without VNNI, OpenVINO's 8-bit kernels saturate and compute this file wrongly."
_SEVEN_BITS = "With Scheme(weight_bits=7), a file is right on every CPU at full speed."


def write(job: Job, path: Path) -> Artifact:
    if job.int8_io:
        raise QATError("OpenVINO takes and gives floats, and rounds them itself. Leave out int8_io.")
    with runtime.start_worker().stopped_on_error() as worker:
        is_at_risk = any(can_be_halved(job.program, node) for node in job.program.nodes)
        job = replace(job, halves_kernels=is_at_risk and worker.call(runtime.saturates))
        write_file = _litert if job.target.integer_only else _onnx
        artifact, program, write_float = write_file(job, path)
        run = OpenFile(worker, runtime.Runner, path)
        kernels = worker.call(runtime.Runner.kernels, run.runner)
        in_float = _layers_in_float(kernels, program.integer_kernels())
        if in_float and not job.allow_fallback:
            raise QATError(
                f"OpenVINO has no int8 kernel for {some(in_float)}, as happens with 16-bit activations. Change those "
                "layers, or accept that with allow_fallback=True."
            )
    details = {
        "Kernels in int8": f"{sum(kernel.is_integer for kernel in kernels)} of {len(kernels)}, in {runtime.NAME}",
        "Compile with": str(runtime.PRECISION),
    }
    if is_at_risk:
        details[SATURATION] = f"{_HALVED if job.halves_kernels else _WHOLE} {_SEVEN_BITS}"
    return replace(
        artifact,
        integer_layers=[name for name in artifact.integer_layers if name not in in_float],
        fallbacks=artifact.fallbacks | dict.fromkeys(in_float, _IN_FLOAT),
        run=run,
        runtime=runtime.NAME,
        details=artifact.details | details,
        float_file=functools.partial(_float_file, worker, write_float, path.with_name(f"float-{path.name}")),
    )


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
