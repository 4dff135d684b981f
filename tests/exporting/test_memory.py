"""Large kernels are exported without a float copy, and give the same files."""

import tracemalloc

import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.exporting import pipeline
from qat_plugin.exporting.importing import job_for
from qat_plugin.exporting.onnx import large
from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.quantizing import freezing
from tests.blocks import functional
from tests.support import randomize

FORMATS = {"onnxruntime": "onnx", "tensorrt": "onnx", "litert": "litert"}


def tied_model():
    """The blocks of its einsum span two axes."""
    ids = keras.Input((4,), dtype="int32")
    table = layers.ReversibleEmbedding(24, 128)
    x = layers.EinsumDense("abc,cde->abde", (4, 4, 32), bias_axes="de")(table(ids))
    x = layers.Dense(128, "gelu")(layers.EinsumDense("abcd,cde->abe", (4, 128))(x))
    model = keras.Model(ids, table(x, reverse=True))
    randomize(model)
    return model, np.random.default_rng(0).integers(0, 24, (8, 4)).astype("int32")


@pytest.mark.skipif(not hasattr(layers, "ReversibleEmbedding"), reason="This Keras has no tied head.")
@pytest.mark.usefixtures("without_float_file")
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("scheme", "target"),
    [
        ("w4-block", "onnxruntime"),
        ("w8a8", "litert"),
        ("w4-block", "litert"),
        ("w8a8", "tensorrt"),
        ("w8a8", "onnxruntime"),
    ],
)
def test_compact_kernels_give_the_same_file(scheme, target, tmp_path, monkeypatch):
    model, x = tied_model()
    qmodel = qat.quantize(model, scheme, target=target, calibration_data=x)
    plain = qat.export(qmodel, tmp_path / "plain", format=FORMATS[target])
    for name in "quantizing.freezing.LARGE_KERNEL", "tracing.call.LARGE_KERNEL":
        monkeypatch.setattr(f"qat_plugin.{name}", 2)
    monkeypatch.setattr(large, "_MOST_SENT_BYTES", 0)
    compact = qat.export(qmodel, tmp_path / "compact", format=FORMATS[target], validation_data=x)
    assert compact.path.read_bytes() == plain.path.read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["compact", "plain"]


def test_a_job_holds_no_float_copy_of_large_kernels():
    model = functional((512,), *(layers.Dense(512) for _ in range(5)))
    qmodel = qat.quantize(model, "w4-block", target="onnxruntime")
    frozen = freezing.frozen_graph(qmodel, trace_quantized(qmodel, "test"), compact=True)
    own = {id(variable) for variable in qmodel.weights}
    added = [variable for node in frozen.layers() for variable in node.op.weights if id(variable) not in own]
    assert sum(variable.numpy().nbytes for variable in added) < 1.1 * model.count_params()
    tracemalloc.start()
    job = job_for(frozen, None, None)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(job.program.nodes) == 5
    assert held < model.count_params() / 2


@pytest.mark.once
def test_a_very_large_model_is_not_written_in_float_for_comparison(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_MOST_WEIGHTS_IN_A_FLOAT_FILE", 15)
    qmodel = qat.quantize(functional((4,), layers.Dense(4)), "w8", target="onnxruntime")
    report = qat.export(qmodel, tmp_path / "file", format="onnx", validation_data=np.eye(4, dtype="float32"))
    assert report.float_size_bytes is None
    assert any("too much memory" in note for note in report.not_checked)
