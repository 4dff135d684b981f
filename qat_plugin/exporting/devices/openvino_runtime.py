"""Run a file on OpenVINO's CPU plugin, in a worker."""

import functools
import importlib
import math
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qat_plugin.exporting.worker import Worker

NAME = f"OpenVINO {version('openvino')}"
_FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32"}
_KERNELS = "Convolution", "Deconvolution", "FullyConnected", "MatMul"


class Kernel(NamedTuple):
    # The names of the nodes that were fused into it. Those of a .tflite file are OpenVINO's own.
    sources: str
    weight_count: int
    is_integer: bool


def start_worker() -> Worker:
    return Worker(NAME, "It cannot run the file. Keep the layer that it names in float, or leave out device.", __name__)


def _openvino() -> Any:
    # Without this package, OpenVINO sends no usage data.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return importlib.import_module("openvino")


@functools.cache
def saturates() -> bool:
    """Whether a convolution of the largest integer values comes out too small on this CPU."""
    openvino = _openvino()
    shape = [1, 16, 1, 1]
    opset = openvino.opset13
    zero = np.float32(0)
    most = np.float32(255)
    x = opset.parameter(shape, np.float32)
    integers = opset.constant(np.full(shape, 127, np.int8))
    kernel = opset.multiply(opset.convert(integers, "f32"), np.float32(1 / 127))
    rounded = opset.fake_quantize(x, zero, most, zero, most, 256)
    y = opset.convolution(rounded, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
    compiled = openvino.Core().compile_model(openvino.Model(y, [x]), "CPU", _FLOAT32)
    result = compiled(np.full(shape, most))[0]
    return bool(result.item() < 0.9 * most * np.prod(shape))


class Runner:
    """As by default, but on one thread."""

    def __init__(self, path: Path) -> None:
        # No CPU without VNNI has bfloat16. OpenVINO overlooks that if ONEDNN_MAX_CPU_ISA is what takes them away.
        precision = _FLOAT32 if saturates() else {}
        self._model = _openvino().Core().compile_model(path, "CPU", {**precision, "INFERENCE_NUM_THREADS": 1})
        self._request = self._model.create_infer_request()

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        ports = zip(inputs, self._model.inputs, strict=True)
        self._request.infer([x.astype(port.get_element_type().to_dtype(), copy=False) for x, port in ports])
        return [tensor.data.copy() for tensor in self._request.output_tensors]

    def kernels(self) -> list[Kernel]:
        def runtime_info(node: Any, key: str) -> str:
            return node.get_rt_info()[key].astype(str)

        def reads_bytes(node: Any) -> bool:
            """Its runtimePrecision also says i8 where only the weights are."""
            return node.get_input_element_type(0).get_type_name() in ("i8", "u8")

        def weight_count(node: Any) -> int:
            shape = node.get_input_partial_shape(1)
            return math.prod(shape.to_shape()) if shape.is_static else 0

        return [
            Kernel(runtime_info(node, "originalLayersNames"), weight_count(node), reads_bytes(node))
            for node in self._model.get_runtime_model().get_ordered_ops()
            if runtime_info(node, "layerType") in _KERNELS
        ]
