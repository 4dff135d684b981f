"""Write a model's file, by this package or by the TFLite converter, and run the file in its own runtime."""

import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import qat_plugin as qat


class Child:
    """Calls functions in another process, since the converter and its files can abort theirs.

    It is forked, so this process must not have run TensorFlow ops.
    """

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The result, or "crashes"."""
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            self._pool = None
            return "crashes"


def export(qmodel: keras.Model, path: Path, format: str, **options: Any) -> str:
    """Gives a note if the file needs `allow_fallback=True`. A refusal is a `QATError`."""
    try:
        report, note = qat.export(qmodel, path, format=format, **options), ""
    except qat.QATError as error:
        if "allow_fallback" not in str(error):
            raise
        report, note = qat.export(qmodel, path, format=format, allow_fallback=True, **options), "allow_fallback"
    print(
        f"{format}: {len(report.integer_layers)} kernels in integers. In float: {report.float_layers}", file=sys.stderr
    )
    return note


def convert(model: keras.Model, calibration: np.ndarray, *, frozen: bool = True) -> bytes:
    """The converter's int8 post-training file for a batch of one, from a frozen function or from the Keras model."""
    shape, dtype = (1, *calibration.shape[1:]), calibration.dtype.name
    if frozen:
        function = tf.function(lambda x: model(x, training=False), autograph=False)
        function = function.get_concrete_function(tf.TensorSpec(shape, dtype))
        converter = tf.lite.TFLiteConverter.from_concrete_functions(
            [convert_variables_to_constants_v2(function, lower_control_flow=False)]
        )
    else:
        source = keras.Input(batch_shape=shape, dtype=dtype)
        converter = tf.lite.TFLiteConverter.from_keras_model(keras.Model(source, model(source, training=False)))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([example[None]] for example in calibration)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    return converter.convert()


def run_litert(content: bytes, x: np.ndarray) -> np.ndarray:
    interpreter, results = Interpreter(model_content=content), []
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    for example in x:
        interpreter.set_tensor(source["index"], example[None])
        interpreter.invoke()
        results.append(interpreter.get_tensor(result["index"]))
    return np.concatenate(results)


def run_onnx(path: Path, x: np.ndarray, *, optimize: bool) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    name = session.get_inputs()[0].name
    return np.concatenate([session.run(None, {name: x[start : start + 50]})[0] for start in range(0, len(x), 50)])
