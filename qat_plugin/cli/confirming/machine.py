"""What a bug report needs to know of the machine."""

import importlib.metadata
import platform

import keras
import tensorflow as tf

from qat_plugin.errors import QATError
from qat_plugin.exporting.tensorrt import building, cuda


def facts() -> dict[str, str]:
    packages = {f"{found.name} {found.version}" for found in importlib.metadata.distributions()}
    nvidia = sorted(
        name for name in packages if name.lower().startswith(("tensorrt", "cuda-bindings", "cuda_bindings"))
    )
    names = [tf.config.experimental.get_device_details(gpu).get("device_name", gpu.name) for gpu in gpus()]
    try:
        with building.start_worker() as worker:
            gpu = worker.call(cuda.first_gpu)
        driver = f"CUDA {gpu.cuda}, on {gpu}"
    except QATError as reason:
        driver = str(reason)
    return {
        "qat-plugin": importlib.metadata.version("qat-plugin"),
        "System": f"Python {platform.python_version()} on {platform.platform()}",
        "TensorFlow": f"{tf.__version__} for CUDA {tf.sysconfig.get_build_info().get('cuda_version', '(none)')}",
        "Keras": keras.__version__,
        "TensorFlow's GPUs": ", ".join(names) or "none",
        "Driver": driver,
        "NVIDIA's packages": ", ".join(nvidia) or "none",
    }


def gpus() -> list[tf.config.PhysicalDevice]:
    return tf.config.list_physical_devices("GPU")
