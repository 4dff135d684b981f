"""Arm's Ethos-U: write the file that Vela compiles, and report what it makes of it."""

import functools
from dataclasses import replace
from pathlib import Path

from qat_plugin.errors import QATError, some
from qat_plugin.exporting.devices import vela
from qat_plugin.exporting.devices.culprit import first_failing_op
from qat_plugin.exporting.job import Artifact, Job
from qat_plugin.exporting.litert.file import IntegerFile
from qat_plugin.exporting.report import ON_THE_CPU
from qat_plugin.exporting.worker import Worker


def write(job: Job, path: Path) -> Artifact:
    assert job.device is not None
    with vela.start_worker() as worker:
        file = IntegerFile(job)
        compiled = _compiled(worker, file, job.device.name)
    path.write_bytes(file.content)
    artifact = file.artifact()
    count = compiled.npu_ops + compiled.cpu_ops
    details = {
        "Compiled by": f"{vela.NAME}, for {compiled.system}. Compile the file for your own board's memory",
        "Ops on the NPU": f"{compiled.npu_ops / count:.1%} ({compiled.npu_ops} of {count})",
        "Cycles": f"{compiled.cycles:,} ({compiled.milliseconds:.3g} ms), by Vela's estimate for the NPU's ops",
        "SRAM": f"{compiled.sram_bytes:,} bytes",
        **({"DRAM": f"{compiled.dram_bytes:,} bytes"} if compiled.dram_bytes else {}),
        "Flash": f"{compiled.flash_bytes:,} bytes",
    }
    left: dict[str, str] = {}
    for op in file.writer.builder.ops():
        if (reason := compiled.on_the_cpu.get(op.result)) is not None:
            because = f": {reason.strip()}" if reason else ""
            left.setdefault(op.layer, f"{op.layer!r} ({op.name}{because})")
    if left:
        details[ON_THE_CPU] = f"{job.device.name} leaves to the CPU: {some(list(left.values()))}."
    not_checked = ["The NPU's own outputs, as Vela runs nothing. The file was run in LiteRT."]
    return replace(
        artifact,
        details=artifact.details | details,
        not_checked=not_checked,
        float_file=None,
        flash_bytes=compiled.flash_bytes,
    )


def _compiled(worker: Worker, file: IntegerFile, accelerator: str) -> vela.Compiled:
    compile_file = functools.partial(vela.compile_for, worker, accelerator=accelerator)
    try:
        return compile_file(file.content)
    except QATError as error:
        op = first_failing_op(file, compile_file)
        raise QATError(f"Vela fails on the {op.name} of {op.layer!r}. Change that layer. {error}") from error
