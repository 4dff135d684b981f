"""What lets other readers open a `.tflite` file: names, and the lowest versions of its ops."""

import os
import subprocess

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from keras import layers
from tensorflow.lite.python import convert

import qat_plugin as qat
from tests.exporting import integer_models
from tests.exporting.tflite_files import opened, versions
from tests.shapes import chain
from tests.support import calibrated, dense_net, error, outputs

pytestmark = pytest.mark.once
RUNTIMES = {
    "QAT_TEST_OTHER_PYTHON": "from tensorflow.lite.python.interpreter import Interpreter",
    "QAT_TEST_TFLITE_PYTHON": "from tflite_runtime.interpreter import Interpreter",
}
RUN = """
import sys, numpy as np
for path in sys.argv[1:]:
    np.savez(path + ".out.npz", **Interpreter(path).get_signature_runner()(**np.load(path + ".in.npz")))
"""


def exported(model, folder, **options):
    qmodel, x = calibrated(model, target="litert")
    return qmodel, x, qat.export(qmodel, folder / f"{len(list(folder.iterdir()))}.tflite", format="litert", **options)


def test_every_tensor_has_a_name_of_its_own_in_loops_and_converted_ops_too(tmp_path):
    shared, x = layers.Dense(4), keras.Input((3, 4), name="x")
    model = keras.Model(x, keras.ops.cumsum(shared(layers.GRU(4)(keras.ops.flip(shared(x), 1))), 1))
    file = opened(exported(model, tmp_path)[2].path.read_bytes())
    names = [tensor.name for graph in file.subgraphs for tensor in graph.tensors]
    assert len(file.subgraphs) == 3
    assert all(names)
    assert len(set(names)) == len(names)
    assert file.subgraphs[0].tensors[file.subgraphs[0].inputs[0]].name == b"x"


def test_a_dense_layer_asks_for_no_more_than_it_needs(tmp_path):
    flat, deep = (exported(model, tmp_path)[2].path for model in (dense_net(), chain((3, 4), layers.Dense(2))))
    assert versions(flat.read_bytes()) == {"QUANTIZE": 1, "FULLY_CONNECTED": 4, "DEQUANTIZE": 2}
    assert versions(deep.read_bytes())["FULLY_CONNECTED"] == 5


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    return [exported(build(), folder) for build in integer_models.MODELS]


@pytest.mark.slow
def test_the_versions_are_those_that_tensorflow_gives_the_same_ops(files):
    for _, _, report in files:
        # It reads the file, and writes it anew.
        ours, theirs = map(versions, (report.path.read_bytes(), convert.mlir_sparsify(report.path.read_bytes())))
        assert len(both := ours.keys() & theirs.keys()) > 2
        assert {name: ours[name] for name in both} == {name: theirs[name] for name in both}


@pytest.mark.slow
@pytest.mark.parametrize("variable", RUNTIMES)
def test_files_of_8_bits_run_in_older_runtimes(variable, files):
    if variable not in os.environ:
        pytest.skip(f"needs {variable}, which scripts/test --slow sets")
    for qmodel, x, report in files:
        names = [tensor.name for tensor in qmodel.inputs]
        np.savez(f"{report.path}.in.npz", **dict(zip(names, keras.tree.flatten(x), strict=True)))
    paths = [report.path for _, _, report in files]
    subprocess.run([os.environ[variable], "-c", RUNTIMES[variable] + RUN, *paths], check=True)
    for qmodel, x, report in files:
        signature, expected = opened(report.path.read_bytes()).signatureDefs[0], outputs(qmodel, x)
        today = Interpreter(str(report.path)).get_signature_runner()(**np.load(f"{report.path}.in.npz"))
        older, newer = (
            error(expected, [found[each.name.decode()] for each in signature.outputs])
            for found in (np.load(f"{report.path}.out.npz"), today)
        )
        # Where sums cancel, the integer values that any runtime's own rounding flips make a larger error.
        assert older < max(0.04, newer)
