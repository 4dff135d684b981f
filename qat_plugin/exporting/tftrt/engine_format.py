"""The `tftrt` format: a SavedModel whose whole computation is one static INT8 TensorRT engine."""

import tempfile
from pathlib import Path

from qat_plugin.exporting.job import Artifact, Job
from qat_plugin.exporting.tftrt import graph_format
from qat_plugin.exporting.tftrt.building import Builder, able_worker


def check_builder() -> None:
    with able_worker():
        pass


def write(job: Job, path: Path) -> Artifact:
    builder = Builder(job.allow_fallback)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        graph_format.write(job, Path(folder))
        return builder.build(Path(folder), path, job.batch_sizes)
