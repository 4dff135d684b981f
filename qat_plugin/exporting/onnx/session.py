"""Run an ONNX model in ONNX Runtime."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import Artifact, Job

# Without it, the integer kernels for x86 CPUs without VNNI saturate.
PRECISE_KERNELS = ("session.x64quantprecision", "1")


def open_session(model: onnx.ModelProto, *, optimized: bool, save_to: Path | None = None) -> Any:
    """Unless `optimized`, the file's own arithmetic is done in float. Otherwise, in integer kernels on one thread."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if optimized:
        options.add_session_config_entry(*PRECISE_KERNELS)
        options.intra_op_num_threads = 1
    else:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if save_to:
        options.optimized_model_filepath = str(save_to)
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:
        raise QATError(f"ONNX Runtime cannot load the converted model: {error}") from error


class Session:
    def __init__(self, job: Job, model: onnx.ModelProto, *, optimized: bool) -> None:
        self._job, self._model, self._optimized = job, model, optimized
        self._session = open_session(model, optimized=optimized)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        specs = self._job.inputs
        return self._session.run(
            None, {s.name: x.astype(s.dtype, copy=False) for s, x in zip(specs, inputs, strict=True)}
        )

    def artifact(self, integer_layers: list[str], codes: dict[str, str]) -> Artifact:
        """`codes` names the tensor that holds each quantizer's codes."""

        @functools.cache
        def probe() -> Session:
            opened = onnx.ModelProto()
            opened.CopyFrom(self._model)
            opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in codes.values())
            return Session(self._job, opened, optimized=self._optimized)

        def run_codes(inputs: Sequence[np.ndarray]) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
            results, count = probe().run(inputs), len(self._job.output_names)
            return dict(zip(codes, results[count:], strict=True)), results[:count]

        runtime = f"ONNX Runtime {onnxruntime.__version__}"
        return Artifact(integer_layers, run=self.run, runtime=runtime, run_codes=run_codes)
