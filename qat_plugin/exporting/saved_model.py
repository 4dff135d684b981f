"""The `saved_model` format: FakeQuant ops with constant ranges, and nothing of ours."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from keras import tree
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import Artifact, Job
from qat_plugin.exporting.signature import Run
from qat_plugin.exporting.tf_graph import constant_function
from qat_plugin.frontend.inference import infer
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import integer_nodes
from qat_plugin.layers.wrapper import KernelWrapper

_PER_CHANNEL, _PER_TENSOR = "FakeQuantWithMinMaxVarsPerChannel", "FakeQuantWithMinMaxVars"


def write(job: Job, path: Path) -> Artifact:
    # Keras's XLA functions stay, as they are what lets a CPU run channels-first and grouped convolutions.
    save(job, constant_function(job, job.graph, lambda _: infer, inline=False), path)
    expected = Counter(
        _PER_CHANNEL if getattr(node.op, "per_channel", False) else _PER_TENSOR
        for node in job.graph.nodes
        if isinstance(node.op, Quantizer | KernelWrapper)
    )
    if missing := expected - count_ops(path):
        raise QATError(f"The SavedModel lacks quantizers that the model has: {dict(missing)}.")
    return Artifact(
        [node.name for node in integer_nodes(job.graph)],
        run=runner(job, path),
        runtime=f"TensorFlow {tf.__version__}",
        details={"Arithmetic": "TensorFlow simulates the integers in float32; for speed, export another format"},
    )


def save(job: Job, function: Any, path: Path) -> None:
    """Write `function` with a signature by name, and as `serve` and a call with the model's own structure."""
    specs = [tf.TensorSpec(spec.shape, spec.dtype, spec.name) for spec in job.inputs]
    save_function(function, specs, job.output_names, job.graph.input_structure, job.graph.output_structure, path)


def save_function(
    function: Any, specs: list[Any], output_names: list[str], input_structure: Any, output_structure: Any, path: Path
) -> None:
    def by_name(*inputs: Any) -> dict[str, Any]:
        return dict(zip(output_names, function(*inputs), strict=True))

    def by_structure(inputs: Any) -> Any:
        return tree.pack_sequence_as(output_structure, list(function(*tree.flatten(inputs))))

    module = tf.Module()
    structure = tree.pack_sequence_as(input_structure, specs)
    module.serve = module.__call__ = tf.function(by_structure, input_signature=[structure], autograph=False)
    signature = tf.function(by_name, autograph=False).get_concrete_function(*specs)
    try:
        tf.saved_model.save(module, str(path), signatures=signature)
    except tf.errors.OpError as error:
        # TensorFlow has its own errors for a full or closed disk, which read "<file>; <reason> [Op:<name>]".
        raise OSError(error.message.rpartition("; ")[2].partition(" [Op:")[0]) from error


def count_ops(path: Path) -> Counter[str]:
    graph = SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    return Counter(node.op for function in graph.library.function for node in function.node_def)


def runner(job: Job, path: Path) -> Run:
    loaded = tf.saved_model.load(str(path))

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        tensors = [tf.constant(x, spec.dtype) for x, spec in zip(inputs, job.inputs, strict=True)]
        outputs = loaded.serve(tree.pack_sequence_as(job.graph.input_structure, tensors))
        return [output.numpy() for output in tree.flatten(outputs)]

    return run
