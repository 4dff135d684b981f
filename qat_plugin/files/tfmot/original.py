"""Run a model in tfmot itself, to measure its import against it."""

import json
import os
import shutil
import tempfile
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import h5py
import keras
import numpy as np

from qat_plugin.calibration.batches import Batches
from qat_plugin.errors import QATError, require
from qat_plugin.files.tfmot.report import TfmotReport
from qat_plugin.numerics.error import relative, squares
from qat_plugin.tracing.graph import Graph
from qat_plugin.tracing.inference import compiled, infer
from qat_plugin.tracing.keras_private import own_weights, sublayers

_LEGACY_SWITCH = "TF_USE_LEGACY_KERAS"


def import_tfmot() -> ModuleType:
    """tfmot's import turns `tf.keras` into Keras 2, here and in child processes. This one does not."""
    import tensorflow as tf

    before = os.environ.get(_LEGACY_SWITCH)
    _ = tf.keras.Model  # The first use decides what `tf.keras` is.
    try:
        return require("tensorflow_model_optimization", extra="tfmot", purpose="Running a tfmot model")
    finally:
        os.environ.pop(_LEGACY_SWITCH, None)
        if before is not None:
            os.environ[_LEGACY_SWITCH] = before


def open_with_tfmot(path: Path, safe_mode: bool) -> Any:
    """`tf_keras.models.load_model` imports what a file names, and fails on tfmot's `.keras` files."""
    tfmot = import_tfmot()
    import tf_keras

    def harmless(entry: dict[str, Any]) -> dict[str, Any]:
        if safe_mode and entry.get("class_name") == "Lambda":
            raise QATError("Its Lambda layers need safe_mode=False.")
        # Without a module, only known classes are found. A build config would build each wrapper twice.
        dropped = ("module", "build_config", "compile_config")
        training_only = ("_initializer", "_regularizer", "_constraint")
        return {key: item for key, item in entry.items() if key not in dropped and not key.endswith(training_only)}

    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            suffix, text = ".h5", file.attrs["model_config"]
    else:
        with zipfile.ZipFile(path) as archive:
            suffix, text = ".keras", archive.read("config.json")
    config = json.dumps(json.loads(text, object_hook=harmless))
    try:
        with tfmot.quantization.keras.quantize_scope(), tempfile.TemporaryDirectory() as folder:
            model = tf_keras.models.model_from_json(config)
            for layer in sublayers(model):
                if isinstance(layer, tfmot.quantization.keras.QuantizeWrapper):
                    layer.load_own_variables = partial(_load_wrapper, layer)
            with_suffix = shutil.copyfile(path, Path(folder, f"model{suffix}"))
            model.load_weights(str(with_suffix))
    except Exception as error:  # Mostly a custom layer, of which we have only the Keras 3 class.
        raise QATError(f"Pass the live model instead ({str(error).splitlines()[0][:200]}).") from error
    return model


def _load_wrapper(wrapper: Any, store: Any) -> None:
    """An archive starts a wrapper's list with repeats of its layer's weights, which a rebuilt wrapper lacks."""
    own = own_weights(wrapper)
    for variable, key in zip(own, sorted(store.keys(), key=int)[-len(own) :], strict=True):
        variable.assign(store[key])


def with_agreement(report: TfmotReport, original: Any, graph: Graph, batches: Batches) -> TfmotReport:
    import tensorflow as tf

    # `predict` would leave its function on the caller's model.
    theirs = tf.function(lambda inputs: original(inputs, training=False), reduce_retracing=True)
    ours = compiled(graph, lambda inputs: graph.run(inputs, infer))
    sums = np.zeros((len(graph.outputs), 2))
    samples = matches = predictions = 0
    for batch in batches:
        inputs = keras.tree.pack_sequence_as(graph.input_structure, batch.inputs)
        expected = [output.numpy() for output in tf.nest.flatten(theirs(inputs))]
        actual = ours(batch.inputs)
        sums += [squares(old, new) for old, new in zip(expected, actual, strict=True)]
        samples += len(batch.inputs[0])
        if expected[0].ndim > 1 and expected[0].shape[-1] > 1:
            same = expected[0].argmax(-1) == actual[0].argmax(-1)
            matches += int(same.sum())
            predictions += same.size
    top1 = matches / predictions if predictions else None
    return replace(report, samples=samples, relative_error=float(relative(sums).max()), top1_agreement=top1)
