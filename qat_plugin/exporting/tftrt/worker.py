"""A second Python process for everything that touches TF-TRT.

TF-TRT aborts the process on several errors, tells its reasons only to the log, and needs global options.
"""

from qat_plugin.exporting import worker

_ENVIRONMENT = {
    "KERAS_BACKEND": "tensorflow",
    "TF_CPP_MIN_LOG_LEVEL": "0",
    # Makes the segmenter name each op that it refuses.
    "TF_CPP_VMODULE": "segment=1",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}


class Worker(worker.Worker):
    def __init__(self, **environment: str) -> None:
        remedy = 'format="tensorrt" builds an engine without TF-TRT.'
        super().__init__("TF-TRT", remedy, "qat_plugin", _ENVIRONMENT | environment)
