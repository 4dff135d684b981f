"""The `tftrt_graph` format: a plain SavedModel in the form that TF-TRT converts correctly."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from keras import tree

from qat_plugin.errors import QATError
from qat_plugin.exporting import saved_model
from qat_plugin.exporting.job import Artifact, Job
from qat_plugin.exporting.tf_graph import constant_function
from qat_plugin.exporting.tftrt.lowering import Lowering
from qat_plugin.exporting.tftrt.manifest import Manifest
from qat_plugin.exporting.tftrt.quantizers import QDQ
from qat_plugin.layers.lookup import integer_nodes

_CONVOLUTIONS = {"Conv2D", "DepthwiseConv2dNative", "Conv2DBackpropInput"}


def write(job: Job, path: Path) -> Artifact:
    job.require_fixed_sizes()
    for structure in job.graph.input_structure, job.graph.output_structure:
        if list(map(id, tree.flatten(structure))) != list(map(id, tf.nest.flatten(structure))):
            raise QATError("A SavedModel forgets the order of an OrderedDict. Use plain dicts for inputs and outputs.")
    lowering = Lowering(job.graph)
    function = constant_function(job, job.graph, lambda _: lowering.visit)
    saved_model.save(job, function, path)
    convolutions = [op for op in function.graph.get_operations() if op.type in _CONVOLUTIONS]
    integer: dict[str, list[str]] = {}
    for node in integer_nodes(job.graph):
        if scope := lowering.scopes.get(node):
            integer.setdefault(node.name, []).extend(op.name for op in convolutions if op.name.startswith(scope))

    def run_codes(inputs: Sequence[np.ndarray]) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
        taps = [function.graph.get_tensor_by_name(name) for name in lowering.rounded.values()]
        rounded, outputs = function.prune(function.inputs, [taps, function.outputs])(*map(tf.constant, inputs))
        codes = {
            node.name: np.round(values.numpy() / node.op.step())
            for node, values in zip(lowering.rounded, rounded, strict=True)
        }
        return codes, [output.numpy() for output in outputs]

    details = {}
    if floats := [op.name for op in convolutions if op.inputs[1].op.type != QDQ]:
        details["Outside the engine"] = (
            f"{', '.join(floats)}: TF-TRT refuses a convolution with a float kernel. "
            "Rule(name, activation_bits=None) in place of skip=True keeps it inside"
        )
    artifact = Artifact(
        list(integer),
        run=saved_model.runner(job, path),
        runtime=f"TensorFlow {tf.__version__}",
        run_codes=run_codes,
        details=details,
        not_checked=["Whether TF-TRT takes every op. `qat-plugin build --check` tells, on TensorFlow 2.17."],
    )
    Manifest(job.inputs, job.output_names, job.batch_sizes, integer, artifact.float_layers(job.graph)).write(path)
    return artifact
