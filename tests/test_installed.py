import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.once
@pytest.mark.slow
def test_the_demo_runs_quietly_from_a_wheel_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "qat-demo"))
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    shutil.rmtree(source)
    assert (site / "qat_plugin/data/fashion_mnist.npz").stat().st_size < 3e6
    assert {"page.html", "layer.html", "page.css"} <= set(os.listdir(site / "qat_plugin/analysis/page"))

    environment = {key: value for key, value in os.environ.items() if key != "TF_CPP_MIN_LOG_LEVEL"}
    command = [sys.executable, site / "bin/qat-plugin", "demo", "--epochs", "2"]
    done = subprocess.run(
        command, cwd=tmp_path, env={**environment, "PYTHONPATH": str(site)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    others = [line for line in done.stderr.splitlines() if line and not line.endswith(" s)")]
    assert len(others) < 5, done.stderr
    table = {cells[0].strip(): cells[1].strip() for line in done.stdout.splitlines() if (cells := line.split("|"))[1:]}
    accuracy = {name: float(table[name].rstrip("%")) for name in ("float", "w4a8, after QAT", "exported onnx")}
    assert min(accuracy.values()) > 65
    assert accuracy["exported onnx"] == pytest.approx(accuracy["w4a8, after QAT"], abs=0.5)
    assert (tmp_path / "qat-demo/model.engine").exists()
