"""Compile a `.tflite` file with Arm's Vela, which is for a worker only: it dies of signals on some files."""

import csv
import re
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema

from qat_plugin.exporting.worker import Worker

NAME = f"Vela {version('ethos-u-vela')}"
_KIB = 1024


@dataclass(frozen=True)
class Compiled:
    npu_ops: int
    cpu_ops: int
    cycles: int
    milliseconds: float
    sram_bytes: int
    # Of the weights and the commands, wherever the system keeps those.
    flash_bytes: int
    # Feature maps that do not fit the SRAM, in a system that has DRAM.
    dram_bytes: int
    system: str
    # By the name of its result, why an op is left on the CPU.
    on_the_cpu: dict[str, str]


def start_worker() -> Worker:
    return Worker(NAME, "It cannot compile the file.", __name__)


def compile_for(worker: Worker, content: bytes, accelerator: str) -> Compiled:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.tflite").write_bytes(content)
        worker.call(
            _run, str(Path(folder, "model.tflite")), "--accelerator-config", accelerator, "--output-dir", folder
        )
        summary_file = next(Path(folder).glob("*_summary_*.csv"))
        (summary,) = csv.DictReader(summary_file.read_text().splitlines())
        model = schema.ModelT.InitFromPackedBuf(Path(folder, "model_vela.tflite").read_bytes())
    counts = dict(re.findall(r"^(CPU|NPU) operators = (\d+)", worker.log, re.MULTILINE))
    reasons = dict(re.findall(r"operator: \w+, ofm: '(.*)'\nReason: (.*)", worker.log))
    results = [
        graph.tensors[op.outputs[0]].name.decode()
        for graph in model.subgraphs
        for op in graph.operators or []
        if not model.operatorCodes[op.opcodeIndex].customCode
    ]
    sram, dram = (round(float(summary[f"{kind}_memory_used"]) * _KIB) for kind in ("sram", "dram"))
    stored = sum(len(buffer.data) for buffer in model.buffers if buffer.data is not None)
    return Compiled(
        npu_ops=int(counts["NPU"]),
        cpu_ops=int(counts["CPU"]),
        cycles=round(float(summary["cycles_total"])),
        milliseconds=1000 * float(summary["inference_time"]),
        sram_bytes=sram,
        flash_bytes=round(float(summary["off_chip_flash_memory_used"]) * _KIB) or stored,
        dram_bytes=dram,
        system=f"{summary['system_config']} and {summary['memory_mode']}",
        on_the_cpu={name: reasons.get(name, "") for name in results},
    )


def _run(*arguments: str) -> None:
    from ethosu.vela.vela import main

    if status := main([*arguments, "--verbose-cycle-estimate"]):
        raise RuntimeError(f"status {status}.")
