"""Have tf2onnx write the instructions that no emitter does."""

from collections.abc import Sequence
from typing import Any

import onnx
import tensorflow as tf
from tf2onnx import tf_loader, tfonnx

from qat_plugin.errors import QATError
from qat_plugin.exporting.job import Job
from qat_plugin.exporting.leftovers import Leftover, function_of
from qat_plugin.exporting.onnx.complex_numbers import without_complex_numbers
from qat_plugin.exporting.onnx.passes import optimize
from qat_plugin.exporting.onnx.protos import rename
from qat_plugin.exporting.onnx.repairs import prepare, repair
from qat_plugin.process_settings import deep_recursion

# The newest that tf2onnx writes. Its nodes mean the same in a file of opset 19.
_LAST_OPSET = 18


def convert(job: Job, leftovers: Sequence[Leftover], wanted: Sequence[str], opset: int) -> onnx.GraphProto:
    """A graph that computes the `wanted` ones of their outputs, with the names that they have in ours."""
    function, given = function_of(job, leftovers, wanted)
    model = _to_onnx(function, job.name, min(opset, _LAST_OPSET))
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    theirs = [tensor.name for tensor in (*function.inputs, *function.outputs)]
    rename(graph, dict(zip(theirs, [*given, *wanted], strict=True)))
    return graph


def _to_onnx(function: Any, name: str, opset: int) -> onnx.ModelProto:
    inputs, outputs = ([tensor.name for tensor in side] for side in (function.inputs, function.outputs))
    try:
        with deep_recursion():
            with tf.Graph().as_default():
                graph_def = without_complex_numbers(function.graph.as_graph_def(add_shapes=True))
                graph_def = tf_loader.tf_optimize(inputs, outputs, graph_def)
            prepare(graph_def)
            with tf.Graph().as_default() as graph:
                tf.import_graph_def(graph_def, name="")
                converted = tfonnx.process_tf_graph(graph, opset=opset, input_names=inputs, output_names=outputs)
                repair(converted)
                model = optimize(converted).make_model(name)
    except Exception as error:
        raise QATError(
            f'tf2onnx cannot convert this model: {error}. format="saved_model" needs no conversion.'
        ) from error
    foreign = {node.op_type: node.name for node in model.graph.node if not onnx.defs.has(node.op_type, node.domain)}
    if foreign:
        raise QATError(
            f"ONNX has no form for these TensorFlow ops: {foreign}. Take their layers out of the model, "
            'or use format="saved_model".'
        )
    return model
