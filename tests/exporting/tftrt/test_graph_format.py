"""`format="tftrt_graph"` gives Keras's numbers, in a form that the segmenter takes whole."""

import collections
import os
import subprocess

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import qat_plugin as qat
from qat_plugin.exporting.importing import job_for
from qat_plugin.exporting.tftrt import graph_format, passes, running
from qat_plugin.exporting.tftrt.flat_graph import FlatGraph
from qat_plugin.exporting.tftrt.kernels import IntegerKernel
from qat_plugin.exporting.tftrt.manifest import Manifest
from qat_plugin.exporting.tftrt.quantizers import QDQ
from qat_plugin.exporting.tftrt.segmenting import segment
from qat_plugin.exporting.verify.layer_check import FLOAT32, check_layers
from qat_plugin.quantizing.freezing import frozen_graph
from qat_plugin.tracing.tracer import trace
from tests.exporting.tftrt import cases
from tests.exporting.tftrt.checks import assert_builds_in_int8, assert_one_engine, assert_same, needs_segmenter, served
from tests.exporting.tftrt.replay import Refused, replay
from tests.support import error, quantizers

MAKERS = {
    **{
        name: lambda make=make: cases.quantized(cases.with_random_statistics(make()))
        for name, make in cases.LAYER_KINDS.items()
    },
    **{name: lambda s=scheme: cases.quantized(cases.small_net(), s) for name, scheme in cases.SCHEMES.items()},
    "bare_add": cases.bare_add,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("graphs")


@pytest.fixture(scope="module")
def exported(folder):
    """By name: the report, inputs that also lie outside the calibrated ranges, and the frozen model's outputs."""
    made = {}

    def get(name):
        if name not in made:
            keras.utils.set_random_seed(0)
            qmodel = MAKERS[name]()
            data = keras.tree.map_structure(lambda x: 2 * x, cases.data_for(qmodel, 3))
            expected = keras.tree.map_structure(np.asarray, qat.freeze(qmodel)(data))
            made[name] = qat.export(qmodel, folder / name, format="tftrt_graph"), data, expected
        return made[name]

    return get


@pytest.mark.parametrize("name", MAKERS)
def test_matches_the_frozen_model(name, exported):
    report, data, expected = exported(name)
    assert_same(expected, served(report.path, data))
    assert bool(report.integer_layers) == (name not in ("w8", "w4", "bare_add"))


@needs_segmenter
@pytest.mark.parametrize("name", MAKERS)
def test_is_one_engine_that_builds_in_int8(name, exported, worker):
    assert_one_engine(segment(worker, exported(name)[0].path))
    assert_builds_in_int8(exported(name)[0].path)


@pytest.mark.once
def test_depthwise_layers_build_from_this_tensorflows_graph_too(exported):
    assert assert_builds_in_int8(exported("wide_groups")[0].path) == 7


@needs_segmenter
def test_float_products_and_global_maxima_build_beside_int8_layers(worker, tmp_path):
    stack = layers.Conv2D(4, 3), layers.GlobalMaxPooling2D(), layers.Dense(4, name="float"), layers.Dense(2)
    qmodel = cases.quantized(keras.Sequential([keras.Input((5, 5, 3)), *stack]), rules=[qat.Rule("float", skip=True)])
    qat.export(qmodel, tmp_path, format="tftrt_graph")
    assert segment(worker, tmp_path).problems() == []
    assert assert_builds_in_int8(tmp_path) == 2


def test_backward_slices_keep_their_values_for_the_converter(exported):
    report, data, expected = exported("reversed")
    function = passes.prepared(report.path).function()
    # XLA runs channels first on a CPU.
    actual = tf.function(lambda x: function(x), jit_compile=True)(data)
    assert_same(keras.tree.flatten(expected), [output.numpy() for output in actual])


def test_control_an_open_backward_slice_is_misread(exported, monkeypatch):
    monkeypatch.setattr(passes, "_close_backward_slices", lambda _: None)
    with pytest.raises(Refused, match="TF-TRT would slice from"):
        replay(exported("reversed")[0].path)


def test_control_the_released_depthwise_lowering_does_not_build():
    with pytest.raises(Refused, match="not consistent with the nbOutputMaps"):
        replay(cases.RELEASED / "tftrt_graph_depthwise")
    assert assert_builds_in_int8(cases.RELEASED / "tftrt_graph_plain") == 2


@needs_segmenter
def test_control_the_segmenter_alone_does_not_see_that(worker):
    assert segment(worker, cases.RELEASED / "tftrt_graph_depthwise").problems() == []


@pytest.mark.parametrize("name", ["conv1d", "conv2d", "conv3d", "dense", "einsum", "w4a4", "wide_groups"])
def test_has_nothing_that_the_builder_would_misread(name, exported):
    for op in FlatGraph.load(exported(name)[0].path).function().graph.get_operations():
        assert op.type != "DepthwiseConv2dNative"
        if op.type == QDQ:
            assert op.inputs[0].shape.rank >= 4
        if op.type == "Conv2D":
            assert op.inputs[0].shape[-1] == op.inputs[1].shape[-2], "TF-TRT builds every Conv2D as one group"
            assert [tensor.op.type for tensor in op.inputs] == [QDQ, QDQ]


@pytest.fixture
def python():
    if tf.__version__.startswith("2.17.") or not os.environ.get("QAT_TEST_OTHER_PYTHON"):
        pytest.skip("needs a current TensorFlow here, and QAT_TEST_OTHER_PYTHON naming a Python with 2.17")
    return os.environ["QAT_TEST_OTHER_PYTHON"]


_WITHOUT_US = """
import sys
sys.modules["qat_plugin"] = None
import numpy as np, tensorflow as tf
for path in sys.argv[1:]:
    outputs = tf.saved_model.load(path).serve(np.load(path + ".npy"))
    np.savez(path + ".npz", *tf.nest.flatten(outputs))
"""


@pytest.mark.slow
def test_runs_on_the_other_tensorflow_without_this_package(exported, python):
    results = [exported(name) for name in MAKERS if name != "bare_add"]
    for report, data, _ in results:
        np.save(f"{report.path}.npy", data)
    subprocess.run([python, "-c", _WITHOUT_US, *(report.path for report, *_ in results)], check=True)
    for report, _, expected in results:
        assert_same(keras.tree.flatten(expected), list(np.load(f"{report.path}.npz").values()))


_SEGMENT = """
import pathlib, sys
from qat_plugin.exporting.tftrt import segmenting, worker
with worker.Worker() as process:
    for path in sys.argv[1:]:
        print(segmenting.segment(process, pathlib.Path(path)).problems())
"""


@pytest.mark.slow
def test_is_one_engine_on_the_other_tensorflow(exported, python):
    paths = [exported(name)[0].path for name in MAKERS]
    result = subprocess.run([python, "-c", _SEGMENT, *paths], stdout=subprocess.PIPE, text=True, check=True)
    assert dict(zip(MAKERS, result.stdout.splitlines(), strict=True)) == dict.fromkeys(MAKERS, "[]")


@pytest.mark.parametrize(
    "make",
    [
        lambda layout: (layers.Conv1D(3, 2, data_format=layout), (5,)),
        lambda layout: (layers.Conv2DTranspose(2, 3, strides=2, data_format=layout), (3, 5)),
    ],
)
def test_other_channels_first_layers_match_their_twins(make, tmp_path):
    (last, sizes), (first, _) = make("channels_last"), make("channels_first")
    qmodel = cases.quantized(keras.Sequential([keras.Input((*sizes, 4)), last]))
    qat.export(
        cases.twin_of(qmodel, keras.Sequential([keras.Input((4, *sizes)), first])), tmp_path, format="tftrt_graph"
    )
    data = cases.data_for(qmodel)
    assert_same(cases.channels_first(qmodel(data)), served(tmp_path, cases.channels_first(data)))


def test_validation_checks_each_quantizer(qmodel, tmp_path):
    report = qat.export(qmodel, tmp_path, format="tftrt_graph", validation_data=cases.data_for(qmodel), batch_size=3)
    assert report.integer_layers == ["stem", "depthwise", "head"]
    assert "at 4 quantizers match" in report.details["Layer by layer"]


def test_keeps_masks_shared_layers_and_integer_inputs(tmp_path):
    tokens, shared = keras.Input((4,), dtype="int32"), layers.Dense(6, name="shared")
    x = shared(shared(layers.Embedding(9, 6, mask_zero=True)(tokens)))
    data = np.array([[3, 1, 0, 0], [2, 5, 7, 0]], "int32")
    qmodel = qat.quantize(keras.Model(tokens, layers.GlobalAveragePooling1D()(x)), calibration_data=data)
    assert qat.export(qmodel, tmp_path, format="tftrt_graph").integer_layers == ["shared"]
    assert_same(np.asarray(qmodel(data)), served(tmp_path, data))


def test_a_registered_layer_is_reported_as_float(tmp_path):
    class Projection(keras.Layer):
        def build(self, shape):
            self.kernel = self.add_weight(shape=(shape[-1], 3))

        def call(self, x):
            return x @ self.kernel

    qat.register_layer(Projection)
    qmodel = cases.quantized(keras.Sequential([keras.Input((4,)), Projection(name="own"), layers.Dense(2)]))
    report = qat.export(qmodel, tmp_path, format="tftrt_graph", validation_data=cases.data_for(qmodel))
    assert report.float_layers == {"own": "integer weights, float arithmetic"}


@pytest.mark.parametrize("scales", [[0.5, 0.5], [0.5, 1e-6]])
def test_no_input_overflows_float16_before_the_multiply(scales):
    kernel = IntegerKernel(np.full((3, 3, 64, 2), -128, np.int8), np.float32(scales), None, input_scale=2.0)
    largest = 3 * 3 * 64 * 128 * kernel.shared_scale() * 128 * 2.0
    assert np.finfo(np.float16).max / 4 < largest < np.finfo(np.float16).max


def test_free_axes_need_input_shape(tmp_path):
    model = keras.Sequential([keras.Input((None, None, 3)), layers.Conv2D(2, 3)])
    qmodel = qat.quantize(model, calibration_data=np.ones((1, 5, 5, 3)))
    with pytest.raises(qat.QATError, match="Pass input_shape"):
        qat.export(qmodel, tmp_path / "graph", format="tftrt_graph")
    qat.export(qmodel, tmp_path / "graph", format="tftrt_graph", input_shape=(5, 5, 3))
    assert served(tmp_path / "graph", np.ones((2, 5, 5, 3), "float32")).shape == (2, 3, 3, 2)


def test_refuses_an_order_that_a_saved_model_forgets(tmp_path):
    x = keras.Input((3,))
    model = keras.Model(x, collections.OrderedDict(b=layers.Dense(2)(x), a=layers.Dense(2)(x)))
    with pytest.raises(qat.QATError, match="OrderedDict"):
        qat.export(cases.quantized(model), tmp_path, format="tftrt_graph")


@needs_segmenter
@pytest.mark.parametrize(
    ("name", "last_layer"),
    [
        *((name, None) for name in cases.APPLICATIONS if name != "ResNet50"),
        # Up to there it has each kind of its blocks, and a sixth of its weights.
        ("ResNet50", "conv4_block2_out"),
        pytest.param("ResNet50", None, marks=pytest.mark.exhaustive),
    ],
)
def test_applications(name, last_layer, worker, tmp_path):
    """Layer by layer, since one rounding tie changes all that follows it in an untrained deep network."""
    qmodel = cases.application(name, last_layer)
    graph = frozen_graph(qmodel, trace(qmodel))
    report = graph_format.write(job_for(graph, None, None), tmp_path)
    data = [cases.data_for(qmodel, 2)]
    qvalues, outputs = report.run_qvalues(data)
    assert not np.allclose(*outputs[0], rtol=0.01)
    check_layers(graph, data, qvalues, outputs, FLOAT32)
    assert Manifest.read(tmp_path).float_layers == {}
    ops = assert_one_engine(segment(worker, tmp_path))
    assert ops.count("Conv2D") == assert_builds_in_int8(tmp_path) >= len(report.integer_layers) > 25


@needs_segmenter
def test_control_the_plain_saved_model_leaves_its_convolutions_outside(qmodel, worker, tmp_path):
    qat.export(qmodel, tmp_path, format="saved_model")
    found = segment(worker, tmp_path)
    assert {"Conv2D", "DepthwiseConv2dNative", "FakeQuantWithMinMaxVarsPerChannel"} <= {r.op for r in found.outside}
    assert found.problems()


@pytest.mark.parametrize("ruined", [False, True])
def test_an_engines_tolerance_comes_from_ties_and_does_not_grow_with_damage(ruined, tmp_path):
    model = cases.small_net()
    qmodel, data = cases.quantized(model), cases.data_for(model, 64)
    for quantizer in quantizers(qmodel).values() if ruined else ():
        quantizer.set_scale(100.0)
    qat.export(qmodel, tmp_path, format="tftrt_graph")
    plain, nudged = running._run_source(tmp_path, [data])
    assert (error([np.asarray(model(data))], [plain]) > 0.3) == ruined
    assert error([plain], [nudged]) < 0.02
    assert np.array_equal(plain, nudged) == ruined
