"""A frozen convolution or dense layer as an integer runtime stores it."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from qat_plugin.layers.wrapper import KernelWrapper
from qat_plugin.numerics.bias import bias_codes


@dataclass(frozen=True)
class IntegerKernel:
    # In Keras's layout.
    codes: np.ndarray
    # These have one entry per output channel.
    steps: np.ndarray
    bias: np.ndarray
    bias_steps: np.ndarray

    @classmethod
    def of(cls, wrapper: KernelWrapper, input_step: float) -> "IntegerKernel":
        codes, steps = wrapper.codes_and_steps()
        channels = int(np.prod([codes.shape[axis] for axis in wrapper.channel_axes]))
        steps = np.broadcast_to(steps.ravel(), channels)
        bias = ops.convert_to_numpy(wrapper.layer.bias) if wrapper.layer.use_bias else np.zeros(channels)
        return cls(codes, steps, *bias_codes(bias, steps, input_step))


def packing_note(is_packed: dict[str, bool]) -> dict[str, str]:
    """A line of the report, on the layers of at most 4 bits."""
    note = f"{sum(is_packed.values())} of {len(is_packed)} kernels are stored two codes a byte"
    if loose := [name for name, done in is_packed.items() if not done]:
        note += f", and the others, such as {loose[0]}, as int8"
    return {"4-bit weights": note} if is_packed else {}


def packed(codes: np.ndarray) -> bytes:
    """Two 4-bit codes a byte, the first in the low half, as both LiteRT and ONNX have them."""
    halves = np.append(codes.ravel(), np.zeros(codes.size % 2, np.int8)).view(np.uint8) & 0x0F
    return (halves[0::2] | halves[1::2] << 4).tobytes()
