"""The `tensorrt` format: an engine from NVIDIA's builder, `tensorrt` or `tensorrt_rtx` alike."""

from pathlib import Path

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import Artifact, Job
from qat_plugin.exporting.onnx import file as onnx_file
from qat_plugin.exporting.onnx.large import source_of
from qat_plugin.exporting.tensorrt import building


def check_builder() -> None:
    with building.start_worker() as worker:
        building.check_builder(worker)


def write(job: Job, path: Path) -> Artifact:
    job.require_fixed_sizes(takes_ranges=True)
    with building.start_worker().stopped_on_error() as worker:
        if sizes := onnx_file.int4_block_sizes(job):
            building.require_block_sizes(worker, sizes)
        written, artifact = onnx_file.build(job, path.with_name(f"{path.name}.onnx"))
        ranges = {spec.name: spec.ranges for spec in job.inputs}
        builder = building.Builder(worker, source_of(written.model, written.path), job.batch_sizes, ranges)
        engine = builder.build(job.allow_fallback)
        # An op has its layer's name.
        seen = {*engine.integer_ops, *engine.float_ops, *engine.untold_ops}
        lost = {name: "TensorRT does not read it as quantized" for name in artifact.integer_layers if name not in seen}
        if lost and not job.allow_fallback:
            raise QATError(f"These layers would run in float: {lost}. allow_fallback=True accepts that.")
        path.write_bytes(engine.content)
    artifact.fallbacks = engine.float_ops | lost
    artifact.integer_layers = [name for name in artifact.integer_layers if name not in artifact.fallbacks]
    artifact.details = engine.details
    artifact.not_checked += engine.not_checked
    if engine.run is None:
        worker.stop()
        artifact.runtime = f"the engine's ONNX source in {artifact.runtime}"
    else:
        artifact.run = engine.run
        artifact.time = engine.milliseconds
        artifact.runtime = "the engine on the GPU"
        artifact.batch_sizes = builder.signature.batch_sizes
    return artifact
