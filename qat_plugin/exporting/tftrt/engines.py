"""Build a segmented graph's engines, and embed them, which TF-TRT's own Python interface never does."""

import copy
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from qat_plugin.errors import QATError
from qat_plugin.exporting.saved_model import graph_def_in
from qat_plugin.exporting.tftrt.engine_nodes import engine_nodes
from qat_plugin.exporting.tftrt.flat_graph import FlatGraph
from qat_plugin.exporting.tftrt.manifest import Manifest

_ENGINE_FIELD = 2


def build_engines(graph: FlatGraph, manifest: Manifest, batch_sizes: Sequence[int]) -> dict[str, bytes]:
    """Each engine by its node's name; empty where TensorRT failed. For a worker only."""
    # Any later pass would fold the kernels' quantizers inside the segment.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    # The first runs only record shapes. The one after them builds an engine for their whole range.
    for recording, sizes in ((True, batch_sizes), (False, batch_sizes[:1])):
        graph = replace(graph, graph_def=copy.deepcopy(graph.graph_def))
        for node in engine_nodes(graph.graph_def):
            node.attr["_profile_generation_mode"].b = recording
        _run_on_gpu(graph, [manifest.zeros(size) for size in sizes])
    engines = {}
    with tempfile.TemporaryDirectory() as folder:
        for node in engine_nodes(graph.graph_def):
            file = str(Path(folder, node.name))
            _write_cache(node.name, file)
            engines[node.name] = read_engine(file)
    return engines


def _run_on_gpu(graph: FlatGraph, batches: list[list[np.ndarray]]) -> None:
    function = graph.function()
    for inputs in batches:
        for output in function(*map(tf.constant, inputs)):
            output.numpy()


def _write_cache(name: str, file: str) -> None:
    from tensorflow.compiler.tf2tensorrt.ops import gen_trt_ops

    gen_trt_ops.serialize_trt_resource(name, file, delete_resource=True, save_gpu_specific_engines=True)


def read_engine(file: str) -> bytes:
    """From TF-TRT's cache file: one TRTEngineInstance record per engine, and none for a failed build."""
    records = list(tf.data.TFRecordDataset(file).as_numpy_iterator())
    if len(records) > 1:
        raise QATError(f'TF-TRT built {len(records)} engines for one node, which holds one. Use format="tensorrt".')
    if not records:
        return b""
    # That message has no Python class, so its field is read by number.
    fields = UnknownFieldSet(Empty.FromString(records[0]))
    return b"".join(field.data for field in fields if field.field_number == _ENGINE_FIELD)


def save_static(graph: FlatGraph, engines: dict[str, bytes], manifest: Manifest, path: Path) -> None:
    graph = replace(graph, graph_def=copy.deepcopy(graph.graph_def))
    for node in engine_nodes(graph.graph_def):
        node.attr["serialized_segment"].s = engines[node.name]
        node.attr["static_engine"].b = bool(engines[node.name])
        node.attr["_allow_build_at_runtime"].b = False
    graph.save([tf.TensorSpec(s.shape, s.dtype, s.name) for s in manifest.inputs], manifest.output_names, path)
    if static_engines(path) != sorted(filter(None, engines.values())):
        raise QATError('TensorFlow did not save the engines as they were built. Use format="tensorrt".')


def static_engines(path: Path) -> list[bytes]:
    """The engines in a SavedModel that load as they are, and are never built again."""
    return sorted(
        node.attr["serialized_segment"].s
        for node in engine_nodes(graph_def_in(path))
        # Saving drops an attribute that has its default value, and both of these default to true.
        if ("static_engine" not in node.attr or node.attr["static_engine"].b)
        and "_allow_build_at_runtime" in node.attr
        and not node.attr["_allow_build_at_runtime"].b
    )
