"""The CUDA driver: the GPU that it sees, and the remedy for what goes wrong with it."""

import re
from dataclasses import dataclass
from typing import Any

from qat_plugin.errors import QATError, require
from qat_plugin.platforms import why_not_here

_NO_MEMORY = re.compile(r"out.?of.?memory|insufficient (device )?memory|memory is insufficient", re.IGNORECASE)
_OLD_DRIVER = re.compile(r"driver version is insufficient|INSUFFICIENT_DRIVER|[Ee]rror:? 35\b")
_MEMORY_REMEDY = (
    "The GPU is short of memory. Lower the largest batch size, or stop what else uses it. TensorFlow, where it runs, "
    "reserves nearly all of it unless Python is started with TF_FORCE_GPU_ALLOW_GROWTH=true."
)
_DRIVER_REMEDY = "Install NVIDIA's driver until nvidia-smi works, and start a container with --gpus all."


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    # The newest CUDA that its driver can run.
    cuda: str

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability[0]}.{self.capability[1]})"


class NoGpu(QATError):
    """The message completes the sentence "There is no GPU:"."""


def driver() -> Any:
    return require("cuda.bindings.driver", extra="tensorrt-rtx", purpose="Building a TensorRT engine")


def checked(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise QATError(f"The CUDA driver failed with {result[0]!r}.")
    return result[-1]


def first_gpu() -> Gpu:
    cuda = driver()
    try:
        (status,) = cuda.cuInit(0)
    except RuntimeError as error:
        raise NoGpu(f"no NVIDIA driver is installed. {_DRIVER_REMEDY}") from error
    if status == cuda.CUresult.CUDA_ERROR_NO_DEVICE:
        raise NoGpu("the driver sees none. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    if int(status):
        raise NoGpu(f"the driver does not start ({status!r}). After an upgrade, reboot. {_DRIVER_REMEDY}")
    device = checked(cuda.cuDeviceGet(0))
    names = cuda.CUdevice_attribute
    major = checked(cuda.cuDeviceGetAttribute(names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
    minor = checked(cuda.cuDeviceGetAttribute(names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
    name = checked(cuda.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
    version = checked(cuda.cuDriverGetVersion())
    return Gpu(name, (major, minor), f"{version // 1000}.{version % 1000 // 10}")


def remedy_for(complaints: str, gpu: Gpu | None, extra: str) -> str:
    """What to do about these messages of TensorRT's or the driver's, if that is known. `extra` is the builder's."""
    if _NO_MEMORY.search(complaints):
        return _MEMORY_REMEDY
    if not _OLD_DRIVER.search(complaints):
        return ""
    if gpu is None:
        return _DRIVER_REMEDY
    upgrade = f"This TensorRT is built for a newer CUDA than the driver's {gpu.cuda}. Upgrade the driver"
    if why_not_here(f"{extra}-cu12"):
        return f"{upgrade}."
    return (
        f"{upgrade}, or uninstall the tensorrt packages whose names have cu13 and install the extra "
        f"qat-plugin[{extra}-cu12]."
    )
