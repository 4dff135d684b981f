import pytest

import qat_plugin as qat
from qat_plugin.exporting.tftrt.worker import Worker
from tests.exporting.tftrt import cases


@pytest.fixture(scope="session")
def worker():
    with Worker(CUDA_VISIBLE_DEVICES="-1") as started:
        yield started


@pytest.fixture(scope="session")
def qmodel():
    return cases.quantized(cases.small_net())


@pytest.fixture(scope="session")
def graph(qmodel, tmp_path_factory):
    return qat.export(qmodel, tmp_path_factory.mktemp("graph"), format="tftrt_graph").path


@pytest.fixture(scope="session")
def split_graph(tmp_path_factory):
    """Its middle layer is a float convolution, which cuts the engine in two."""
    with pytest.warns(qat.QATWarning, match="depthwise"):
        qmodel = cases.quantized(cases.small_net(), rules=[qat.Rule("depthwise", skip=True)])
    report = qat.export(qmodel, tmp_path_factory.mktemp("split"), format="tftrt_graph")
    assert report.details["Outside the engine"].startswith("depthwise")
    return report.path
