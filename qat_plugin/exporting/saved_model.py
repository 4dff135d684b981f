"""The `saved_model` format: FakeQuant ops with constant ranges, and nothing of ours."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from qat_plugin.errors import QATError
from qat_plugin.exporting.earlier_export import SAVED_METADATA
from qat_plugin.exporting.fake_quant_emitter import FakeQuantEmitter
from qat_plugin.exporting.job import Artifact, Job, Nesting
from qat_plugin.exporting.signature import Run
from qat_plugin.exporting.tf_graph import program_function


def write(job: Job, path: Path) -> Artifact:
    emitter = FakeQuantEmitter(job)
    # Keras's XLA functions stay, as they are what lets a CPU run channels-first and grouped convolutions in 3D.
    save(job, program_function(job, emitter.program, emitter.compute, inline=False, any_op=True), path)
    if job.metadata:
        (path / SAVED_METADATA).parent.mkdir()
        (path / SAVED_METADATA).write_text(job.metadata.as_json(), "utf-8")
    if missing := emitter.quantizers() - count_ops(path):
        raise QATError(f"The SavedModel lacks quantizers that the model has: {dict(missing)}.")
    return Artifact(
        [node.name for node in job.program.integer_kernels()],
        run=runner(job, path),
        runtime=f"TensorFlow {tf.__version__}",
        details={"Arithmetic": "TensorFlow simulates the integers in float32; for speed, export another format"},
    )


def save(job: Job, function: Any, path: Path) -> None:
    """Write `function` with a signature by name, and as `serve` and a call with the model's own structure."""
    specs = [tf.TensorSpec(spec.shape, spec.dtype, spec.name) for spec in job.inputs]
    save_function(function, specs, job.output_names, job.input_nesting, job.output_nesting, path)


def save_function(
    function: Any, specs: list[Any], output_names: list[str], inputs: Nesting, outputs: Nesting, path: Path
) -> None:
    def by_name(*tensors: Any) -> dict[str, Any]:
        return dict(zip(output_names, function(*tensors), strict=True))

    flatten, pack = inputs.flatten, outputs.pack

    # The name of its argument is in the file.
    def by_structure(inputs: Any) -> Any:
        return pack(list(function(*flatten(inputs))))

    module = tf.Module()
    structure = inputs.pack(specs)
    module.serve = module.__call__ = tf.function(by_structure, input_signature=[structure], autograph=False)
    signature = tf.function(by_name, autograph=False).get_concrete_function(*specs)
    # Freezing leaves the gradient of tf.nn.silu pointing into a graph that is gone.
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    try:
        tf.saved_model.save(module, str(path), signatures=signature, options=options)
    except tf.errors.OpError as error:
        # TensorFlow has its own errors for a full or closed disk, which read "<file>; <reason> [Op:<name>]".
        raise OSError(error.message.rpartition("; ")[2].partition(" [Op:")[0]) from error


def graph_def_in(path: Path) -> Any:
    return SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def


def count_ops(path: Path) -> Counter[str]:
    return Counter(node.op for function in graph_def_in(path).library.function for node in function.node_def)


def runner(job: Job, path: Path) -> Run:
    loaded = tf.saved_model.load(str(path))

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        tensors = [tf.constant(x, spec.dtype) for x, spec in zip(inputs, job.inputs, strict=True)]
        outputs = loaded.serve(job.input_nesting.pack(tensors))
        return [output.numpy() for output in job.output_nesting.flatten(outputs)]

    return run
