"""Assertions and skip marks that the TF-TRT tests share."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from qat_plugin.exporting.tftrt.availability import why_no_segmenter
from qat_plugin.exporting.tftrt.manifest import Manifest
from qat_plugin.exporting.tftrt.quantizers import QDQ
from tests.exporting.tftrt.replay import replay

needs_segmenter = pytest.mark.skipif(bool(why_no_segmenter()), reason=f"needs TF-TRT: {why_no_segmenter()}")


def assert_same(expected, actual):
    keras.tree.assert_same_structure(expected, actual)
    for ours, theirs in zip(keras.tree.flatten(expected), keras.tree.flatten(actual), strict=True):
        assert np.ptp(ours) > 0
        np.testing.assert_allclose(theirs, ours, atol=1e-5 * np.abs(ours).max())


def served(path, inputs):
    return keras.tree.map_structure(np.asarray, tf.saved_model.load(str(path)).serve(inputs))


def assert_one_engine(found):
    """Also what the segmenter lets through but its builder would misread. Returns the engine's op types."""
    assert [(engine.precision, engine.explicit) for engine in found.engines] == [("INT8", True)]
    assert found.outside == []
    (function,) = (f for f in found.graph.graph_def.library.function if "native_segment" in f.signature.name)
    nodes = {node.name: node for node in function.node_def}

    def source(node, index):
        return nodes[node.input[index].split(":")[0]]

    def shape(constant):
        assert constant.op == "Const"
        return [axis.size for axis in constant.attr["value"].tensor.tensor_shape.dim]

    for node in nodes.values():
        assert node.op not in ("MatMul", "Conv3D", "Conv2DBackpropInput", "DepthwiseConv2dNative")
        if node.op == QDQ:
            assert shape(source(node, 1)) == shape(source(node, 2)) == []
        if node.op == "Conv2D":
            assert node.attr["data_format"].s == b"NCHW"
            assert source(node, 1).op == QDQ
            assert len(shape(source(source(node, 1), 0))) == 4
    return [node.op for node in nodes.values()]


def assert_builds_in_int8(path):
    """Every convolution of every integer layer, as TF-TRT would hand it to NVIDIA's builder. Returns their number."""
    types = {re.sub(r"^(\w*PartitionedCall\w*/)+", "", name): kind for name, kind in replay(path).types.items()}
    expected = [op for ops in Manifest.read(path).integer_layers.values() for op in ops]
    assert {op: types.get(op) for op in expected} == dict.fromkeys(expected, "Int8")
    return len(expected)
