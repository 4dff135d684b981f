"""Any other accelerator that computes only in integers. It has no tool here, so LiteRT's CPU kernels judge its file."""

from pathlib import Path

from qat_plugin.exporting.job import Artifact, Job
from qat_plugin.exporting.litert import file


def write(job: Job, path: Path) -> Artifact:
    artifact = file.write(job, path)
    artifact.not_checked.append("Which ops the NPU takes, and its own outputs. The file was run in LiteRT.")
    return artifact
