"""What each device wants of a file."""

import enum
from dataclasses import dataclass

from qat_plugin.errors import QATError


class Fault(enum.Enum):
    """What CMSIS-NN, the kernels of a Cortex-M, refuses or gets wrong. The writer has a way round each."""

    # A dense layer with packed weights or 16-bit values. It becomes a 1x1 convolution.
    DENSE = enum.auto()
    # A convolution along an image of one row, on Helium. It runs down a column.
    ROW = enum.auto()
    # A grouped convolution with packed weights or 16-bit values. Each group gets a convolution.
    GROUPS = enum.auto()
    # A transposed convolution. It becomes an ordinary one.
    TRANSPOSED = enum.auto()
    # Five axes, and the other shapes that `litert/cmsis.py` has a rule for.
    SHAPES = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Device:
    name: str
    # Its `write` takes the place of the format's.
    module: str
    extra: str
    package: str
    # The usual one comes first.
    formats: tuple[str, ...] = ("litert",)
    target: str = "litert"
    # It plans all memory ahead and may have no float unit, so it wants one example at a time, and int8 at the ends.
    is_embedded: bool = False
    takes_packed_qvalues: bool = False
    # On x86 CPUs without VNNI, its kernels overflow on weights of 8 bits.
    may_overflow: bool = False
    # LiteRT's pointwise ops that the device lacks.
    lacks: tuple[str, ...] = ()
    # How far a builtin pointwise op's integer values may be off before a lookup table replaces it.
    function_error: float = 0.5
    faults: tuple[Fault, ...] = ()


_ETHOS = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}
_DEVICES = [
    Device(
        name="micro",
        module="micro",
        extra="micro",
        package="tflite_micro",
        is_embedded=True,
        takes_packed_qvalues=True,
        lacks=("EXP", "GELU", "LOG"),
        faults=tuple(Fault),
    ),
    *(
        # A lookup table would run on the CPU, so a builtin op is allowed a larger error.
        Device(
            name=f"ethos-{kind}-{size}",
            module="ethos",
            extra="ethos",
            package="ethosu",
            is_embedded=True,
            function_error=1.0,
        )
        for kind, sizes in _ETHOS.items()
        for size in sizes
    ),
    Device(name="npu", module="npu", extra="litert", package="ai_edge_litert", takes_packed_qvalues=True),
    Device(
        name="openvino",
        module="openvino",
        extra="openvino",
        package="openvino",
        formats=("onnx", "litert"),
        target="onnxruntime",
        may_overflow=True,
    ),
]
DEVICES = {device.name: device for device in _DEVICES}


def has_fault(device: Device | None, fault: Fault) -> bool:
    return device is not None and fault in device.faults


def device_named(name: str) -> Device:
    if not isinstance(name, str) or name not in DEVICES:
        raise QATError(f"Unknown device {name!r}. Choose from {', '.join(DEVICES)}.")
    return DEVICES[name]
