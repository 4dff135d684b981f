import subprocess
import sys

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import qat_plugin as qat
from tests.shapes import channels_first, dicts_in_and_out
from tests.support import calibrated, error, outputs

LOADER = """
import sys
sys.modules["qat_plugin"] = None
import numpy, tensorflow as tf
serve = tf.saved_model.load("model").signatures["serving_default"]
numpy.save("y.npy", serve(images=tf.constant(numpy.load("x.npy")))["logits"])
"""


def test_it_is_frozen_and_loads_without_the_package(tmp_path):
    qmodel, x = calibrated()
    qat.export(qmodel, tmp_path / "model", format="saved_model")
    saved = SavedModel.FromString((tmp_path / "model/saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    (body,) = [f.node_def for f in saved.library.function if any(node.op == "Conv2D" for node in f.node_def)]
    kinds = {node.name: node.op for node in body}
    quantizers = [node for node in body if node.op.startswith("FakeQuant")]
    assert sum(node.op.endswith("PerChannel") for node in quantizers) == 4
    assert {kinds[name.split(":")[0]] for node in quantizers for name in node.input[1:3]} == {"Const"}
    assert not {"ReadVariableOp", "Rsqrt", "FusedBatchNormV3"} & set(kinds.values())

    np.save(tmp_path / "x.npy", x[:3])
    subprocess.run([sys.executable, "-c", LOADER], cwd=tmp_path, check=True, capture_output=True)
    assert error(outputs(qmodel, x[:3]), [np.load(tmp_path / "y.npy")]) < 5e-3


def test_it_can_be_called_like_the_keras_model(tmp_path):
    qmodel, x = calibrated(dicts_in_and_out())
    qat.export(qmodel, tmp_path / "model", format="saved_model")
    result = tf.saved_model.load(str(tmp_path / "model"))(x)
    assert error([qmodel(x)["box"]], [result["box"]]) < 5e-3


def test_channels_first_runs_on_a_cpu(tmp_path):
    qmodel, x = calibrated(channels_first())
    assert qat.export(qmodel, tmp_path / "model", format="saved_model", validation_data=x).relative_error < 5e-3
