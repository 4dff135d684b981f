"""TF-TRT's explicit-precision cases, crossed with layout, bias, epilogue and the places of quantizers."""

import functools
import importlib.util
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf

import qat_plugin as qat
from qat_plugin.exporting.tftrt.flat_graph import FlatGraph
from qat_plugin.exporting.tftrt.segmenting import segment
from qat_plugin.layers.activation import Quantizer
from qat_plugin.layers.lookup import layers_of
from tests.exporting.tftrt import cases
from tests.exporting.tftrt.checks import assert_builds_in_int8, assert_one_engine, needs_segmenter, served

each_case = pytest.mark.parametrize(("topology", "layout"), [(t, o) for t in cases.TOPOLOGIES for o in cases.LAYOUTS])
needs_tensorrt = pytest.mark.skipif(
    not importlib.util.find_spec("tensorrt_rtx") or tf.__version__.startswith("2.17."),
    reason="needs tensorrt-rtx and current onnx, which does not import beside TensorFlow 2.17",
)
NAMES = sorted(map(str, cases.VARIANTS))


def weighted_per_branch(topology):
    return 1 if topology in ("conv", "matmul", "conv_pool") else 2


@functools.cache
def reference(topology, layout):
    if layout == "channels_first" and topology != "matmul":
        return cases.channels_first(reference(topology, "channels_last"))
    qmodel = cases.crossed(topology, layout)
    return (data := cases.data_for(qmodel)), keras.tree.map_structure(np.asarray, qmodel(data))


@needs_segmenter
@each_case
def test_each_variant_is_one_engine_with_the_numbers_of_keras(topology, layout, worker, tmp_path):
    qat.export(cases.crossed(topology, layout), tmp_path, format="tftrt_graph")
    data, expected = reference(topology, layout)
    actual = served(tmp_path, data)
    errors = sorted(np.linalg.norm(actual[name] - expected[name]) / np.linalg.norm(expected[name]) for name in NAMES)
    # A value exactly between two integers may round either way, and so move a few variants a little.
    assert errors[-5] < 1e-5
    assert errors[-1] < 1e-2
    assert assert_builds_in_int8(tmp_path) == len(NAMES) // 2 * weighted_per_branch(topology)
    whole = worker.call(FlatGraph.load, tmp_path)
    assert len(whole.outputs) == len(NAMES) == 24
    for output in whole.outputs:
        ops = assert_one_engine(segment(worker, replace(whole, outputs=[output])))
        assert ops.count("Conv2D") == weighted_per_branch(topology)
        if layout == "channels_first" and topology != "matmul":
            assert "Transpose" not in ops


@pytest.mark.slow_after(2)
@needs_tensorrt
@each_case
def test_each_variant_builds_in_int8_through_tensorrt(topology, layout, tmp_path):
    report = qat.export(cases.crossed(topology, layout), tmp_path / "engine", format="tensorrt", batch_size=2)
    assert len(report.integer_layers) == len(NAMES) // 2 * weighted_per_branch(topology)


def test_the_variants_differ_in_where_their_quantizers_are():
    qmodel = cases.crossed("conv", "channels_last")
    for variant in cases.VARIANTS:
        branch = keras.Model(qmodel.input, qmodel.output[str(variant)])
        on_outputs = [layer for layer in layers_of(branch, Quantizer) if layer.reason == "output"]
        assert len(on_outputs) == variant.final + (variant.quantizers == "outputs")


@needs_tensorrt
def test_two_bare_inputs_into_an_add_build_through_tensorrt(tmp_path):
    qmodel = cases.bare_add()
    report = qat.export(qmodel, tmp_path / "engine", format="tensorrt", validation_data=cases.data_for(qmodel))
    assert "at 3 quantizers match" in report.details["Layer by layer"]
