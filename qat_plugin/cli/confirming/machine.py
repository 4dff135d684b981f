"""What a bug report needs to know of the machine."""

import importlib.metadata
import platform
import re

import keras
import tensorflow as tf

from qat_plugin.errors import QATError
from qat_plugin.exporting.tensorrt import building, cuda


def facts() -> dict[str, str]:
    packages = {f"{found.name} {found.version}" for found in importlib.metadata.distributions()}
    nvidia = sorted(name for name in packages if re.match("tensorrt|cuda.bindings|nvidia.cu(dnn|da.runtime)", name))
    names = [tf.config.experimental.get_device_details(gpu).get("device_name", gpu.name) for gpu in gpus()]
    gpu = drivers_gpu()
    driver = gpu if isinstance(gpu, str) else f"CUDA {gpu.cuda}, on {gpu}"
    return {
        "qat-plugin": importlib.metadata.version("qat-plugin"),
        "System": f"Python {platform.python_version()} on {platform.platform()}",
        "TensorFlow": tf.__version__,
        "Keras": keras.__version__,
        "TensorFlow's GPUs": ", ".join(names) or "none",
        "Driver": driver,
        "NVIDIA's packages": ", ".join(nvidia) or "none",
    }


def drivers_gpu() -> cuda.Gpu | str:
    """Or why there is none."""
    try:
        with building.start_worker() as worker:
            return worker.call(cuda.first_gpu)
    except QATError as reason:
        return str(reason)


def gpus() -> list[tf.config.PhysicalDevice]:
    return tf.config.list_physical_devices("GPU")
