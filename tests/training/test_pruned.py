import keras
import numpy as np
import pytest
from keras import layers

import qat_plugin as qat
from qat_plugin.numerics.sparsity import is_pruned
from tests.exporting.integer_models import wrappers
from tests.shapes import chain
from tests.support import inputs_for, reloaded


def two_of_four(kernel):
    groups = kernel.reshape(-1, 4, kernel.shape[-1])
    return (groups * (np.abs(groups) > np.median(np.abs(groups), 1, keepdims=True))).reshape(kernel.shape)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("scheme", "lora"), [("w4a8", False), ("w8a8", True), ("w4-block", False)])
def test_zeros_stay_through_calibration_training_saving_and_retargeting(scheme, lora, tmp_path):
    inner = {"filters": layers.Conv1D(64, 3, name="filters"), "matrix": layers.Dense(16, name="matrix")}
    model = chain(
        (4, 3), layers.Dense(8, name="whole"), inner["filters"], layers.Flatten(), inner["matrix"], layers.Dense(2)
    )
    for layer in inner.values():
        layer.kernel.assign(two_of_four(layer.kernel.numpy()))
    zeros = {name: layer.kernel.numpy() == 0 for name, layer in inner.items()}
    if lora:
        inner["matrix"].enable_lora(2)
    x = inputs_for(model, 64)
    qmodel = qat.quantize(model, scheme, calibration_data=x)
    # Keras merges adapters when it saves, and loads both of their halves as zeros.
    qmodel = qmodel if lora else reloaded(qmodel, tmp_path)
    qmodel = qat.quantize(qmodel, target="onnxruntime", calibration_data=x)
    before = {name: wrapper.qvalues_and_scales()[0] for name, wrapper in wrappers(qmodel).items()}
    qmodel.compile(keras.optimizers.AdamW(0.03), "mse")
    qmodel.fit(x, np.ones((64, 2)), batch_size=8, verbose=0)
    for name, mask in zeros.items():
        qvalues = wrappers(qmodel)[name].qvalues_and_scales()[0]
        assert (qvalues != before[name]).any()
        assert not qvalues[mask].any()
        assert not qat.strip(qmodel).get_layer(name).kernel.numpy()[mask].any()
    assert [row.name for row in qat.summary(qmodel).rows if "pruned" in row.note] == list(inner)


def test_zeros_of_other_origin_are_free_to_move():
    kernel = np.random.default_rng(0).normal(size=(32, 8)).astype("float32")
    assert is_pruned(two_of_four(kernel))
    assert not any(map(is_pruned, [kernel, 0 * kernel, np.eye(8), np.round(kernel) * np.abs(kernel[0])]))
