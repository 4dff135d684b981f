"""The sizes that a file has on its free axes until it is resized. A GPU opens a file only if it runs at those."""

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import Job
from qat_plugin.exporting.litert import runtime
from qat_plugin.exporting.litert.weights_only import WeightsOnlyWriter
from qat_plugin.exporting.litert.writing import Writer
from qat_plugin.exporting.worker import Worker

# Small ones first, but for those that few image models take.
_TRIED = 32, 64, 16, 128, 8, 256, 4, 512, 1024, 1


def choose_sizes(worker: Worker, job: Job, writer: Writer | WeightsOnlyWriter) -> None:
    """A free axis gets the usual size of its range, or else the first size that the model takes."""
    builder = writer.builder
    is_given = all(spec.has_ranges for spec in job.inputs)
    for size in _TRIED:
        for spec, x in zip(job.inputs, writer.inputs.values(), strict=True):
            batch, *sizes = spec.shape
            shape = spec.sized(batch or 1, 1) if spec.has_ranges else (batch or 1, *(own or size for own in sizes))
            builder.graph.tensors[x.index].shape = list(shape)
        if is_given or _runs(worker, builder.finish(writer.inputs, writer.outputs)):
            return
    raise QATError(
        f"The file runs with none of the sizes {sorted(_TRIED)} on its free axes. Pass input_shape, with a size or "
        "a range such as (96, 96, 480) for each. The file starts at a range's second size."
    )


def _runs(worker: Worker, content: bytes) -> bool:
    try:
        worker.call(runtime.run_on_zeros, content)
    except QATError:
        return False
    return True
