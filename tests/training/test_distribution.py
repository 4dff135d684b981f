import importlib.util
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qat_plugin as qat
from tests.support import error, learnable_task, outputs, residual_net, steps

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


def test_an_overflow_on_the_second_replica_alone_is_skipped(mirrored):
    assert mirrored["ours"] == {"finite": True, "scales": [2, 2], "warned": False}
    assert (mirrored["stock"]["finite"], mirrored["stock"]["warned"]) == (False, True)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.mark.slow
@pytest.mark.once
def test_the_recipe_runs_on_two_workers_and_only_the_chief_writes(tmp_path):
    x, y = learnable_task(64)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    residual_net().save(tmp_path / "float.keras")
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    # After the recipe, each worker prints what it ended up with.
    program = (
        f"import runpy; model = runpy.run_path({str(ROOT / 'recipes/several_workers.py')!r})['qmodel'];"
        "from tests.support import steps;"
        "print([*steps(model).tolist(), *model.get_layer('logits').kernel.numpy().ravel().tolist()])"
    )
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", program, "float.keras", "data.npz", f"out{index}", "--logits", "--batch-size=16"],
            cwd=tmp_path,
            env=os.environ
            | {
                "PYTHONPATH": str(ROOT),
                "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}),
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for index in range(2)
    ]
    try:
        logs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], [log[-2000:] for log in logs]
    first, second = (json.loads([line for line in log.splitlines() if line.startswith("[")][-1]) for log in logs)
    assert first == second
    trained = qat.load_model(tmp_path / "out0/model.keras")
    assert (int(trained.optimizer.iterations), steps(trained).tolist()) == (12, first[:5])
    assert (tmp_path / "out0/saved_model").is_dir()
    assert not (tmp_path / "out1").exists()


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
    results = run_module("other_backend", tmp_path, KERAS_BACKEND=backend)
    assert results["backend"] == backend
    assert "no range yet" in results["before training"]
    assert results["accuracy"] > 0.95
    assert {"stem", "depthwise", "project", "logits"} < set(results["compared"])
    ranges = results["history"]["qat_range"]
    assert ranges[6] != ranges[7] == ranges[9]

    trained = qat.load_model(tmp_path / "trained.keras")
    assert error([np.load(tmp_path / "frozen.npy")], outputs(qat.freeze(trained), x)) < 0.01
    assert qat.export(trained, tmp_path / "model.onnx", format="onnx", validation_data=(x, y)).accuracy > 0.95
