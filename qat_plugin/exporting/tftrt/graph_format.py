"""The `tftrt_graph` format: a plain SavedModel in the form that TF-TRT converts correctly."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from qat_plugin.errors import QATError
from qat_plugin.exporting import saved_model
from qat_plugin.exporting.job import Artifact, Job, QValues
from qat_plugin.exporting.tf_graph import program_function
from qat_plugin.exporting.tftrt.emitter import QdqEmitter
from qat_plugin.exporting.tftrt.manifest import Manifest
from qat_plugin.exporting.tftrt.quantizers import QDQ

_CONVOLUTIONS = {"Conv2D", "DepthwiseConv2dNative", "Conv2DBackpropInput"}


def write(job: Job, path: Path) -> Artifact:
    job.require_fixed_sizes()
    if not (job.input_nesting.has_tensorflows_order and job.output_nesting.has_tensorflows_order):
        raise QATError("A SavedModel forgets the order of an OrderedDict. Use plain dicts for inputs and outputs.")
    emitter = QdqEmitter(job)
    function = program_function(job, emitter.program, emitter.compute)
    saved_model.save(job, function, path)
    convolutions = [op for op in function.graph.get_operations() if op.type in _CONVOLUTIONS]
    integer: dict[str, list[str]] = {}
    for node in emitter.program.integer_kernels():
        if scope := emitter.scopes.get(node):
            integer.setdefault(node.name, []).extend(op.name for op in convolutions if op.name.startswith(scope))

    def run_qvalues(inputs: Sequence[np.ndarray]) -> QValues:
        taps = [function.graph.get_tensor_by_name(name) for name in emitter.rounded.values()]
        rounded, outputs = function.prune(function.inputs, [taps, function.outputs])(*map(tf.constant, inputs))
        qvalues = {
            node.name: np.round(values.numpy() / np.float32(node.op.qparams.scale))
            for node, values in zip(emitter.rounded, rounded, strict=True)
        }
        return qvalues, [output.numpy() for output in outputs]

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
        run_qvalues=run_qvalues,
        details=details,
        not_checked=["Whether TF-TRT takes every op. `qat-plugin build --check` tells, on TensorFlow 2.17."],
    )
    Manifest(job.inputs, job.output_names, job.batch_sizes, integer, artifact.float_layers(job)).write(path)
    return artifact
