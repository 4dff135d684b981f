"""The work around the GPU, which `fake_gpu` stands in for."""

import os

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import qat_plugin as qat
from qat_plugin.cli.confirming.routes import Routes
from qat_plugin.cli.main import main
from qat_plugin.exporting.saved_model import graph_def_in
from qat_plugin.exporting.tftrt import building, engines
from qat_plugin.exporting.tftrt.engine_nodes import engine_nodes
from qat_plugin.exporting.tftrt.flat_graph import FlatGraph
from qat_plugin.exporting.tftrt.worker import Worker
from tests.exporting.tftrt import cases, fake_gpu
from tests.exporting.tftrt.checks import needs_segmenter

pytestmark = needs_segmenter


class Lasting(Worker):
    """Outlives each build, to save the seconds that a process takes to start."""

    def __exit__(self, *_):
        pass


@pytest.fixture(scope="module")
def process():
    return Lasting(CUDA_VISIBLE_DEVICES="-1")


@pytest.fixture
def gpu(process, monkeypatch):
    def install(fault=None, worker=process):
        def start(**environment):
            for name, value in environment.items():
                worker.call(fake_gpu.set_variable, name, value)
            return worker

        worker.call(fake_gpu.install, fault)
        monkeypatch.setattr(building, "Worker", start)

    return install


def build(*arguments):
    return main(["build", *map(str, arguments)])


def test_export_embeds_one_static_engine_and_compares_it_with_keras(qmodel, gpu, process, tmp_path):
    gpu()
    before = tf.config.optimizer.get_experimental_options(), dict(os.environ)
    data = cases.data_for(qmodel)
    report = qat.export(qmodel, tmp_path / "m", format="tftrt", batch_size=(2, 3, 4), validation_data=data)
    assert before == (tf.config.optimizer.get_experimental_options(), dict(os.environ))
    assert process.call(fake_gpu.seen) == [({True}, [2, 4], True), ({False}, [2], True)]
    assert report.relative_error < 1e-4
    assert report.integer_layers == ["stem", "depthwise", "head"]
    assert report.details["Batch size"] == "2 to 4, tuned for 4"
    assert [path.name for path in tmp_path.iterdir()] == ["m"]

    (node,) = engine_nodes(FlatGraph.load(report.path).graph_def)
    assert node.attr["serialized_segment"].s == fake_gpu.ENGINE
    assert node.attr["precision_mode"].s == b"INT8"
    on = "static_engine", "use_explicit_precision"
    off = "use_calibration", "_allow_build_at_runtime", "_use_implicit_batch"
    assert {*on, *off} <= set(node.attr)
    assert [node.attr[name].b for name in on + off] == [True] * 2 + [False] * 3
    signature = tf.saved_model.load(str(report.path)).signatures["serving_default"]
    assert list(signature.structured_outputs) == ["head"]


def cache_keys(*paths):
    """What TF-TRT looks each engine up by, once the models are loaded and inlined into one function."""
    models = [tf.saved_model.load(str(path)) for path in paths]
    served = tf.function(lambda x: [model.serve(x) for model in models], autograph=False)
    function = served.get_concrete_function(tf.TensorSpec((2, 8, 8, 3)))
    inlined = convert_variables_to_constants_v2(function, aggressive_inlining=True).graph.as_graph_def()
    return [node.name.rpartition("/")[2] for node in inlined.node if node.op == "TRTEngineOp"]


def test_no_two_builds_share_an_engines_name(graph, gpu, tmp_path):
    """Each build has a process of its own, as the segmenter's numbers start afresh in each."""
    paths = [tmp_path / name for name in ("small", "large", "released")]
    for source, path, size in zip([graph, graph, cases.RELEASED / "tftrt_graph_plain"], paths, [2, 4, 2], strict=True):
        gpu(worker=(worker := Lasting(CUDA_VISIBLE_DEVICES="-1")))
        assert build(source, path, "--batch-size", size) == 0
        worker.stop()
    nodes = [node for path in paths for node in engine_nodes(graph_def_in(path))]
    assert len({node.name for node in nodes}) == len({node.attr["segment_func"].func.name for node in nodes}) == 3
    assert sorted(cache_keys(*paths[:2])) == sorted(node.name for node in nodes[:2])


def test_the_command_builds_and_compares(graph, qmodel, gpu, tmp_path, capsys):
    gpu()
    np.savez(tmp_path / "data.npz", x=cases.data_for(qmodel, 5))
    assert build(graph, tmp_path / "m", "--batch-size", 4, "--validation-data", tmp_path / "data.npz") == 0
    assert "0.00% on 5 examples" in capsys.readouterr().out
    assert engines.static_engines(tmp_path / "m") == [fake_gpu.ENGINE]
    assert build(tmp_path / "m", "--check") == 1
    assert "not a tftrt_graph" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("empty", "Reason: no tactic"),
        ("fallback", "would fall back to TensorFlow: Failed to execute engine: no profile"),
        ("wrong", "outputs are 200.0% off"),
        ("abort", "Check failed: something"),
    ],
)
def test_a_failed_build_says_why_and_writes_nothing(fault, message, graph, gpu, process, tmp_path, capsys):
    gpu(fault, Lasting() if fault == "abort" else process)
    assert build(graph, tmp_path / "m", "--batch-size", 2) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_several_engines_and_an_op_outside_need_permission(split_graph, gpu, tmp_path, capsys):
    gpu()
    assert build(split_graph, tmp_path / "m") == 1
    error = capsys.readouterr().err
    assert "it makes 2 engines" in error
    assert "DepthwiseConv2dNative stays outside at depthwise" in error
    assert "must be a tensor" in error
    assert build(split_graph, tmp_path / "m", "--allow-fallback", "--batch-size", 8) == 0
    assert "stays outside" in capsys.readouterr().out
    assert engines.static_engines(tmp_path / "m") == [fake_gpu.ENGINE] * 2
    assert len(set(cache_keys(tmp_path / "m"))) == 2


def test_an_allowed_empty_engine_is_reported_and_holds_no_integer_layer(graph, gpu, tmp_path, capsys):
    gpu("empty")
    assert build(graph, tmp_path / "m", "--allow-fallback", "--batch-size", 8) == 0
    report = capsys.readouterr().out
    assert "TensorRT built no engine" in report
    assert report.count("| left to TensorFlow") == 3
    assert engines.static_engines(tmp_path / "m") == []


def test_check_reports_the_engine(graph, capsys):
    assert build(graph, "--check") == 0
    assert "INT8, explicit precision" in capsys.readouterr().out


def test_check_names_each_refused_op_and_its_reason(split_graph, gpu, capsys):
    gpu()
    assert build(split_graph, "--check") == 1
    assert 'DepthwiseConv2dNative: The input "filter" for DepthwiseConv2dNative must be' in capsys.readouterr().out
    assert build(split_graph, "--check", "--allow-fallback") == 0


def test_confirm_times_the_int8_engine_beside_a_float16_one(gpu, tmp_path):
    gpu()
    data = cases.data_for(model := cases.small_net())
    routes = Routes(data, [data], tmp_path)
    routes.calibrate(model, "w8a8")
    found = [check() for name, check in routes.checks().items() if name.startswith("TF-TRT")]
    assert "ms, FP16" in found[-1]
    (node,) = engine_nodes(FlatGraph.load(tmp_path / "float16").graph_def)
    assert node.attr["precision_mode"].s == b"FP16"
