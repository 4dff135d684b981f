"""Whether MediaPipe's `ImageClassifier` takes a `.tflite` file."""

import math

from qat_plugin.exporting.job import Job
from qat_plugin.ir.ops import Recurrent

_INTO_THE_MODEL = 'Make the preprocessing part of the model, and export with the preprocessing "raw"'


def verdict(job: Job) -> dict[str, str]:
    """A line of the export's result, for an image classifier."""
    takes_images = len(job.inputs) == 1 and len(job.inputs[0].shape) == 4
    gives_vectors = all(math.prod(size or 2 for size in x.shape[1:-1]) == 1 for x in job.program.outputs)
    if not (takes_images and gives_vectors):
        return {}
    reason = _obstacle(job)
    return {"MediaPipe": f"ImageClassifier cannot run it, as it {reason}" if reason else "ImageClassifier takes it"}


def _obstacle(job: Job) -> str:
    (image,) = job.inputs
    batch, *sizes, channels = image.shape
    scaling = job.metadata.scaling
    if channels not in (3, 4):
        return "needs color images, with their channels last"
    if job.int8_io or image.dtype not in ("float32", "uint8"):
        return "takes only float32 and uint8" + (". Leave out int8_io" if job.int8_io else "")
    if not all(value.is_float for value in job.program.outputs):
        return "takes every output for scores"
    if batch not in (None, 1):
        return "runs one image at a time. Leave out batch_size"
    if None in sizes:
        return "needs a size to resize photos to. Pass input_shape"
    if any(isinstance(node.op, Recurrent) for node in job.program.nodes):
        return "takes no loops"
    if scaling is None:
        return "" if image.dtype == "uint8" else "needs to know the preprocessing. Pass that too"
    if scaling.to_bgr:
        return f"feeds only RGB. {_INTO_THE_MODEL}"
    if len({*scaling.mean}) > 1 or len({*scaling.std}) > 1 or min(scaling.std) < 0:
        return f"has one mean and one positive deviation for all channels. {_INTO_THE_MODEL}"
    return ""
