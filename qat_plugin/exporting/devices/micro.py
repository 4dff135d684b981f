"""LiteRT Micro: run the file there, and tell what the firmware must provide."""

import functools
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal

from qat_plugin.errors import DeviceError, QATError
from qat_plugin.exporting.devices import arena, c_array, micro_runtime
from qat_plugin.exporting.devices.culprit import first_failing_op
from qat_plugin.exporting.job import Artifact, Job
from qat_plugin.exporting.litert.file import IntegerFile
from qat_plugin.exporting.litert.flatbuffer import Builder
from qat_plugin.exporting.metadata.c_source import constants
from qat_plugin.exporting.open_file import OpenFile
from qat_plugin.exporting.worker import Worker

# The resolver's methods that are not the op's name in title case.
_METHODS = {"BATCH_MATMUL": "BatchMatMul", "CUMSUM": "CumSum", "PADV2": "PadV2"}
_NEEDS = "LiteRT Micro of August 2026 or later. An older one lacks some ops, and gets others wrong"
_REMEDY = "Change that layer, or leave out device for a file that LiteRT runs."


class Arena(NamedTuple):
    # Enough for the reference kernels too, which unpack 4-bit weights into it.
    size: int
    with_cmsis: int

    def __str__(self) -> str:
        text = f"{self.size:,} bytes ({decimal(self.size)}), for the reference kernels and for CMSIS-NN on any Cortex-M"
        return text if self.with_cmsis == self.size else f"{text}. CMSIS-NN alone needs {self.with_cmsis:,}"


def write(job: Job, path: Path) -> Artifact:
    file = IntegerFile(job)
    with micro_runtime.start_worker().stopped_on_error() as worker:
        run, needed = _opened(worker, file)
    names = sorted({op.name for op in file.writer.builder.ops()})
    methods = [f"Add{_METHODS.get(name, name.title().replace('_', ''))}" for name in names]
    details = {
        "Flash": f"{len(file.content):,} bytes",
        "Arena": str(needed),
        "Ops to register": f"MicroMutableOpResolver<{len(methods)}> with {', '.join(methods)}",
        "Needs": _NEEDS,
    }
    if c_array.is_source(path):
        notes = ["A model for LiteRT Micro, written by qat_plugin.", f"It needs {_NEEDS}.", details["Ops to register"]]
        path.write_text(
            c_array.source_of(file.content, path, needed.size, notes, constants(job.metadata, path)), "ascii"
        )
        details["C names"] = "{0}_data, {0}_size and {0}_arena_size".format(c_array.symbol_for(path))
    else:
        path.write_bytes(file.content)
    artifact = file.artifact()
    return replace(
        artifact,
        run=run,
        runtime=micro_runtime.NAME,
        run_qvalues=file.qvalue_reader(functools.partial(worker.call, micro_runtime.output_qvalues), run),
        details=artifact.details | details,
        float_file=None,
        arena_bytes=needed.size,
        flash_bytes=len(file.content),
    )


def _opened(worker: Worker, file: IntegerFile) -> tuple[OpenFile, Arena]:
    try:
        run = OpenFile(worker, micro_runtime.Runner, file.content)
        return run, arena_of(worker, file.content)
    except QATError as error:
        if refusal := _refusal_in(worker.log, file.writer.builder):
            raise DeviceError(f"{refusal} {_REMEDY}") from error
        op = first_failing_op(file, functools.partial(worker.call, micro_runtime.log_allocations))
        raise QATError(f"LiteRT Micro fails on the {op.name} of {op.layer!r}. {_REMEDY} {error}") from error


def arena_of(worker: Worker, content: bytes) -> Arena:
    worker.call(micro_runtime.log_allocations, content)
    head, tail = (int(re.findall(rf"Arena allocation {end} (\d+) bytes", worker.log)[0]) for end in ("head", "tail"))
    with_cmsis = arena.bytes_with_cmsis(content, tail)
    size = max(with_cmsis, arena.padded(head + tail))
    # A later release of the interpreter may need more while it loads.
    while not _loads(worker, content, size):
        size = arena.padded(size + size // 8)
    return Arena(size, with_cmsis)


def _loads(worker: Worker, content: bytes, size: int) -> bool:
    try:
        worker.call(micro_runtime.load, content, size)
    except QATError:
        return False
    return True


def _refusal_in(log: str, builder: Builder) -> str:
    if missing := re.search(r"Didn't find op for builtin opcode '(\w+)'", log):
        layer = next(op.layer for op in builder.ops() if op.name == missing[1])
        return f"LiteRT Micro has no {missing[1]}, which {layer!r} needs."
    if failed := re.search(r"(?:(.*)\n)?Node (\w+) \(number (\d+)f?\) failed", log):
        cause, name, number = failed.groups()
        layer = next(op.layer for op in builder.ops() if (op.name, op.number) == (name, int(number)))
        reason = (cause or "it gives no reason").strip(" .\r")
        return f"LiteRT Micro cannot run the {name} of {layer!r}: {reason}."
    return ""
