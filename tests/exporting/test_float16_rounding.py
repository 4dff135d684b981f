"""ONNX Runtime before 1.30 truncates float16 in QuantizeLinear. The check must work there, and be as strict."""

import functools

import onnx
import pytest
from packaging.version import Version

import qat_plugin as qat
from qat_plugin.exporting.onnx import runtime
from qat_plugin.exporting.onnx.builder import Builder
from tests.support import calibrated

pytestmark = pytest.mark.once


@pytest.fixture
def export(monkeypatch, tmp_path):
    monkeypatch.setattr(runtime, "truncates_float16", functools.partial(bool, True))
    qmodel, x = calibrated()
    return lambda: qat.export(qmodel, tmp_path / "m.onnx", format="onnx", float16=True, validation_data=x)


def test_the_probe_tells_the_releases_that_truncate():
    assert runtime.truncates_float16() == (Version(runtime.onnxruntime.__version__) < Version("1.30"))


def test_only_the_checks_copy_rounds_in_float32(export):
    report = export()
    assert "match" in report.details["Layer by layer"]
    assert "1.30 or later" in report.details["Rounding"]
    graph = onnx.load(report.path).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    scales = [node.input[1] for node in graph.node if node.op_type == "QuantizeLinear"]
    assert {types.get(name) for name in scales} == {onnx.TensorProto.FLOAT16}


def test_a_wrong_scale_is_still_found(export, monkeypatch):
    right = Builder.parameters
    monkeypatch.setattr(
        Builder,
        "parameters",
        lambda self, qparams, *rest: right(self, qparams._replace(scale=qparams.scale * 1.05), *rest),
    )
    with pytest.raises(qat.QATError, match="levels off"):
        export()
