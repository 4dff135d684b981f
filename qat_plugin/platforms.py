"""Where an extra installs nothing. These are the markers of setup.cfg, in words."""

import platform
import sys


def why_not_here(extra: str) -> str | None:
    """A sentence that says where the extra's own package is to be had, if it is not to be had here."""
    system, python = sys.platform, sys.version_info[:2]
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    has_cuda = system != "darwin"
    with_cuda = has_cuda, "Linux and Windows"
    with_cuda_12 = has_cuda and is_x86, "Linux and Windows on x86-64"
    is_here, where = {
        "micro": (system == "linux" and is_x86, "Linux on x86-64"),
        "ethos": (python <= (3, 13), "Python 3.13 and older"),
        "openvino": (python >= (3, 11), "Python 3.11 and later"),
        "genai": (python >= (3, 11), "Python 3.11 and later"),
        "stablehlo": (system == "linux" or python >= (3, 11), "Linux, or Python 3.11 and later"),
        "tensorrt": with_cuda,
        "tensorrt-cu12": with_cuda_12,
        "tensorrt-rtx": with_cuda,
        "tensorrt-rtx-cu12": with_cuda_12,
    }.get(extra, (True, ""))
    if is_here:
        return None
    return f"The extra qat-plugin[{extra}] cannot be installed here, as it has wheels only for {where}."
