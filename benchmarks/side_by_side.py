"""Run a model's files beside its float file."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnxruntime

from qat_plugin.decompose.formulas import is_attention
from qat_plugin.decompose.splitting import split
from qat_plugin.decompose.table import Stage
from qat_plugin.exporting.importing import job_for
from qat_plugin.exporting.litert.runtime import Runner
from qat_plugin.exporting.onnx.writing import write_model
from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.layers.lookup import target_of
from qat_plugin.quantizing.freezing import frozen_graph

Run = Callable[[dict[str, np.ndarray]], np.ndarray]


def write_float_onnx(qmodel: keras.Model, path: Path, **sizes: Any) -> None:
    """By our writer, as tf2onnx would spell out norms and GELU, which slows the runtime."""
    frozen = split(frozen_graph(qmodel, trace_quantized(qmodel, "export")), Stage.PRIMITIVES, is_attention)
    job = job_for(frozen, sizes.get("batch_size"), sizes.get("input_shape"), target=target_of(qmodel))
    path.write_bytes(write_model(job.in_float(), path).model.SerializeToString())


def opened(path: Path) -> Run:
    """On one thread. In ONNX Runtime, the session has no other option."""
    if path.suffix == ".tflite":
        runner = Runner(path.read_bytes())
        return lambda x: runner.run([x[next(key for key in x if key in each["name"])] for each in runner.inputs])[0]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: session.run(None, x)[0]


def speeds(runs: dict[str, Run], inputs: Any, rounds: int = 25) -> dict[str, float]:
    """As multiples of the speed of the run named "float". They take turns; this is the median round, in CPU time."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            run(inputs)  # Warms the caches, which the others have used since.
            start = time.thread_time()
            run(inputs)
            seconds[name].append(time.thread_time() - start)
    return {name: float(np.median(np.divide(seconds["float"], own))) for name, own in seconds.items()}
