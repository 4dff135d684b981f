"""Run a `.tflite` file in LiteRT Micro, which is for a worker only: a failed assertion in a kernel aborts."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qat_plugin.exporting.litert.runtime import decoded, encoded
from qat_plugin.exporting.worker import Worker

NAME = f"LiteRT Micro {version('tflite-micro')}"
_SPARE_BYTES = 2**20
_MOST_BYTES = 2**31 - 1


def start_worker() -> Worker:
    return Worker(NAME, "It cannot run the file.", __name__)


def _interpreter(content: bytes, arena_bytes: int) -> Any:
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    return Interpreter.from_bytes(content, arena_size=arena_bytes)


def load(content: bytes, arena_bytes: int) -> None:
    _interpreter(content, arena_bytes)


class Runner:
    def __init__(self, content: bytes) -> None:
        graphs = schema.ModelT.InitFromPackedBuf(content).subgraphs
        # Room for every tensor at once, and for a kernel's sums in int64. Pages that are not used cost nothing.
        sizes = [int(np.prod(tensor.shape)) for graph in graphs for tensor in graph.tensors]
        room = sum(8 * size + 256 for size in sizes) + _SPARE_BYTES
        self._interpreter = _interpreter(content, min(room, _MOST_BYTES))
        self._inputs = [_details(self._interpreter.get_input_details(i)) for i in range(len(graphs[0].inputs))]
        self._outputs = [_details(self._interpreter.get_output_details(i)) for i in range(len(graphs[0].outputs))]

    def run_raw(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for index, (array, details) in enumerate(zip(inputs, self._inputs, strict=True)):
            self._interpreter.set_input(np.ascontiguousarray(encoded(array, details)), index)
        self._interpreter.invoke()
        return [self._interpreter.get_output(index).copy() for index in range(len(self._outputs))]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(map(decoded, self.run_raw(inputs), self._outputs))

    def log_allocations(self) -> None:
        """Runs the file once, as some kernels refuse their types only then."""
        self.run_raw([np.zeros(details["shape"], np.float32) for details in self._inputs])
        self._interpreter.print_allocations()


def log_allocations(content: bytes) -> None:
    Runner(content).log_allocations()


def output_qvalues(content: bytes, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    return Runner(content).run_raw(inputs)


def _details(details: dict[str, Any]) -> dict[str, Any]:
    """In the form that LiteRT's interpreter gives."""
    scales, zero_points = (details["quantization_parameters"][key] for key in ("scales", "zero_points"))
    return details | {"quantization": (float(scales[0]), int(zero_points[0])) if len(scales) else (0.0, 0)}
