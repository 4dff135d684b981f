"""Run an ONNX model in ONNX Runtime, which is for a worker only: it aborts on some graphs."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from qat_plugin.exporting.worker import Worker

REFERENCE = "ONNX's reference evaluator"
NAME = f"ONNX Runtime {onnxruntime.__version__}"
_IS_OLD = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 23)
UPGRADE_IF_OLD = " Or upgrade onnxruntime to 1.23 or later." if _IS_OLD else ""
_REMEDY = (
    "It cannot run the converted model. Keep the layer that it names, or else the unusual ones, in float with "
    'Rule(name, skip=True), or use format="saved_model".'
)


def start_worker() -> Worker:
    return Worker(NAME, _REMEDY, __name__, {"ORT_DISABLE_TELEMETRY": "1"})


@functools.cache
def saturates() -> bool:
    """Whether this CPU's default kernels overflow on the largest products."""
    import onnx.parser

    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 13]> '
        "probe (uint8[4, 64] a, int8[64, 16] b) => (int32[4, 16] c) {c = MatMulInteger(a, b)}"
    )
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    (sums,) = session.run(None, {"a": np.full((4, 64), 255, np.uint8), "b": np.full((64, 16), 127, np.int8)})
    return bool((sums != 64 * 255 * 127).any())


@functools.cache
def truncates_float16() -> bool:
    """Whether QuantizeLinear cuts off a float16 value's fraction where it should round, as it does before 1.30."""
    import onnx.parser

    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 19]> '
        "probe (float16[1] x, float16 scale, int8 zero) => (int8[1] y) {y = QuantizeLinear(x, scale, zero)}"
    )
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    feed = {"x": np.array([0.75], np.float16), "scale": np.ones((), np.float16), "zero": np.zeros((), np.int8)}
    (qvalue,) = session.run(None, feed)
    return bool(qvalue[0] != 1)


class Runner:
    """Unless `optimized`, the file's own arithmetic is done in float. Otherwise, as by default, but on one thread."""

    def __init__(
        self, content: bytes | str, dtypes: Mapping[str, str], optimized: bool, save_to: Path | None = None
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        if optimized:
            options.intra_op_num_threads = 1
        else:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if save_to:
            options.optimized_model_filepath = str(save_to)
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        self._dtypes = dtypes

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(self._dtypes.items(), inputs, strict=True)
        return self._session.run(None, {name: x.astype(dtype, copy=False) for (name, dtype), x in pairs})


class ReferenceRunner:
    """In NumPy, and slow."""

    def __init__(self, content: bytes | str, dtypes: Mapping[str, str]) -> None:
        from onnx.reference import ReferenceEvaluator

        self._session, self._dtypes = ReferenceEvaluator(content), dtypes

    run = Runner.run


def save_optimized(content: bytes | str, path: Path) -> None:
    Runner(content, {}, optimized=True, save_to=path)
