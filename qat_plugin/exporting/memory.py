"""glibc keeps freed arrays of up to 32 MB for later, which adds up to several copies of a model's weights."""

import ctypes
import platform

# For a worker's environment. Larger arrays are then handed back as they are freed.
WITHOUT_HOARDING = {"MALLOC_MMAP_THRESHOLD_": str(2**22), "MALLOC_TRIM_THRESHOLD_": str(2**23)}


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
