"""Run a `.tflite` file in LiteRT's interpreter."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType


class Runner:
    """On one thread, and with the XNNPACK delegate, as the interpreter comes, unless `delegate` is off."""

    def __init__(self, content: bytes, *, delegate: bool = True) -> None:
        kernels = OpResolverType.AUTO if delegate else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self.interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
        self.inputs, self.outputs = self.interpreter.get_input_details(), self.interpreter.get_output_details()
        self._shapes: list[tuple[int, ...]] = []

    def allocate(self, shapes: list[tuple[int, ...]]) -> None:
        if shapes != self._shapes:
            for details, shape in zip(self.inputs, shapes, strict=True):
                self.interpreter.resize_tensor_input(details["index"], shape)
            self.interpreter.allocate_tensors()
            self._shapes = shapes

    def run_raw(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        self.allocate([array.shape for array in inputs])
        for details, array in zip(self.inputs, inputs, strict=True):
            self.interpreter.set_tensor(details["index"], array)
        self.interpreter.invoke()
        return [self.interpreter.get_tensor(details["index"]) for details in self.outputs]

    def encode(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [_encode(array, details) for array, details in zip(inputs, self.inputs, strict=True)]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """From and to float32, whatever the file takes."""
        return list(map(_decode, self.run_raw(self.encode(inputs)), self.outputs))


def _encode(values: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    step, zero_point = details["quantization"]
    return (np.clip(np.round(values / step) + zero_point, -128, 127) if step else values).astype(details["dtype"])


def _decode(codes: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    step, zero_point = details["quantization"]
    return (codes.astype(np.float32) - zero_point) * np.float32(step) if step else codes
