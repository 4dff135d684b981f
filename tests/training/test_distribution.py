import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qat_plugin as qat
from tests.support import error, learnable_task, outputs, residual_net

ROOT = Path(__file__).parents[2]


def run_module(name, *arguments, **environment):
    command = [sys.executable, "-m", f"tests.training.{name}", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory):
    return run_module("two_replicas", tmp_path_factory.mktemp("mirrored") / "model.onnx")


@pytest.mark.parametrize("scheme", ["w8a8", "w4a4"])
def test_two_replicas_train_like_one_device(mirrored, scheme):
    assert mirrored[scheme]["replicas agree"]
    assert mirrored[scheme]["range difference"] < 1e-4
    assert mirrored[scheme]["update difference"] < 0.01


def test_a_mirrored_model_exports(mirrored):
    assert mirrored["export error"] < 0.02


def test_a_mended_model_trains_on_two_replicas(mirrored):
    assert mirrored["mended"]["mends"] == 2
    assert mirrored["mended"]["error"] < 0.1


def test_an_overflow_on_the_second_replica_alone_is_skipped(mirrored):
    assert mirrored["ours"] == {"finite": True, "scales": [2, 2], "warned": False}
    assert (mirrored["stock"]["finite"], mirrored["stock"]["warned"]) == (False, True)


@pytest.mark.parametrize(
    ("cluster", "task", "expected"),
    [
        (["worker"], ("worker", 0), True),
        (["worker"], ("worker", 1), False),
        (["chief", "worker"], ("worker", 0), False),
    ],
)
def test_who_is_chief(cluster, task, expected, monkeypatch):
    config = {"cluster": {kind: ["a:1"] for kind in cluster}, "task": {"type": task[0], "index": task[1]}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    assert qat.distribute.is_chief() == expected
    monkeypatch.setenv("TF_CONFIG", "{'cluster': 1}")
    with pytest.raises(qat.QATError, match="TF_CONFIG is malformed"):
        qat.distribute.is_chief()


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_a_model_trains_on_another_backend_and_exports_from_tensorflow(backend, tmp_path):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    x, y = learnable_task()
    np.save(tmp_path / "x.npy", x), np.save(tmp_path / "y.npy", y)
    residual_net().save(tmp_path / "float.keras")
    # JAX compiles hundreds of small programs that each run for a moment.
    results = run_module("other_backend", tmp_path, KERAS_BACKEND=backend, JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    assert results["backend"] == backend
    assert "no range yet" in results["before training"]
    assert results["accuracy"] > 0.95
    assert {"stem", "depthwise", "project", "logits"} < set(results["compared"])
    ranges = results["history"]["qat_range"]
    assert ranges[6] != ranges[7] == ranges[9]

    trained = qat.load_model(tmp_path / "trained.keras")
    assert error([np.load(tmp_path / "frozen.npy")], outputs(qat.freeze(trained), x)) < 0.01
    assert qat.export(trained, tmp_path / "model.onnx", format="onnx", validation_data=(x, y)).accuracy > 0.95
