"""LiteRT Micro: run the file there, and tell what the firmware must provide."""

import functools
import re
from dataclasses import replace
from pathlib import Path

from rich.filesize import decimal

from qat_plugin.errors import QATError
from qat_plugin.exporting.devices import c_array, micro_runtime
from qat_plugin.exporting.job import Artifact, Job
from qat_plugin.exporting.litert.file import IntegerFile
from qat_plugin.exporting.litert.flatbuffer import Builder
from qat_plugin.exporting.metadata.c_source import constants
from qat_plugin.exporting.open_file import OpenFile
from qat_plugin.exporting.worker import Worker

# The resolver's methods that are not the op's name in title case.
_METHODS = {"BATCH_MATMUL": "BatchMatMul", "CUMSUM": "CumSum", "PADV2": "PadV2"}


def write(job: Job, path: Path) -> Artifact:
    file = IntegerFile(job)
    with micro_runtime.start_worker().stopped_on_error() as worker:
        run, arena = opened(worker, file.content, file.writer.builder)
    names = sorted({op.name for op in file.writer.builder.ops()})
    methods = [f"Add{_METHODS.get(name, name.title().replace('_', ''))}" for name in names]
    details = {
        "Flash": f"{len(file.content):,} bytes",
        "Arena": f"{arena:,} bytes ({decimal(arena)}), with the reference kernels on a 64-bit host",
        "Ops to register": f"MicroMutableOpResolver<{len(methods)}> with {', '.join(methods)}",
    }
    if c_array.is_source(path):
        notes = ["A model for LiteRT Micro, written by qat_plugin.", details["Ops to register"]]
        path.write_text(c_array.source_of(file.content, path, arena, notes) + constants(job.metadata, path), "ascii")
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
    )


def opened(worker: Worker, content: bytes, builder: Builder | None = None) -> tuple[OpenFile, int]:
    """The file, and the bytes of its arena."""
    try:
        run = OpenFile(worker, micro_runtime.Runner, content)
        worker.call(micro_runtime.Runner.log_allocations, run.runner)
    except QATError as error:
        if builder is None or not (culprit := _failure_in(worker.log, builder)):
            raise
        raise QATError(f"{culprit} Change that layer, or leave out device for a file that LiteRT runs.") from error
    return run, int(re.findall(r"Arena allocation total (\d+) bytes", worker.log)[0])


def _failure_in(log: str, builder: Builder) -> str:
    if missing := re.search(r"Didn't find op for builtin opcode '(\w+)'", log):
        layer = next(op.layer for op in builder.ops() if op.name == missing[1])
        return f"LiteRT Micro has no {missing[1]}, which {layer!r} needs."
    if failed := re.search(r"(?:(.*)\n)?Node (\w+) \(number (\d+)f?\) failed", log):
        cause, name, number = failed.groups()
        layer = next(op.layer for op in builder.ops() if (op.name, op.number) == (name, int(number)))
        return f"LiteRT Micro cannot run the {name} of {layer!r}: {(cause or 'it gives no reason').strip(' .')}."
    return ""
