"""Run SavedModels inside a worker, and compare an engine with the graph that it was built from."""

import copy
import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from qat_plugin.errors import QATError
from qat_plugin.exporting.signature import BatchSizes, Run, in_allowed_batches
from qat_plugin.exporting.tensorrt.runtime import median_on_gpu
from qat_plugin.exporting.tftrt.flat_graph import FlatGraph, load_serve
from qat_plugin.exporting.tftrt.manifest import Manifest
from qat_plugin.exporting.tftrt.quantizers import QDQ
from qat_plugin.exporting.tftrt.worker import Worker
from qat_plugin.exporting.verify.distance import ALWAYS_ACCEPTED, Errors

# The engine may compute in float16 between its quantizers. At the end of a range, this is a quarter of the scale.
_FLOAT16_ERROR = 2.0**-9
_serve = functools.cache(load_serve)


def run_engine(path: Path, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    serve = _serve(path)
    structure = serve.concrete_functions[0].structured_input_signature[0][0]
    outputs = serve(tf.nest.pack_sequence_as(structure, [tf.constant(x) for x in inputs]))
    return [output.numpy() for output in tf.nest.flatten(outputs)]


def milliseconds(path: Path, inputs: Sequence[np.ndarray]) -> float:
    """With the copies to and from the GPU."""
    return median_on_gpu(lambda: run_engine(path, inputs))


def compare(
    worker: Worker, source: Path, engine: Run, batches: Iterable[list[np.ndarray]], sizes: BatchSizes
) -> tuple[float, int]:
    """The engine's relative error against `source` on the CPU, and on how many examples. Raises if too large."""
    outputs = len(Manifest.read(source).output_names)
    examples = 0
    errors, noise = Errors(), Errors()
    graph = in_allowed_batches(functools.partial(worker.call, _run_source, source), sizes)
    for inputs in batches:
        both = graph(inputs)
        errors.add(both[:outputs], in_allowed_batches(engine, sizes)(inputs))
        noise.add(both[:outputs], both[outputs:])
        examples += len(inputs[0])
    limit = ALWAYS_ACCEPTED + 2 * noise.worst
    if not errors.worst <= limit:
        raise QATError(
            f"The engine disagrees with its graph: its outputs are {errors.worst:.1%} off, where rounding explains "
            f'{limit:.1%}. TF-TRT has misread an op, or float16 overflows. Use format="tensorrt".'
        )
    return errors.worst, examples


def _run_source(path: Path, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The outputs, and then the outputs when a few values round the other way."""
    with tf.device("CPU"):
        tensors = [tf.constant(x) for x in inputs]
        return [output.numpy() for function in _plain_and_nudged(path) for output in function(*tensors)]


@functools.cache
def _plain_and_nudged(path: Path) -> tuple[Any, Any]:
    graph = FlatGraph.load(path)
    nudged = replace(graph, graph_def=copy.deepcopy(graph.graph_def))
    nodes = nudged.graph_def.node
    float32 = tf.float32.as_datatype_enum
    for index, node in enumerate([node for node in nodes if node.op == QDQ]):
        # Up and down in turn, so that the nudges do not add up.
        value = tf.make_tensor_proto(1 + (-1) ** index * _FLOAT16_ERROR, tf.float32)
        factor = nodes.add(name=f"{node.name}/factor", op="Const")
        factor.attr["dtype"].type = float32
        factor.attr["value"].tensor.CopyFrom(value)
        product = nodes.add(name=f"{node.name}/nudged", op="Mul", input=[node.input[0], factor.name])
        product.attr["T"].type = float32
        node.input[0] = product.name
    return graph.function(), nudged.function()
