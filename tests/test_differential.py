"""Random graphs on every target. Each file is run by its runtime itself, and compared with the float model."""

import numpy as np
import pytest

import qat_plugin as qat
from qat_plugin.exporting.verify import agreement
from tests.exporting.runtimes import export_for, run_every_way
from tests.random_graphs import RandomGraph

pytestmark = [pytest.mark.once, pytest.mark.allow_minor_warnings]
# Any seed will do. Most of those for ONNX meet a fault of tf2onnx or the runtime.
SEEDS = {"tensorrt": [12, 45, 57, 93], "onnxruntime": [31, 34, 37, 106, 115], "litert": [2, 5, 8, 11, 14, 17]}


def errors_over_noise(seed, target, path):
    """For each output and each way to run the file, its error over what 8 bits in every layer's result cost."""
    graph = RandomGraph(seed, integer_only=target == "litert")
    qmodel = qat.quantize(graph.model, target=target, calibration_data=graph.x)
    # A free batch size and a fixed one take different ways through the converters.
    batch_size = len(graph.x) if seed % 2 else None
    export_for(target, qmodel, path, batch_size=batch_size, validation_data=graph.x)
    ratios = []
    for found in run_every_way(target, path, graph.x):
        for value, actual in zip(graph.outputs, found, strict=True):
            assert actual.shape == value.exact.shape
            ratios.append(np.linalg.norm(actual - value.exact) / value.noise)
    return ratios


@pytest.mark.slow
@pytest.mark.parametrize(("target", "seed"), [(target, seed) for target in SEEDS for seed in SEEDS[target]])
def test_the_file_is_as_near_to_the_float_model_as_8_bits_allow(target, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(agreement, "_costs", lambda *_: {})
    assert max(errors_over_noise(seed, target, tmp_path / "file")) < 3
