"""Why TF-TRT cannot run here."""

import tensorflow as tf

from qat_plugin.errors import QATError

_ALTERNATIVES = (
    'Use format="tensorrt", which needs no TF-TRT; or write format="tftrt_graph" here and run `qat-plugin build` '
    "on a machine with TensorFlow 2.17, TensorRT 8.6 and a GPU."
)


def why_no_segmenter() -> str | None:
    if tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 18):
        return f"TensorFlow dropped it in 2.18, and this is {tf.__version__}"
    if not tf.sysconfig.get_build_info().get("is_tensorrt_build"):
        return f"this build of TensorFlow {tf.__version__} lacks it (the Linux x86-64 package `tensorflow` has it)"
    return None


def why_no_builder() -> list[str]:
    """For a worker only: this loads TensorRT and CUDA."""
    from tensorflow.compiler.tf2tensorrt import _pywrap_py_utils as tensorrt

    reasons = []
    linked = tensorrt.get_linked_tensorrt_version()
    wanted = ".".join(map(str, linked))
    # Asking for the loaded version aborts unless there is one.
    if not tensorrt.is_tensorrt_enabled():
        reasons.append(
            f"the TensorRT {wanted} libraries do not load "
            f"(libnvinfer.so.{wanted}, libnvinfer_plugin.so.{wanted}, and the cuDNN 8 and cuBLAS that they need, must "
            "be on LD_LIBRARY_PATH)"
        )
    elif (loaded := tensorrt.get_loaded_tensorrt_version())[0] != linked[0] or loaded < linked:
        reasons.append(f"it needs TensorRT {wanted}, but found {'.'.join(map(str, loaded))}")
    if not tf.config.list_physical_devices("GPU"):
        reasons.append("TensorFlow sees no GPU")
    return reasons


def refuse(*reasons: str | None) -> None:
    if given := [reason for reason in reasons if reason]:
        raise QATError(f"TF-TRT cannot run here: {', and '.join(given)}. {_ALTERNATIVES}")
